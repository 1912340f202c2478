"""A file's hunks as rows of tokens, with their syntax and changed words marked. No text becomes markup."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import groupby

from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_for_filename
from pygments.util import ClassNotFound

from fanfold.core.text import visible
from fanfold.fold.patches import Hunk

LEXED_BYTES = 200_000
_LONGEST_LEXED = 1_000
"""Some lexers take quadratic time over one line."""
_MOST_WORDS = 400
_LEAST_ALIKE = 0.4
_CLASSES = (
    (token.Comment.Preproc, "keyword"),
    (token.Comment, "remark"),
    (token.String, "string"),
    (token.Number, "number"),
    (token.Keyword, "keyword"),
    (token.Operator.Word, "keyword"),
    *((kind, "defined") for kind in (token.Name.Function, token.Name.Class, token.Name.Decorator)),
    *((kind, "defined") for kind in (token.Name.Tag, token.Generic.Heading, token.Generic.Subheading)),
)
_WORD = re.compile(r"\w+|\s+|.")


@dataclass(slots=True)
class Row:
    sign: str
    """`+`, `-`, a space, or `@` for what is no line of the file."""
    old: int | None
    new: int | None
    text: str
    syntax: Sequence[str] = ()
    """A class for each character, if known."""
    changed: set[int] = field(default_factory=set)

    def json(self) -> list[object]:
        """A line's closing carriage return shows only if that is what changed."""
        text = self.text if len(self.text) - 1 in self.changed else self.text.removesuffix("\r")
        if not (self.syntax or self.changed):
            return [self.sign, self.old, self.new, [[visible(text)]]]

        def classes(at: int) -> str:
            return f"{self.syntax[at] if self.syntax else ''}{' changed' * (at in self.changed)}".strip()

        runs = groupby(range(len(text)), classes)
        tokens = [[visible("".join(text[at] for at in run)), name] for name, run in runs]
        return [self.sign, self.old, self.new, tokens]


def rows_of(hunks: Sequence[Hunk]) -> Iterator[Row]:
    for hunk in hunks:
        yield Row("@", None, None, hunk.header)
        old, new = hunk.old_start, hunk.new_start
        for line in hunk.lines:
            if (sign := line[0]) == "\\":
                yield Row("@", None, None, line)
                continue
            yield Row(sign, old if sign != "+" else None, new if sign != "-" else None, line[1:])
            old, new = old + (sign != "+"), new + (sign != "-")


def mark_syntax(
    rows: Sequence[Row], path: str, read_sources: Callable[[], Mapping[str, str]], deadline: float
) -> None:
    """The sources are the whole "old" and "new" file, if at hand, since a hunk may begin inside a string."""
    if time.monotonic() > deadline:
        return
    with suppress(ClassNotFound):
        lexer = get_lexer_for_filename(path, stripnl=False)
        sources = read_sources()
        for side, signs in (("new", "+ "), ("old", "-")):
            lines = {number: row for row in rows if (number := getattr(row, side))}
            if not (wanted := [number for number, row in lines.items() if row.sign in signs]):
                continue
            whole = dict(enumerate(sources.get(side, "").split("\n"), 1))
            texts = dict(sorted((whole | {number: row.text for number, row in lines.items()}).items()))
            for number, classes in zip(texts, _lexed(lexer, list(texts.values()), deadline), strict=False):
                if (row := lines.get(number)) and row.sign in signs and len(classes) == len(row.text):
                    row.syntax = classes
                if number >= wanted[-1]:
                    break


def _lexed(lexer: Lexer, lines: Sequence[str], deadline: float) -> Iterator[list[str]]:
    """For each line, a class for each character. It stops early at `deadline`."""
    text = "".join(f"{line if len(line) <= _LONGEST_LEXED else ''}\n" for line in lines)
    classes: list[str] = []
    for kind, value in lexer.get_tokens(re.sub("[\r\ufeff]", " ", text)):
        if time.monotonic() > deadline:
            return
        name = next((name for parent, name in _CLASSES if token.is_token_subtype(kind, parent)), "")
        *ended, rest = value.split("\n")
        for part in ended:
            yield classes + [name] * len(part)
            classes = []
        classes += [name] * len(rest)


def mark_words(rows: Sequence[Row], deadline: float) -> None:
    """Compare each run of removed lines with the added lines that follow it."""
    lines = (row for row in rows if not (row.sign == "@" and row.text.startswith("\\")))
    for _, run in groupby(lines, lambda row: row.sign in "+-"):
        block = list(run)
        old, new = ([row for row in block if row.sign == sign] for sign in "-+")
        pairs = [([a], [b]) for a, b in zip(old, new, strict=True)] if len(old) == len(new) else [(old, new)]
        for before, after in pairs:
            if before and after and time.monotonic() < deadline:
                _compare(before, after)


def _compare(*sides: Sequence[Row]) -> None:
    if any(sum(len(row.text) for row in side) > 20 * _MOST_WORDS for side in sides):
        return
    words = [[(row, found) for row in side for found in _WORD.finditer(row.text)] for side in sides]
    if max(map(len, words)) > _MOST_WORDS:
        return
    old, new = ([found[0] for _, found in side] for side in words)
    edits = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    kept = sum(len("".join(old[start:end]).strip()) for how, start, end, *_ in edits if how == "equal")
    if kept < _LEAST_ALIKE * min(len("".join(side).strip()) for side in (old, new)):
        return  # Marking nearly every word of a rewritten line would say nothing.
    for how, old_start, old_end, new_start, new_end in edits:
        for row, found in (*words[0][old_start:old_end], *words[1][new_start:new_end]) * (how != "equal"):
            row.changed.update(range(*found.span()))
