"""JSON and JSON Lines as nodes. The `json` module gives no value's line, and refuses `007`."""

import json
import re
from collections.abc import Iterator

from fanfold.core.errors import UsageError
from fanfold.core.task import MAX_TASKS
from fanfold.formats.nodes import LONG_LIST, Node, twice
from fanfold.formats.textfile import MAX_NESTING, MAX_VALUES, TOO_DEEP, TOO_FULL, TOO_MANY, TextFile

SUFFIXES = (".json", ".jsonl", ".ndjson")

_STRING = r'"(?>[^"\\\n]++|\\.)*+"'
_BARE = r"-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?|true|false|null"
_TOKEN = re.compile(rf"\s*+(?:({_STRING})|({_BARE})(?![\w.])|(\S|\Z))")
# Lines such as "[ ] Fix it", "[bug] Crash", "[id].tsx" and "{ make; }" are not JSON.
_START = re.compile(
    rf"\s*+(?>\[\s*+)*+\{{\s*+(?:{_STRING}\s*+:|\}}\s*+\Z)"
    rf"|\s*+(?>\[\s*+)++(?:(?:{_STRING}|{_BARE})\s*+(?:[,\"]|\]\s*+(?:,|\Z))|(?<=\[)\]\s*+\Z)"
)


def looks_like_json(text: str) -> bool:
    return bool(_START.match(text))


def read_json(file: TextFile) -> list[Node]:
    """Each top-level value: one for JSON, one a line for JSON Lines."""
    reader = _Reader(file)
    values: list[Node] = []
    while reader.token:
        if len(values) == MAX_TASKS:
            raise file.fault(reader.line, TOO_MANY)
        values.append(reader.value(reader.line, 0))
    return values


class _Reader:
    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._tokens = _TOKEN.finditer(file.text)
        self._offset = 0
        self._values = 0
        self.line = 1
        self._advance()

    def _advance(self) -> None:
        match = next(self._tokens)
        self._string, self._bare, other = match.groups()
        self.token = self._string or self._bare or other
        self._previous_line = self.line
        if self.token:
            self.line += self._file.text.count("\n", self._offset, match.end())
        self._offset = match.end()

    def value(self, line: int, depth: int) -> Node:
        if self._string:
            return Node(self._text(), line)
        if bare := self._bare:
            self._advance()
            return Node(bare, line, bare=True)
        if self.token not in ("[", "{"):
            raise self._expected("a value")
        if depth == MAX_NESTING:
            raise self._file.fault(self.line, TOO_DEEP)
        if self.token == "[":
            return Node([self.value(self.line, depth + 1) for _ in self._entries("]")], line)
        mapping: dict[str, Node] = {}
        for _ in self._entries("}"):
            if not self._string:
                raise self._expected("a key in double quotes")
            key_line, key = self.line, self._text()
            if key in mapping:
                raise self._file.fault(key_line, twice(key, mapping[key]))
            if self.token != ":":
                raise self._expected("':'")
            self._advance()
            mapping[key] = self.value(key_line, depth + 1)
        return Node(mapping, line)

    def _entries(self, closer: str) -> Iterator[None]:
        """Pause before each entry of the list or object that opens here."""
        self._advance()
        count = 0
        while self.token != closer:
            if (count := count + 1) > MAX_TASKS:
                raise self._file.fault(self.line, LONG_LIST)
            self._values += 1
            if self._values > MAX_VALUES:
                raise self._file.fault(self.line, TOO_FULL)
            yield
            if self.token == ",":
                self._advance()
            elif self.token != closer:
                problem = f"Not valid JSON: ',' or '{closer}' is missing after a value. Add it."
                raise self._file.fault(self._previous_line, problem)
        self._advance()

    def _text(self) -> str:
        try:
            text: str = json.loads(self.token, strict=False)
            text.encode()
        except ValueError:
            problem = r"Not valid JSON: a string has a bad escape. Write a backslash as \\."
            raise self._file.fault(self.line, problem) from None
        self._advance()
        return text

    def _expected(self, what: str) -> UsageError:
        if self.token == '"':
            return self._file.fault(
                self.line, "Not valid JSON: a quote is not closed on this line. Close it."
            )
        rest = self._file.text[self._offset - len(self.token) : self._offset + 20].partition("\n")[0]
        found = repr(rest) if self.token else "the end of the file"
        return self._file.syntax_fault(self.line, f"Not valid JSON: found {found}. Put {what} there.")
