from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.flags import FileName, RunFlags, file_or_stdin
from fanfold.cli.launch import launch


def command(
    file: Annotated[FileName | None, Parameter(converter=file_or_stdin)] = None,
    /,
    *,
    task: Annotated[list[str] | None, Parameter(alias="-t", metavar="PROMPT")] = None,
    only: Annotated[list[str] | None, Parameter(metavar="PATTERN")] = None,
    issues: Annotated[str | None, Parameter(metavar="[QUERY]", allow_leading_hyphen=True)] = None,
    flags: RunFlags | None = None,
) -> int:
    """
    Parameters
    ----------
    file
        A task file, a spec or a tracker's export, or its folder. - reads standard input.
        Or a workflow: a .py file, one in .fanfold/workflows, or a built-in one.
        Those are batch, team, review, best-of and deep-research.
    task
        A task, instead of a file or besides it. May be repeated.
    only
        Take just the items with this id, label or tag. * is a wildcard. May be repeated.
    issues
        Take the repository's open GitHub issues, or those that a search finds, through gh.
    """
    return launch(
        file, task or [], None, flags or RunFlags(), only=only or [], issues=issues and issues.strip()
    )
