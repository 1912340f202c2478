"""Finding the backlog in a file or a folder. Every function blocks."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from fanfold.backlogs.items import Backlog, Document, Item, Reader
from fanfold.core.errors import UsageError
from fanfold.core.task import MAX_TASKS
from fanfold.core.text import listing, one_line
from fanfold.formats.textfile import TOO_MANY, read_text

_OWN_LISTS = ("tasks.md", "tasks.json", "tasks.yaml", "prd.json", "issues.jsonl", "tasks/tasks.json")
_LISTS_BELOW = (
    ".taskmaster/tasks/tasks.json",
    ".beads/issues.jsonl",
    *(f"{above}*/tasks.md" for above in ("", "specs/", ".kiro/specs/", "changes/", "openspec/changes/")),
)
_FOLDERS_OF_ITEMS = ("backlog/tasks", "tasks", ".")


@dataclass(frozen=True, slots=True)
class Found:
    backlog: Backlog
    name: str
    """Its file or folder, as it was given."""
    encodings: frozenset[str] = frozenset()


@cache
def _readers() -> list[Reader]:
    return [entry.load() for entry in sorted(entry_points(group="fanfold.backlogs"), key=lambda e: e.name)]


def of_a_tool(document: Document) -> Backlog | None:
    """None unless a reader knows its format."""
    return next(filter(None, (read(document) for read in _readers())), None)


def of_any_kind(document: Document) -> Backlog:
    return of_a_tool(document) or as_plain_list(document)


def as_plain_list(document: Document) -> Backlog:
    from fanfold.backlogs.other_files import refuse
    from fanfold.backlogs.readers import markdown  # Its parser is slow to import.

    refuse(document)
    return markdown.read(document)


def open_document(name: str, only: Sequence[str] = (), resumed: Container[str] = ()) -> Document:
    return Document(read_text(name), None if name == "-" else Path(name), only, resumed)


def lists_in(folder: Path) -> list[Path]:
    """The files in which tools keep their lists. One of the folder's own comes before any below it."""
    if own := next((folder / name for name in _OWN_LISTS if (folder / name).is_file()), None):
        return [own]
    return sorted({path for pattern in _LISTS_BELOW for path in folder.glob(pattern) if path.is_file()})


def one_item_a_file(folder: Path, only: Sequence[str]) -> Found | None:
    """A backlog whose items each have a Markdown file."""
    for inner in (folder / name for name in _FOLDERS_OF_ITEMS):
        documents = (open_document(str(path), only) for path in _markdown_in(inner))
        read = [(each.file.name, each.file.encoding, of_a_tool(each)) for each in documents]
        backlogs = {name: each for name, _, each in read if each and each.is_partial}
        if not backlogs:
            continue
        items: list[Item] = []
        for name, each in backlogs.items():
            for item in each.items:
                item.file = name
                items.append(item)
        by_id = {item.id: item for item in items}
        for item in items:  # A parent's file does not list its subtasks, which come before it.
            if item.parent in by_id:
                by_id[item.parent].after = [*by_id[item.parent].after, item.id]
        notices = [notice for each in backlogs.values() for notice in each.notices]
        if others := [Path(name).name for name, _, _ in read if name not in backlogs]:
            notices.append(f"Left out, as they hold no task: {listing(others, 10)}.")
        joined = replace(next(iter(backlogs.values())), items=items, notices=list(dict.fromkeys(notices)))
        return Found(joined, str(inner), frozenset(encoding for _, encoding, _ in read))
    return None


def _markdown_in(folder: Path) -> Iterator[Path]:
    paths = [path for path in folder.glob("*.[mM][dD]") if path.is_file()]
    if len(paths) > MAX_TASKS:
        raise UsageError("bad_file", one_line(f"{folder}: {TOO_MANY}"))
    return iter(sorted(paths, key=lambda path: (len(path.name.partition(" ")[0]), path.name)))
