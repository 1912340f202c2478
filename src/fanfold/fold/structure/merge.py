"""The three-way merge of two edited trees."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fanfold.fold.structure.additions import Additions
from fanfold.fold.structure.edit import Edit, matched
from fanfold.fold.structure.nodes import Layout, Node, Parts, Unmergeable, chosen, squeezed
from fanfold.fold.structure.outline import outline
from fanfold.fold.structure.refusals import refuse_doubtful, refuse_unreachable
from fanfold.fold.structure.writing import Writer


def merged(base: Node, ours: Node, theirs: Node, *, unordered_only: bool) -> bytes:
    """Raises `Unmergeable`."""
    return _Merger(unordered_only, base.text).text(base, ours, theirs)


@dataclass(frozen=True, slots=True)
class _Merger:
    unordered_only: bool
    whole_base: bytes

    def text(self, base: Node, ours: Node, theirs: Node) -> bytes:
        if len({base.text, ours.text, theirs.text}) < 3:
            return chosen(base.text, ours.text, theirs.text)
        if not (base.kind == ours.kind == theirs.kind and base.parts and ours.parts and theirs.parts):
            raise Unmergeable(f"two values for {base.text[:60]!r}")
        return _Children(self, base.parts, ours.parts, theirs.parts).text(base.kind)

    def node(self, base: Node, ours: Node, theirs: Node) -> Node:
        sides = base, ours, theirs
        return replace(
            theirs if ours.content == base.content else ours,
            text=self.text(*sides),
            gap=chosen(*(side.gap for side in sides)),
            lead=self._comment(*(side.lead for side in sides)),
            separator=chosen(*(side.separator for side in sides)),
            note=self._comment(*(side.note for side in sides), may_grow=False),
        )

    def _comment(self, base: bytes, ours: bytes, theirs: bytes, *, may_grow: bool = True) -> bytes:
        if len({base, ours, theirs}) == 3 and not (may_grow and base and ours and theirs):
            raise Unmergeable("two comments for one line")
        nodes = (Node("comment", text, read=partial(outline, text, "prose")) for text in (base, ours, theirs))
        text = self.text(*nodes)
        return text + ours[len(ours.rstrip()) :] if may_grow and text and not text[-1:].isspace() else text


class _Children:
    """The merge of the children of a node that both sides have changed."""

    def __init__(self, merger: _Merger, base: Parts, ours: Parts, theirs: Parts) -> None:
        self._merger = merger
        self._sides = base, ours, theirs
        self._base = base.children
        self._ours, self._theirs = Edit.of(base, ours), Edit.of(base, theirs)
        layouts = {side.layout for side in self._sides}
        self._layout = Layout.LIST if layouts == {Layout.LIST, Layout.FIXED} else ours.layout
        self._origin: dict[Node, list[Node]] = {}

    def text(self, kind: str) -> bytes:
        merger, base, ours, theirs = self._merger, self._sides[0], self._ours, self._theirs
        refuse_doubtful(base, ours, theirs, self._layout, unordered_only=merger.unordered_only)
        additions, nodes = Additions(base, ours, theirs, self._layout, merger.whole_base), list[Node]()
        for at in range(len(self._base) + 1):
            nodes += [*additions.at(at), *self._replacement(at), *self._kept(at)]
        children = list(self._without_twins(nodes))
        refuse_unreachable(children, ours, theirs)
        pieces = Writer(self._sides, self._layout, self._origin, merger.whole_base).pieces(children, kind)
        return b"".join(pieces) + chosen(*(side.end for side in self._sides))

    def _replacement(self, at: int) -> list[Node]:
        ours, theirs, count = self._ours, self._theirs, len(self._base)
        left, right = ours.replaced.get(at, []), theirs.replaced.get(at, [])
        if left and [node.content for node in left] == [node.content for node in right]:
            return left
        for nodes, edit, other in ((left, ours, theirs), (right, theirs, ours)):
            if nodes and not all(each in other.kept for each in edit.gone_from(at, count)):
                raise Unmergeable(f"two replacements of {self._base[at].text[:60]!r}")
        return left or right

    def _kept(self, at: int) -> Iterator[Node]:
        ours, theirs = self._ours.kept.get(at), self._theirs.kept.get(at)
        if ours and theirs:
            node = self._merger.node(self._base[at], ours, theirs)
            self._origin[node] = [self._base[at], ours, theirs]
            yield node
        elif left := ours or theirs:
            before, after = (squeezed(b"".join(node.content)) for node in (self._base[at], left))
            if before != after:
                raise Unmergeable(f"changed and removed: {self._base[at].text[:60]!r}")

    def _without_twins(self, nodes: list[Node]) -> Iterator[Node]:
        """What both sides have added under one name is kept once, where it first stands."""
        present, by_key = set(nodes), defaultdict[bytes | None, list[Node]](list)
        for node in filter(present.__contains__, self._ours.new):
            by_key[node.key].append(node)
        twins: dict[Node, tuple[Node, Node]] = {}
        for theirs in self._theirs.new:
            if theirs in present and theirs.key and theirs.key in by_key:
                ours, *others = by_key[theirs.key]
                if others or ours in twins or (theirs.key.endswith(b"()") and not theirs.is_unordered):
                    raise Unmergeable(f"{theirs.key!r} is set or called several times")
                twins[ours] = twins[theirs] = ours, theirs
        for node in nodes:
            if node not in twins:
                yield node
            elif present.issuperset(pair := twins[node]):
                present.remove(node)
                both = self._merger.node(_shared(*pair), *pair)
                self._origin[both := replace(both, gap=node.gap, separator=node.separator)] = [node]
                yield both


def _shared(ours: Node, theirs: Node) -> Node:
    """A base for two nodes that were both added: their heading, with nothing under it."""
    if ours.text == theirs.text:
        return replace(theirs, lead=b"", note=b"")
    a, b = ours.parts, theirs.parts
    if not (a and b and a.is_open and b.is_open):
        raise Unmergeable(f"two values for {ours.key!r}")
    if ours.kind == "section" and a.children[0].text != b.children[0].text:
        raise Unmergeable(f"two headings for {ours.key!r}")
    children = []
    for i, j in matched(a.children, b.children):
        left, right = a.children[i], b.children[j]
        if left.text == right.text:
            children.append(left)
        elif not left.key and left.kind == right.kind and left.kind != "line" and left.parts:
            children.append(_shared(left, right))
    return Node(ours.kind, b"", read=lambda: replace(a, children=children))
