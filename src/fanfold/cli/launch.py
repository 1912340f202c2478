"""Starting or resuming a run: in the foreground, in the background, or as an agent's children."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fanfold.cli.flags import ResumeFlags, RunFlags
from fanfold.cli.output import print_json, say, warn
from fanfold.core.errors import UsageError
from fanfold.core.text import inert, one_line
from fanfold.executor.link.client import enclosing_link

if TYPE_CHECKING:
    from fanfold.core.revision import Revision
    from fanfold.store.runs import RunFolder


def launch(file: str | None, given: list[str], prompt: str | None, flags: RunFlags, **more: Any) -> int:
    """`more` are other fields of `Source`."""
    # Imported late, so that `--help` and an agent's shell do not pay for the engine.
    from fanfold.flows.source import Source

    source = Source(file, given, prompt, flags.given(), pr=flags.pr, **more)
    if enclosing_link():
        if flags.detach:
            raise UsageError("inside_agent", "--detach is refused in an agent's shell: children end with it.")
        from fanfold.cli.agent_shell import run_as_children

        return run_as_children(source, flags)
    if flags.detach and not flags.dry_run:
        from fanfold.runs.client import RunClient

        client = RunClient.start(source, Path.cwd(), on_preflight=print_preflight)
        return print_detached(client.folder, as_json=flags.json)
    from fanfold.cli.foreground import run_and_report

    with redirect_stdout(sys.stderr):  # A workflow's prints must not mix with the result.
        work = source.read(Path.cwd())
    return run_and_report(work, as_json=flags.json)


def revise(folder: "RunFolder", revision: "Revision", flags: ResumeFlags, *, reread: bool = False) -> int:
    """Give a revision to the run if it is going, and else resume it with that."""
    from fanfold.core.report import report
    from fanfold.core.revision import SAID
    from fanfold.runs.client import NotGoing, RunClient

    folder.await_release()
    if (flags.given() or flags.pr) and folder.is_live():
        raise UsageError("run_is_live", f"Run {folder.run} is still going, so its options cannot change.")
    try:
        outcome = RunClient(folder).revise_live(revision)
    except NotGoing:
        return resume(folder, revision, flags, reread=reread)
    (warn if flags.json else say)(SAID[outcome])
    if flags.json:
        print_json(report(folder.read()))
    return 0


def resume(folder: "RunFolder", revision: "Revision", flags: ResumeFlags, *, reread: bool) -> int:
    if flags.detach:
        from fanfold.runs.client import RunClient

        client = RunClient(folder)
        client.resume(
            flags.given(), revision=revision, pr=flags.pr, reread=reread, on_preflight=print_preflight
        )
        return print_detached(folder, as_json=flags.json)
    from fanfold.cli.foreground import run_and_report
    from fanfold.flows.resuming import read_again

    folder.await_release()
    with redirect_stdout(sys.stderr):
        work = read_again(folder.read(), flags.given(), flags.pr, as_recorded=not reread, revision=revision)
    return run_and_report(work, resume=folder.run, as_json=flags.json)


def print_preflight(kind: str, text: str) -> None:
    """Print what a background run reports before it detaches."""
    match kind:
        case "announced":
            warn(f"  {text}")
        case "noticed":
            warn(f"  ! {one_line(text, 600)}")
        case "printed":
            sys.stderr.write(inert(text))


def print_detached(folder: "RunFolder", *, as_json: bool) -> int:
    from fanfold.core.report import report

    run = folder.run
    (warn if as_json else say)(
        f"  Run {run} goes on in the background.\n"
        f"    fanfold attach {run}  watch and steer it\n"
        f"    fanfold wait {run}    wait for its end\n"
        f"    fanfold stop {run}    stop it and keep its work"
    )
    if as_json:
        print_json(report(folder.read()))
    return 0
