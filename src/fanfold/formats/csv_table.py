"""CSV and TSV as spreadsheets and people save them."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from fanfold.formats.textfile import MAX_BYTES, TextFile

_HEADER_LINES = 50
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w\s"]|\t)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)


def column_key(name: str) -> str:
    """A column's name, normalised for letter case and spacing."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


@dataclass(frozen=True, slots=True)
class Header:
    """The row that names the columns. A column without a name has an empty one."""

    line: int
    separator: str
    names: list[str]


def find_header(file: TextFile, wanted: Collection[str]) -> Header | None:
    """The row near the top that has most of the `wanted` columns, then the widest, then the first.

    The prompt says which columns to expect, which tells a header from a title, and the separator too.
    """
    csv.field_size_limit(MAX_BYTES)
    declared = _SEPARATOR_LINE.match(file.text)
    separators = declared[1] if declared else "\t,;|" if file.suffix == ".tsv" else ",;\t|"
    lines = list(islice(file.lines(), _HEADER_LINES))
    best, best_rank = None, (0, 0, 0)
    for separator in separators:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        line, above = 1, 0
        for cells in reader:
            names = [cell.strip() for cell in cells]
            width = sum(map(bool, names))
            found = len({column_key(name) for name in names}.intersection(wanted))
            # Right under a row as wide as itself, one matching cell is data that spells a column's name.
            is_data = 1 < width <= above and found < 2
            rank = (found, width, -line)
            if width and not is_data and not (declared and line == 1) and rank > best_rank:
                best, best_rank = Header(line, separator, _trimmed(names)), rank
            line, above = reader.line_num + 1, 0 if declared and line == 1 else width
    return best


def read_rows(file: TextFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The line and cells of each row below `header` that is neither empty nor the header again."""
    lines = islice(file.lines(), header.line - 1, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    line, width = header.line, len(header.names)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells[:width] != header.names:
                if len(cells) < width or any(cells[width:]):
                    count = len(cells) if len(cells) < width else len(_trimmed(cells))
                    raise file.syntax_fault(
                        line,
                        f"The header on line {header.line} has {width} columns, but this row has {count}. "
                        f"Give it a cell for each, and quote any cell that holds {header.separator!r}.",
                    )
                yield line, cells[:width]
            line = header.line + reader.line_num
    except csv.Error:
        problem = (
            'A quote is not closed, or text follows it. Close it, and write a quote inside a cell as "".'
        )
        raise file.fault(line, problem) from None


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]
