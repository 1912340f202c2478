"""A text as a tree of its parts. It keeps every byte, and is built only as deep as it is read."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TypeVar

T = TypeVar("T")


class Unmergeable(Exception):
    """The two sides cannot both hold, or it takes a person to tell."""


class Layout(Enum):
    """How a node's children stand to each other, which decides whether both sides may add one."""

    FIXED = auto()
    """Each has its own part to play. Only those on lines of their own form a sequence."""
    LIST = auto()
    """Commas part them."""
    ARGUMENTS = auto()
    """A list in which an entry without a name means something else at another position."""
    OPERATION = auto()
    """Together they are one value, such as `n < 10`."""
    LINES = auto()
    WORDS = auto()


class Rank(IntEnum):
    """Where a node must stand among others that are added at the same place."""

    FIRST = auto()
    """As a docstring must."""
    USUAL = auto()
    LAST = auto()
    """It takes in what follows, as a heading, `private` or a catch-all case does."""


@dataclass(slots=True, eq=False)
class Node:
    kind: str
    text: bytes
    gap: bytes = b""
    """The white space before it."""
    lead: bytes = b""
    """The comments and attributes above it, with the white space that follows them."""
    separator: bytes = b""
    note: bytes = b""
    """A comment at the end of its line, with the white space before that."""
    key: bytes | None = None
    """What it defines."""
    names: Sequence[bytes] = ()
    """What else it defines, as an import does each name that it brings in."""
    rank: Rank = Rank.USUAL
    is_token: bool = False
    """A keyword or a bracket."""
    is_unordered: bool = False
    """It means the same wherever it stands among its siblings."""
    is_positional: bool = False
    """A parameter that callers can only give by position, and may leave out."""
    is_exit: bool = False
    """Nothing after it runs."""
    read: Callable[[], "Parts | None"] = lambda: None
    _parts: "Parts | None" = field(default=None, init=False)

    @property
    def parts(self) -> "Parts | None":
        """None if it is one value, which cannot be merged."""
        self._parts = self._parts or self.read()
        return self._parts

    @property
    def content(self) -> tuple[bytes, bytes, bytes]:
        return self.lead, self.text, self.note

    @property
    def signature(self) -> bytes:
        """What stays the same when it is only formatted anew."""
        return squeezed(self.text)

    @property
    def is_apart(self) -> bool:
        """Whether a blank line comes before it."""
        return self.gap.count(b"\n") > 1


@dataclass(frozen=True, slots=True)
class Parts:
    children: Sequence[Node]
    end: bytes = b""
    """The white space after the last."""
    layout: Layout = Layout.FIXED
    is_open: bool = False
    """Two that were added under one name are one, with the children of both, as are two sections."""
    margin: bytes | None = None
    """The indentation of its children, where that is what makes them its own."""


def chosen(base: T, ours: T, theirs: T) -> T:
    """The one that has changed, or ours if both have."""
    return theirs if ours == base else ours


def is_collection(name: bytes) -> bool:
    """Whether a table of this name, such as `scripts`, holds entries that are independent of each other."""
    return bool(re.search(rb"(?i)(?:s|env|environment)\W*$", name[-40:]))


def squeezed(text: bytes) -> bytes:
    return b"".join(text.split())
