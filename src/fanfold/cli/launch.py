"""Where `run` and `map` send their tasks: into a new run, or into the one that this shell belongs to."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from fanfold.cli.flags import RunFlags
from fanfold.core.errors import UsageError
from fanfold.executor.link.client import enclosing_link


def launch(
    file: str | None,
    given: list[str],
    prompt: str | None,
    flags: RunFlags,
    *,
    reduce: str | None = None,
    output: str | None = None,
) -> int:
    # Imported late, so that `--help` and an agent's shell do not pay for the engine.
    from fanfold.flows.source import Source

    source = Source(file, given, prompt, flags.given(), reduce=reduce, output=output, pr=flags.pr)
    if enclosing_link():
        if flags.detach:
            raise UsageError("inside_agent", "--detach is refused in an agent's shell: children end with it.")
        from fanfold.cli.agent_shell import join

        return join(source, flags)
    if flags.detach and not flags.dry_run:
        from fanfold.cli.detaching import hear, tell_detached
        from fanfold.runs import background

        return tell_detached(background.start(source, Path.cwd(), hear=hear), as_json=flags.json)
    from fanfold.cli.foreground import drive

    with redirect_stdout(sys.stderr):  # What a workflow prints is no part of the result.
        work = source.read(Path.cwd())
    return drive(work, as_json=flags.json)
