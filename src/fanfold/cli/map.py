from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.flags import FileName, RunFlags, file_or_stdin
from fanfold.cli.launch import launch


def command(
    prompt: str,
    /,
    *items: FileName,
    file: Annotated[
        FileName | None, Parameter(name="--from", metavar="FILE", converter=file_or_stdin)
    ] = None,
    reduce: Annotated[str | None, Parameter(metavar="PROMPT")] = None,
    output: Annotated[FileName | None, Parameter(metavar="FILE")] = None,
    flags: RunFlags | None = None,
) -> int:
    """
    Parameters
    ----------
    prompt
        The task, with {item} or {column} where each item's text goes.
    items
        The items.
    file
        Items from a file: lines, CSV, JSON or JSON Lines. - reads standard input.
    reduce
        Combine the answers into one, as this prompt says, and print it.
    output
        Write one row for each item, to a .csv, .tsv or .jsonl file.
    """
    return launch(file, list(items), prompt, flags or RunFlags(), reduce=reduce, output=output)
