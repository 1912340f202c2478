from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.flags import FileName, RunFlags, file_or_stdin
from fanfold.cli.launch import launch


def command(
    file: Annotated[FileName | None, Parameter(converter=file_or_stdin)] = None,
    /,
    *,
    task: Annotated[list[str] | None, Parameter(alias="-t", metavar="PROMPT")] = None,
    flags: RunFlags | None = None,
) -> int:
    """
    Parameters
    ----------
    file
        A task file: Markdown, text, YAML or JSON. - reads standard input.
        Or a workflow: a .py file, one in .fanfold/workflows, or a built-in one.
        Those are batch, team, review, best-of and deep-research.
    task
        A task, instead of a file or besides it. May be repeated.
    """
    return launch(file, task or [], None, flags or RunFlags())
