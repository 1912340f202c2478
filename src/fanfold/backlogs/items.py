"""The one shape that every format is read into."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from fanfold.formats import json_nodes
from fanfold.formats.json_values import JsonValues, read_values
from fanfold.formats.nodes import Node
from fanfold.formats.textfile import TextFile

State = Literal["open", "finished", "deferred", "heading"]
"""`deferred` is neither done nor to be run. A `heading` is no work of its own, and only holds other items."""


@dataclass(frozen=True, slots=True)
class Tick:
    """The edit that marks an item as done: `old`, at this place in `TextFile.text`, becomes `new`."""

    line: int
    column: int
    """From 0. Lines count from 1."""
    old: str
    new: str


@dataclass(slots=True, kw_only=True)  # Not frozen, which would triple the time to make one.
class Item:
    id: str
    """Unique in its backlog, and the same after other items have been ticked, added or removed."""
    title: str
    text: str
    """All that an agent is to read of it: its title, details and acceptance criteria, but no other item."""
    line: int
    file: str | None = None
    """If it is not in the document that was read."""
    state: State = "open"
    parent: str | None = None
    """To come after an item, or to pick it, is to do so with all that it holds. So is to be in one."""
    task: str | None = None
    """The id of the item or heading that names its task. Open items with the same one form one task."""
    after: Sequence[str] = ()
    priority: int = 0
    """Higher starts first."""
    labels: Sequence[str] = ()
    paths: Sequence[str] = ()
    context: str = ""
    """Background for its task. A heading's is for all that it holds."""
    tick: Tick | None = None
    """None if its file is not to be written."""
    url: str | None = None
    """Of the GitHub issue that a pull request closes."""
    name: str | None = None
    """For its task. The default is made from its id and title."""
    twins: int = 0
    """How many others only their position tells apart from it, or from an item that it is in."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Backlog:
    format: str
    """For people, such as "spec-kit"."""
    items: Sequence[Item]
    """In the tool's order, finished ones included."""
    context: str = ""
    """For every task. It must not change when an item is ticked."""
    beside: Sequence[Path] = ()
    """The files of its spec."""
    notices: Sequence[str] = ()
    is_partial: bool = False
    """It is an export or a query, so an item may come after one that it lacks."""
    is_sequence: bool = False
    """Its order is that of its steps, so an item waits for the open ones before one that is finished."""
    is_own: bool = False
    """It is a plain list and no other tool's, so its tasks may be commands."""
    options: Node | None = None
    """Run options, from a plain list's front matter."""


@dataclass(frozen=True)
class Document:
    """A file that readers are offered in turn. They share what has been parsed."""

    file: TextFile
    path: Path | None = None
    """None for standard input, and when it is read only to be ticked."""
    only: Sequence[str] = ()
    """The patterns of --only, for a format that keeps several lists in one file."""
    resumed: Container[str] = ()
    """On a resume, the names of the run's tasks, among other things that it has taken from the file."""

    @cached_property
    def json(self) -> list[Node] | None:
        """Its top-level values, or None if it is not JSON. Raises if it is broken JSON."""
        return json_nodes.read_json(self.file) if self._is_json else None

    @cached_property
    def plain_json(self) -> JsonValues:
        """The same as plain values, which is ten times as fast. There are none if it is not JSON."""
        return read_values(self.file) if self._is_json else JsonValues(self.file, [])

    @property
    def _is_json(self) -> bool:
        return self.file.suffix in json_nodes.SUFFIXES or json_nodes.looks_like_json(self.file.text)


Reader = Callable[[Document], Backlog | None]
"""It knows its format by the content, and gives None for any other. A fault raises `TextFile.fault`."""
