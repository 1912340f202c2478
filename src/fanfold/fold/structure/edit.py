"""What one side has done to a node's children: which it kept, added, replaced or removed."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import product

from fanfold.fold.structure.alignment import Pairs, between, common
from fanfold.fold.structure.nodes import Node, Parts

_TOKEN = re.compile(rb"\w+|[^\w\s]")
_MOST_COMPARED = 400


def _likeness(old: Node, new: Node) -> float:
    a, b = (Counter(_TOKEN.findall(node.text[:4_000])) for node in (old, new))
    return 2 * (a & b).total() / (a.total() + b.total() or 1)


def matched(old: Sequence[Node], new: Sequence[Node]) -> Pairs:
    """Nodes are the same if they read the same, or else define the same, or else look alike."""

    def by_text(a: Sequence[Node], b: Sequence[Node]) -> Pairs:
        return common([node.signature for node in a], [node.signature for node in b])

    def by_key(a: Sequence[Node], b: Sequence[Node]) -> Pairs:
        keys: list[list[Hashable]] = [[node.key or node for node in nodes] for nodes in (a, b)]
        return common(*keys)

    pairs: Pairs = []
    for match in (by_text, by_key, _alike):
        for a, b in list(between(pairs, len(old), len(new))):
            found = match(old[a.start : a.stop], new[b.start : b.stop]) if a and b else []
            pairs += [(a.start + i, b.start + j) for i, j in found]
        pairs.sort()
    return pairs


def _alike(old: Sequence[Node], new: Sequence[Node]) -> Pairs:
    if len(old) == 1 == len(new):
        is_other = old[0].key and new[0].key and _likeness(old[0], new[0]) < 0.6
        return [] if is_other or old[0].is_token != new[0].is_token else [(0, 0)]
    if len(old) * len(new) > _MOST_COMPARED:
        return []
    same_kind = ((i, j) for i, j in product(range(len(old)), range(len(new))) if old[i].kind == new[j].kind)
    pairs: Pairs = []
    for score, i, j in sorted((-_likeness(old[i], new[j]), i, j) for i, j in same_kind):
        least = 0.8 if old[i].key and new[j].key else 0.5 if old[i].kind != "block" else 0
        if -score >= least and all((i - a) * (j - b) > 0 for a, b in pairs):
            pairs.append((i, j))
    return sorted(pairs)


@dataclass(slots=True)
class Edit:
    """What one side has made of a node's children. Its positions are those of the base."""

    parts: Parts
    changed: set[int] = field(default_factory=set)
    """Those that are gone, or differ in more than white space."""
    kept: dict[int, Node] = field(default_factory=dict)
    added: dict[int, list[Node]] = field(default_factory=dict)
    """Before the child at that position."""
    replaced: dict[int, list[Node]] = field(default_factory=dict)
    """In place of the children that are gone from that position on."""

    @classmethod
    def of(cls, base: Parts, side: Parts) -> "Edit":
        old, new, edit = base.children, side.children, cls(side)
        pairs = matched(old, new)
        edit.kept = {a: new[b] for a, b in pairs}
        edit.changed = set(range(len(old))) - {a for a, b in pairs if old[a].signature == new[b].signature}
        for a, b in between(pairs, len(old), len(new)):
            if b:
                (edit.replaced if a else edit.added)[a.start] = list(new[b.start : b.stop])
        return edit

    @property
    def new(self) -> list[Node]:
        return [node for nodes in (*self.added.values(), *self.replaced.values()) for node in nodes]

    def gone_from(self, start: int, count: int) -> range:
        return range(start, next((at for at in range(start, count) if at in self.kept), count))
