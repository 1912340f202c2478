import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.flags import ResumeFlags


def command(
    run: str | None = None,
    /,
    *,
    approve: Annotated[list[str] | None, Parameter(metavar="TASK")] = None,
    flags: ResumeFlags | None = None,
) -> int:
    """
    Parameters
    ----------
    run
        A run's id, or the start of it. Default: this project's latest run.
    approve
        A blocked task that may now run, or whose work may land if its checks pass. May be repeated.
    """
    from fanfold.store.runs import find_run

    flags = flags or ResumeFlags()
    folder = find_run(run, Path.cwd())
    if flags.detach:
        from fanfold.cli.launch import print_detached, print_preflight
        from fanfold.runs.client import RunClient

        RunClient(folder).resume(flags.given(), approve or (), pr=flags.pr, on_preflight=print_preflight)
        return print_detached(folder, as_json=flags.json)
    from fanfold.cli.foreground import run_and_report
    from fanfold.flows.source import read_again

    folder.await_release()
    with redirect_stdout(sys.stderr):
        work = read_again(folder.read(), flags.given(), flags.pr)
    return run_and_report(work, resume=folder.run, approve=approve or (), as_json=flags.json)
