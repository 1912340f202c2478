"""Which items of a backlog are to be done, which of them form a task, and what each task comes after."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from fanfold.backlogs.items import Backlog, Item
from fanfold.core.options import suggestion
from fanfold.core.text import listing, one_line
from fanfold.formats.textfile import MAX_NESTING, TOO_DEEP, FileError, fault

_Node = tuple[str, str]
"""An item's id, with `within` for what all that it holds waits for, `start` for what it waits for itself, or
`end` for what waiting for it means."""


@dataclass(slots=True)
class Group:
    """The items of one task."""

    key: str
    items: list[Item] = field(default_factory=list)
    after: set[str] = field(default_factory=set)


class Grouping:
    def __init__(self, backlog: Backlog, name: str) -> None:
        """`name` is that of the file, for a fault."""
        self._backlog, self._name = backlog, name
        self.by_id: dict[str, Item] = {}
        self.notices: list[str] = []
        self._children = defaultdict[str | None, list[str]](list)
        for item in backlog.items:
            if (first := self.by_id.setdefault(item.id, item)) is not item:
                where = f"in {first.file}" if first.file != item.file else f"on line {first.line}"
                raise self.fault(item, f"The id {item.id!r:.60} is also used {where}. Change one.")
            self._children[item.parent].append(item.id)

    def fault(self, item: Item, message: str) -> FileError:
        return fault(item.file or self._name, item.line, message)

    def lineage(self, item: Item) -> Iterator[Item]:
        """The item, its parent, and so on up."""
        for _ in range(MAX_NESTING):
            yield item
            if item.parent not in self.by_id:
                return
            item = self.by_id[item.parent]
        raise self.fault(item, f"{item.id} is its own parent, at some distance. Or else: {TOO_DEEP}")

    def groups(self, is_wanted: Callable[[Item], bool]) -> list[Group]:
        wanted = {item.id: item.task or item.id for item in self._backlog.items if is_wanted(item)}
        groups: dict[str, Group] = {}
        waits = self._waits(wanted)
        for item_id, key in wanted.items():
            group = groups.get(key) or groups.setdefault(key, Group(key))
            group.items.append(self.by_id[item_id])
            group.after |= waits["start", item_id] - {key}
        return self._without_cycles(groups)

    def _waits(self, wanted: dict[str, str]) -> dict[_Node, frozenset[str]]:
        """For each node that matters, the keys of the tasks that it stands for."""
        needs: dict[_Node, list[_Node]] = {}
        todo: list[_Node] = [("end", item) for item in wanted]
        while todo:
            if (node := todo.pop()) not in needs:
                needs[node] = self._needs(node, wanted)
                todo += needs[node]
        keys: dict[_Node, frozenset[str]] = {}
        working: set[_Node] = set()
        for node in self._in_order(needs):
            kind, item = node
            held = [each for each in needs[node] if kind != "end" or each in working]
            own = frozenset([wanted[item]] if kind == "end" and item in wanted else ())
            if kind == "end" and (own or held):
                working.add(node)
            elif kind == "end":  # With nothing of it to do, it passes its waits on.
                held = needs[node]
            sets = [keys[each] for each in held]
            keys[node] = sets[0] if len(sets) == 1 and not own else own.union(*sets)
        self._note_unmet(wanted)
        return keys

    def _needs(self, node: _Node, wanted: dict[str, str]) -> list[_Node]:
        kind, item = node[0], self.by_id[node[1]]
        if kind == "end":
            passes = item.id in wanted or item.state in ("open", "heading") or self._backlog.is_sequence
            held = [("end", child) for child in self._children.get(item.id, ())]
            return [("start", item.id), *held] if passes else held
        above = {each.id for each in self.lineage(item)} if item.after else set()
        others = [self.by_id[each] for each in item.after if each in self.by_id and each not in above]
        own_parts = [other for other in others if any(each is item for each in self.lineage(other))]
        if kind == "start":
            return [("within", item.id), *(("end", other.id) for other in own_parts)]
        parts = {other.id for other in own_parts}
        parent = [("within", item.parent)] if item.parent in self.by_id else []
        return [*parent, *(("end", other.id) for other in others if other.id not in parts)]

    def _in_order(self, needs: dict[_Node, list[_Node]]) -> list[_Node]:
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            cycle = list(dict.fromkeys(item for _, item in reversed(error.args[1])))
            first = min((self.by_id[each] for each in cycle), key=lambda item: item.line)
            path = " after ".join([*cycle[:30], cycle[0]])
            raise self.fault(first, f"Items wait for each other in a cycle: {path}.") from None

    def _note_unmet(self, wanted: dict[str, str]) -> None:
        unmet = defaultdict[str, list[str]](list)
        for item in {each.id: each for one in wanted for each in self.lineage(self.by_id[one])}.values():
            for name in item.after:
                other = self.by_id.get(name)
                if name == item.id and item.id in wanted:
                    raise self.fault(item, f"{item.id} comes after itself, in a cycle.")
                if not other and not self._backlog.is_partial:
                    hint = suggestion(name, list(islice(self.by_id, 5_000)))
                    raise self.fault(item, f"{item.id} comes after {name!r:.60}, which is no item. {hint}")
                if not other:
                    unmet["not in the list"].append(f"{item.id} for {name}")
                elif other.state in ("open", "deferred") and other.id not in wanted:
                    is_implied = self._backlog.is_sequence and other.state == "deferred"
                    unmet["neither done nor run"] += [] if is_implied else [f"{item.id} for {name}"]
        self.notices += [
            one_line(f"These do not wait for an item that is {why}: {listing(pairs, 5)}.", 500)
            for why, pairs in unmet.items()
            if pairs
        ]

    def _without_cycles(self, groups: dict[str, Group]) -> list[Group]:
        """Tasks whose steps wait for each other become one."""
        place = {item.id: index for index, item in enumerate(self._backlog.items)}
        while cycle := _cycle_in(groups):
            first, *others = sorted(cycle, key=lambda key: place[groups[key].items[0].id])
            for other in map(groups.pop, others):
                groups[first].items += other.items
                groups[first].after |= other.after
            groups[first].items.sort(key=lambda item: place[item.id])
            for group in groups.values():
                if not group.after.isdisjoint(cycle):
                    group.after = (group.after - cycle | {first}) - {group.key}
        return list(groups.values())


def _cycle_in(groups: dict[str, Group]) -> set[str]:
    try:
        TopologicalSorter({key: group.after for key, group in groups.items()}).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


def steps(after: dict[str, Sequence[str]]) -> list[list[str]]:
    """The names that could run together, in turn."""
    sorter, found, place = TopologicalSorter(after), [], {name: index for index, name in enumerate(after)}
    sorter.prepare()
    while ready := sorter.get_ready():
        found.append(sorted((name for name in ready if name in place), key=place.__getitem__))
        sorter.done(*ready)
    return [step for step in found if step]
