"""Merging one file by its structure, where git sees a conflict. It is a pure function of the texts.

The result is a proposal: it parses and defines nothing twice, but only a check can say that it is right.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from fanfold.fold.structure.alignment import between, common, edits, narrowed
from fanfold.fold.structure.languages import Language, language_of
from fanfold.fold.structure.merge import merged
from fanfold.fold.structure.nodes import Node, Unmergeable
from fanfold.fold.structure.refusals import refuse_loss, refuse_shifted_arguments, refuse_twice_defined

__all__ = ["LARGEST", "Merged", "edits", "is_shared_by_design", "merge_texts"]

LARGEST = 2**20
_MOST_LINES = 30_000
_LONGEST_LINE = 10_000
_MARKER = re.compile(rb"^(?:<{7,}|>{7,})(?: |\r?$)", re.MULTILINE)
_INDEX = re.compile(r"__init__\.py|index\.[jt]s|mod\.rs|go\.sum|yarn\.lock")


@dataclass(frozen=True, slots=True)
class Merged:
    text: bytes
    lines: tuple[int, ...]
    """Where each conflict was, counted from 1."""
    is_prose: bool


def is_shared_by_design(path: str) -> bool:
    """Whether tasks mostly just add entries to such a file, as to a changelog or a manifest."""
    language = language_of(path)
    return language.style == "prose" or language.is_data or bool(_INDEX.fullmatch(PurePosixPath(path).name))


def merge_texts(
    path: str,
    base: bytes | None,
    ours: bytes,
    theirs: bytes,
    *,
    unordered_only: bool = False,
    callers: Sequence[Iterable[bytes]] = ((), ()),
) -> Merged | None:
    """None if the two sides conflict. `base` is None if both have added the file.

    With `unordered_only`, only what means the same in any order is merged: imports, keys, definitions, prose.
    `callers` are each side's other Python files. They are read only if a parameter has moved.
    """
    try:
        return _merge(language_of(path), base, ours, theirs, unordered_only or base is None, callers)
    except (Unmergeable, RecursionError):
        return None


def _merge(
    language: Language,
    base: bytes | None,
    ours: bytes,
    theirs: bytes,
    unordered_only: bool,
    callers: Sequence[Iterable[bytes]],
) -> Merged:
    texts = [text.removeprefix(BOM_UTF8) for text in (base or b"", ours, theirs)]
    if not all(map(_is_plain_text, texts)) or len({b"\r\n" in text for text in texts if b"\n" in text}) > 1:
        raise Unmergeable("not a text that people edit")
    if base is None and not language.grammar and ours.partition(b"\n")[0] != theirs.partition(b"\n")[0]:
        raise Unmergeable("two files with one name")
    closer = narrowed(*texts)
    try:
        text = merged(*_parsed(language, closer), unordered_only=unordered_only)
    except Unmergeable:  # Edits that lie apart may still belong together, as do two brackets.
        if list(closer) == texts:
            raise
        text = merged(*_parsed(language, texts), unordered_only=unordered_only)
    if all(map(language.is_valid, texts[1:])):
        if not language.is_valid(text):
            raise Unmergeable("the result does not parse")
        if language.grammar == "python":
            for side, others in zip(texts[1:], callers, strict=True):
                refuse_shifted_arguments(text, side, filter(language.is_valid, others))
    refuse_loss(text, *texts, is_code=bool(language.grammar) and not language.is_data)
    refuse_twice_defined(*_parsed(language, (text, *texts[1:])))
    old, lines = closer[1].splitlines(), text.splitlines()
    places = tuple(new.start + 1 for _, new in between(common(old, lines), len(old), len(lines)))
    return Merged(BOM_UTF8 * ours.startswith(BOM_UTF8) + text, places, language.style == "prose")


def _is_plain_text(text: bytes) -> bool:
    if len(text) > LARGEST or b"\0" in text or text.count(b"\n") > _MOST_LINES or _MARKER.search(text):
        return False
    return max(map(len, text.split(b"\n"))) <= _LONGEST_LINE


def _parsed(language: Language, texts: Sequence[bytes]) -> tuple[Node, Node, Node]:
    first, second, third = map(language.read, texts)
    if not (first and second and third):
        raise Unmergeable("it does not parse")
    return first, second, third
