"""Marking items as done in their file, with no other byte changed."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from urllib.parse import quote, unquote

from fanfold.backlogs.items import Document, Tick
from fanfold.backlogs.reading import of_any_kind
from fanfold.core.errors import UsageError
from fanfold.formats.textfile import text_file

_LINE_END = re.compile(r"\r\n?|\n")


def reference(path: str, item: str) -> str:
    """An entry of a task's `closes`. With no path, nothing is written."""
    return f"{path}#{quote(item, safe='/: ')}"


def by_file(closes: Iterable[str]) -> dict[str, list[str]]:
    """The ids that are to be ticked."""
    found = defaultdict[str, list[str]](list)
    for path, _, item in (each.rpartition("#") for each in closes):
        if path:
            found[path].append(unquote(item))
    return found


def ticked(name: str, data: bytes, items: Collection[str]) -> bytes:
    """An item that is gone or done is passed over, and so is a file that can no longer be read."""
    try:
        file = text_file(name, data)
        backlog = of_any_kind(Document(file, only=list(items)))
    except UsageError:
        return data
    ticks = {
        item.tick for item in backlog.items if item.tick and item.id in items and item.state != "finished"
    }
    text = data.decode(file.encoding)
    starts = [len(text) - len(text.lstrip("\ufeff")), *(end.end() for end in _LINE_END.finditer(text))]
    for tick in sorted(ticks, key=lambda each: (each.line, each.column), reverse=True):
        data = _spliced(
            data, len(text[: starts[tick.line - 1] + tick.column].encode(file.encoding)), tick, file.encoding
        )
    return data


def _spliced(data: bytes, at: int, tick: Tick, encoding: str) -> bytes:
    """A codec that writes a byte order mark would add one to the piece, in an order of its own."""
    for codec in (encoding.removesuffix("-sig"), "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        if data.startswith(old := tick.old.encode(codec), at):
            return data[:at] + tick.new.encode(codec) + data[at + len(old) :]
    return data
