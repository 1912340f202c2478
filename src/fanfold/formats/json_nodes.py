"""JSON and JSON Lines as nodes.

The `json` module parses. Its C scanner reports no positions and cannot be stopped at a limit, so this uses
its Python scanner, with a callback for each value.
"""

import json
import json.scanner
import re
from collections.abc import Callable
from typing import Any

from fanfold.core.task import MAX_TASKS
from fanfold.formats.nodes import LONG_LIST, Node, duplicate_key
from fanfold.formats.textfile import (
    MAX_NESTING,
    MAX_VALUES,
    TOO_DEEP,
    TOO_FULL,
    TOO_MANY,
    FileError,
    TextFile,
)

SUFFIXES = (".json", ".jsonl", ".ndjson")

_STRING = r'"(?>[^"\\\n]++|\\.)*+"'
# Wider than JSON's numbers: 007 is kept as typed.
_BARE = re.compile(r"(?:-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?|true|false|null)(?![\w.])")
# Lines such as "[ ] Fix it", "[bug] Crash", "[id].tsx" and "{ make; }" are not JSON.
_START = re.compile(
    rf"\s*+(?>\[\s*+)*+\{{\s*+(?:{_STRING}\s*+:|\}}\s*+\Z)"
    rf"|\s*+(?>\[\s*+)++(?:(?:{_STRING}|{_BARE.pattern})\s*+(?:[,\"]|\]\s*+(?:,|\Z))|(?<=\[)\]\s*+\Z)"
)
# What may follow an entry. The match takes in a trailing comma, which `json` would refuse.
_AFTER_ENTRY = {closer: re.compile(rf"\s*+(?:(?:,\s*+)?(?=\{closer})|(?=,))") for closer in "]}"}
_UP_TO_OPEN_QUOTE: Any = re.compile(rf'(?>[^"]++|{_STRING})*+"?')
_SPACE: Any = re.compile(r"\s*+")
# Pasted JSON is often indented with no-break spaces.
_ANY_SPACE = {"_w": _SPACE.match, "_ws": " \t\n\r\f\v\xa0\u2002\u2003\u2009\u202f\u3000"}
_BAD_ESCAPE = r"Not valid JSON: a string has a bad escape. Write a backslash as \\."
_OPEN_QUOTE = "Not valid JSON: a quote is not closed on this line. Close it."


def looks_like_json(text: str) -> bool:
    return bool(_START.match(text))


def read_json(file: TextFile) -> list[Node]:
    """Each top-level value: one for JSON, one a line for JSON Lines."""
    reader, values, end = _Reader(file), list[Node](), 0
    while (start := _SPACE.match(file.text, end).end()) < len(file.text):
        if len(values) == MAX_TASKS:
            raise file.fault(file.line_at(start), TOO_MANY)
        node, end = reader.value(start, reader.line_at(start))
        values.append(node)
    return values


class _Reader:
    def __init__(self, file: TextFile) -> None:
        # Strings may hold tabs but not line breaks, so the text ends at a quote that its line leaves open.
        self._text: str = _UP_TO_OPEN_QUOTE.match(file.text)[0]
        self._file = file
        self._offset, self._line, self._depth, self._values = 0, 1, 0, 0
        decoder: Any = json.JSONDecoder(strict=False, object_pairs_hook=self._mapping)
        array, mapping = decoder.parse_array, decoder.parse_object
        decoder.parse_array = lambda at, _, *hooks: array(at, self._entries("]", at[1]), *hooks, **_ANY_SPACE)
        decoder.parse_object = lambda at, strict, _, *hooks: mapping(
            at, strict, self._entries("}", at[1]), *hooks, **_ANY_SPACE
        )
        self._scan = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]

    def line_at(self, offset: int) -> int:
        """Offsets must come in order, so that each line is counted once."""
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset
        return self._line

    def value(self, start: int, line: int) -> tuple[Node, int]:
        """The value at `start`, and the offset after it."""
        if not self._text.startswith(('"', "[", "{"), start):
            if bare := _BARE.match(self._text, start):
                return Node(bare[0], line, bare=True), bare.end()
            raise self._expected("a value", start)
        if self._depth == MAX_NESTING and self._text[start] != '"':
            raise self._file.fault(self.line_at(start), TOO_DEEP)
        self._depth += 1
        try:
            value, end = self._scan(self._text, start)
        except json.JSONDecodeError as error:
            raise self._syntax_fault(error) from None
        self._depth -= 1
        if isinstance(value, str):
            self._refuse_surrogates(value, line)
        return Node(value, line), end

    def _entries(self, closer: str, end: int) -> Callable[[str, int], tuple[Node, int]]:
        """The scanner's callback for the values of the list or object whose bracket ends at `end`."""
        count = 0

        def entry(text: str, start: int) -> tuple[Node, int]:
            nonlocal count, end
            line = self.line_at(text.index('"', end) if closer == "}" else start)  # That of its key.
            count, self._values = count + 1, self._values + 1
            if count > MAX_TASKS or self._values > MAX_VALUES:
                raise self._file.fault(line, LONG_LIST if count > MAX_TASKS else TOO_FULL)
            node, end = self.value(start, line)
            if not (after := _AFTER_ENTRY[closer].match(text, end)):
                problem = f"Not valid JSON: ',' or '{closer}' is missing after a value. Add it."
                raise self._file.fault(self.line_at(end), problem)
            return node, after.end()

        return entry

    def _mapping(self, pairs: list[tuple[str, Node]]) -> dict[str, Node]:
        mapping: dict[str, Node] = {}
        for key, node in pairs:
            self._refuse_surrogates(key, node.line)
            if mapping.setdefault(key, node) is not node:
                raise self._file.fault(node.line, duplicate_key(key, mapping[key]))
        return mapping

    def _refuse_surrogates(self, text: str, line: int) -> None:
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise self._file.fault(line, _BAD_ESCAPE)

    def _syntax_fault(self, error: json.JSONDecodeError) -> FileError:
        if error.msg.startswith("Expecting"):
            return self._expected("':'" if ":" in error.msg else "a key in double quotes", error.pos)
        return self._file.fault(error.lineno, _BAD_ESCAPE if "escape" in error.msg else _OPEN_QUOTE)

    def _expected(self, what: str, offset: int) -> FileError:
        if offset == len(self._text) - 1 and self._text.endswith('"'):
            return self._file.fault(self._file.line_at(offset), _OPEN_QUOTE)
        rest = self._file.text[offset : offset + 21].partition("\n")[0]
        line = self._file.line_at(offset if rest else len(self._text.rstrip()))
        found = repr(rest) if rest else "the end of the file"
        return self._file.syntax_fault(line, f"Not valid JSON: found {found}. Put {what} there.")
