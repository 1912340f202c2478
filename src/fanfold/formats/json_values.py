"""JSON as plain values, for files too large to read as nodes. Numbers stay text, as typed.

The C parser reports no positions, so `places` finds those of one key afterwards.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fanfold.core.task import MAX_TASKS
from fanfold.formats.json_nodes import read_json
from fanfold.formats.textfile import MAX_NESTING, MAX_VALUES, TOO_DEEP, TextFile

_SPACE: Any = re.compile(r"\s*+")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


class Place(NamedTuple):
    """Where a value begins. Lines count from 1, and columns from 0."""

    line: int
    column: int
    offset: int


@dataclass(frozen=True, slots=True)
class JsonValues:
    file: TextFile
    values: list[Any]
    """Each top-level value."""
    _places: dict[str, dict[int, Place]] = field(default_factory=dict)

    def places(self, key: str) -> dict[int, Place]:
        """By the `id` of each object that has `key`, where its value is."""
        if key not in self._places:
            self._places[key] = self._find(key)
        return self._places[key]

    def _find(self, key: str) -> dict[int, Place]:
        holders: list[int] = []
        self._collect(self.values, key, holders, 0)
        text, found = self.file.text, list[Place]()
        line, line_start, before = 1, 0, 0
        # In valid JSON only a key looks like this, as a quote within a string follows a backslash.
        for match in re.finditer(rf'"{key}"(?<!\\"{key}")\s*+:\s*+', text):
            if breaks := text.count("\n", before, offset := match.end()):
                line, line_start = line + breaks, text.rfind("\n", before, offset) + 1
            found.append(Place(line, offset - line_start, before := offset))
        if len(found) != len(holders):
            read_json(self.file)  # It names a key that is given twice.
            raise self.file.fault(1, f"A key {key!r} is spelt with an escape. Write it plainly.")
        return dict(zip(holders, found, strict=True))

    def _collect(self, value: Any, key: str, holders: list[int], depth: int) -> None:
        """The objects that have `key`, in the order in which it stands in the file."""
        if depth > MAX_NESTING:
            read_json(self.file)  # It names the line.
            raise self.file.fault(1, TOO_DEEP)
        for name, inner in value.items() if type(value) is dict else enumerate(value):
            if name == key:
                holders.append(id(value))
            if type(inner) is not str and inner and inner is not True:
                self._collect(inner, key, holders, depth + 1)


def read_values(file: TextFile) -> JsonValues:
    """What the C parser refuses, or what may pass a limit, is left to `read_json` and its messages."""
    text, values, end = file.text, list[Any](), 0
    if text.count(",") + text.count("[") <= MAX_VALUES:
        with suppress(ValueError, RecursionError):
            while (start := _SPACE.match(text, end).end()) < len(text) and len(values) < MAX_TASKS:
                value, end = _DECODER.raw_decode(text, start)
                values.append(value)
            if start == len(text):
                return JsonValues(file, values)
    return JsonValues(file, [node.plain() for node in read_json(file)])
