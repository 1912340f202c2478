from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.flags import ResumeFlags
from fanfold.cli.output import warn
from fanfold.core.text import one_line


def command(
    run: str | None = None,
    /,
    *,
    approve: Annotated[list[str] | None, Parameter(metavar="TASK")] = None,
    retry: Annotated[list[str] | None, Parameter(metavar="TASK")] = None,
    base: Annotated[str | None, Parameter(metavar="REF")] = None,
    flags: ResumeFlags | None = None,
) -> int:
    """
    Parameters
    ----------
    run
        A run's id, or the start of it. Default: this project's latest run.
    approve
        A blocked task that may now run, or whose work may land if its checks pass. May be repeated.
    retry
        A task to start again from nothing, whether it failed, landed, or was stopped or dropped.
        Other tasks that failed are then left alone. May be repeated.
    base
        Move the run's work onto this commit. It is merged and checked again, and repaired if need be.
    """
    from fanfold.cli.launch import resume, revise
    from fanfold.cli.run_arguments import announced
    from fanfold.core.revision import Revision
    from fanfold.store.runs import find_run

    folder, flags = find_run(run, Path.cwd()), flags or ResumeFlags()
    again = tuple(agent.id for agent in announced(folder.read(), "retry", retry)) if retry else ()
    if base:
        warn(f"The work will leave the branch, and land again on {one_line(base)} as it passes the check.")
    revision = Revision(approve=tuple(approve or ()), retry=again, base=base)
    return (revise if (approve or retry) and not base else resume)(folder, revision, flags, reread=True)
