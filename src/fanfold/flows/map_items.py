"""The items of a map: plain lines, CSV, TSV, JSON or JSON Lines."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fanfold.core.task import MAX_TASKS
from fanfold.formats import json_nodes
from fanfold.formats.csv_table import Header, column_key, find_header, read_rows
from fanfold.formats.nodes import Node
from fanfold.formats.textfile import TOO_MANY, TextFile, read_text

ITEM = "item"


@dataclass(frozen=True, slots=True)
class Item:
    """`values` holds the wanted columns by their `column_key`. `label` is the item or its first column."""

    line: int
    label: str
    values: dict[str, str]


@dataclass(frozen=True, slots=True)
class Items:
    """`columns` maps each `column_key` to its name as typed; `line` is where the file names them."""

    source: str
    line: int
    columns: dict[str, str]
    rows: list[Item]
    notices: Sequence[str] = ()
    encoding: str = "utf-8"


def read_items(path: str, wanted: Collection[str] = (ITEM,)) -> Items:
    """Read `path`, or standard input for `-`. `wanted` are the `column_key`s that the prompt may mean."""
    file = read_text(path)
    is_table = file.suffix in (".csv", ".tsv")
    if file.suffix in json_nodes.SUFFIXES or (not is_table and json_nodes.looks_like_json(file.text)):
        return _from_json(file, wanted)
    header = find_header(file, wanted)
    if header and (is_table or _means_columns(header, wanted)):
        return _from_table(file, header, wanted)
    texts = ((number, line.strip()) for number, line in enumerate(file.lines(), 1))
    return _gather(file, 1, {ITEM: ITEM}, (Item(line, text, {ITEM: text}) for line, text in texts if text))


def _means_columns(header: Header, wanted: Collection[str]) -> bool:
    """Whether a file without a table's suffix is a table, judged by the prompt's placeholders."""
    found = any(column_key(name) in wanted for name in header.names)
    if len(header.names) == 1:
        return found and header.line == 1 and ITEM not in wanted
    return found or ITEM not in wanted


def _gather(file: TextFile, line: int, columns: dict[str, str], found: Iterable[Item]) -> Items:
    rows: list[Item] = []
    for item in found:
        if len(rows) == MAX_TASKS:
            raise file.fault(item.line, TOO_MANY)
        rows.append(item)
    if not rows:
        raise file.fault(line, "There are no items. Add a line or a row for each.")
    return Items(file.name, line, columns, rows, encoding=file.encoding)


def _places(file: TextFile, line: int, names: Iterable[str], wanted: Collection[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for index, name in enumerate(names):
        key = column_key(name)
        if key and places.setdefault(key, index) != index and key in wanted:
            raise file.fault(line, f"Two columns are named {name!r:.60}. Rename one.")
    return places


def _from_table(file: TextFile, header: Header, wanted: Collection[str]) -> Items:
    places = _places(file, header.line, header.names, wanted)
    first = min(places.values())
    used = [(key, index) for key, index in places.items() if key in wanted]
    rows, notices = read_rows(file, header)
    found = (Item(line, cells[first], {key: cells[index] for key, index in used}) for line, cells in rows)
    columns = {key: header.names[index] for key, index in places.items()}
    return replace(_gather(file, header.line, columns, found), notices=notices)


def _from_json(file: TextFile, wanted: Collection[str]) -> Items:
    nodes = json_nodes.read_json(file)
    if len(nodes) == 1:
        nodes = _unwrapped(nodes[0], wanted, one_line=file.suffix in (".jsonl", ".ndjson"))
    columns: dict[str, str] = {}

    def rows() -> Iterator[Item]:
        for node in nodes:
            fields = node.value if isinstance(node.value, dict) else {}
            names, values = list(fields), list(fields.values())
            places = _places(file, node.line, names, wanted)
            for key, index in places.items():
                columns.setdefault(key, names[index].strip())
            found = {key: values[index].text() for key, index in places.items() if key in wanted}
            if ITEM in wanted and ITEM not in found:
                found[ITEM] = node.text()
            if label := (values[0].text() or "task") if values else node.text().strip():
                yield Item(node.line, label, found)

    items = _gather(file, nodes[0].line if nodes else 1, columns, rows())
    columns.setdefault(ITEM, ITEM)
    return items


def _unwrapped(root: Node, wanted: Collection[str], *, one_line: bool) -> list[Node]:
    """The list that is the whole file, or the only list in an object, as in an API response."""
    if (
        isinstance(root.value, dict)
        and not one_line
        and not any(column_key(key) in wanted for key in root.value)
    ):
        lists = [node.value for node in root.value.values() if isinstance(node.value, list)]
        return lists[0] if len(lists) == 1 else [root]
    return root.value if isinstance(root.value, list) else [root]
