"""The three-way merge of two edited trees. Every rule for what may be merged is here."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from typing import TypeVar

from fanfold.fold.structure.alignment import Pairs, between, common
from fanfold.fold.structure.nodes import Layout, Node, Parts, Unmergeable, squeezed
from fanfold.fold.structure.outline import outline

T = TypeVar("T")

_TOKEN = re.compile(rb"\w+|[^\w\s]")
_WORD = re.compile(rb"\w+")
_LONG = 6
_NUMBER = re.compile(rb"[-+]?\d[\w.]*")
_NUMBERED = re.compile(rb"[^=\n]*[^=!<>\n]=\s*(\d+)\W*")
_MOST_COMPARED = 400


def merged(base: Node, ours: Node, theirs: Node, *, unordered_only: bool) -> bytes:
    """Raises `Unmergeable`. Where both sides add something, ours comes first."""
    return _Merger(unordered_only, base.text).text(base, ours, theirs)


def refuse_twice_defined(result: Node, ours: Node, theirs: Node) -> None:
    """Edits that lie far apart, and so never meet in the merge, can still add one name twice."""
    if result.text in (ours.text, theirs.text) or not (result.parts and ours.parts and theirs.parts):
        return
    children, left, right = result.parts.children, ours.parts.children, theirs.parts.children
    own, *others = (Counter(map(_identity, nodes)) for nodes in (children, left, right))
    for key, count in own.items():
        if (
            key
            and count > max(1, *(counts[key] for counts in others))
            and result.parts.layout != Layout.WORDS
        ):
            raise Unmergeable(f"{key!r} is defined twice")
    in_theirs = dict(_matched(children, right))
    for at, in_ours in _matched(children, left):
        if at in in_theirs:
            refuse_twice_defined(children[at], left[in_ours], right[in_theirs[at]])


def _identity(node: Node) -> bytes | None:
    """One piece of work that has reached both sides, in different places, is also there twice."""
    return node.key or (
        _signature(node) if not node.is_token and len(_WORD.findall(node.text[:200])) > 1 else None
    )


def _chosen(base: T, ours: T, theirs: T) -> T:
    return theirs if ours == base else ours


def _signature(node: Node) -> bytes:
    return squeezed(node.text)


def _likeness(old: Node, new: Node) -> float:
    a, b = (Counter(_TOKEN.findall(node.text[:4_000])) for node in (old, new))
    return 2 * (a & b).total() / (a.total() + b.total() or 1)


def _matched(old: Sequence[Node], new: Sequence[Node]) -> Pairs:
    """Nodes are the same if they read the same, or else define the same, or else look alike."""

    def by_text(a: Sequence[Node], b: Sequence[Node]) -> Pairs:
        return common(list(map(_signature, a)), list(map(_signature, b)))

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
class _Edit:
    """What one side has made of a node's children. Its positions are those of the base."""

    parts: Parts
    kept: dict[int, Node] = field(default_factory=dict)
    added: defaultdict[int, list[Node]] = field(default_factory=lambda: defaultdict(list))
    """Before the child at that position."""
    replaced: dict[int, list[Node]] = field(default_factory=dict)
    """In place of the children that are gone from that position on."""

    @classmethod
    def of(cls, base: Parts, side: Parts) -> "_Edit":
        old, new, edit = base.children, side.children, cls(side)
        pairs = _matched(old, new)
        edit.kept = {a: new[b] for a, b in pairs}
        for a, b in between(pairs, len(old), len(new)):
            if b:
                (edit.replaced if a else edit.added)[a.start] = list(new[b.start : b.stop])
        return edit

    @property
    def new(self) -> list[Node]:
        return [node for nodes in (*self.added.values(), *self.replaced.values()) for node in nodes]

    def gone_from(self, start: int, count: int) -> range:
        return range(start, next((at for at in range(start, count) if at in self.kept), count))


@dataclass(frozen=True, slots=True)
class _Merger:
    unordered_only: bool
    whole_base: bytes

    def text(self, base: Node, ours: Node, theirs: Node) -> bytes:
        if len({base.text, ours.text, theirs.text}) < 3:
            return _chosen(base.text, ours.text, theirs.text)
        if not (base.kind == ours.kind == theirs.kind and base.parts and ours.parts and theirs.parts):
            raise Unmergeable(f"two values for {base.text[:60]!r}")
        return _Children(self, base.parts, ours.parts, theirs.parts).text(base.kind)

    def node(self, base: Node, ours: Node, theirs: Node) -> Node:
        sides = base, ours, theirs
        return replace(
            _chosen(base, ours, theirs) if ours.content != base.content else theirs,
            text=self.text(*sides),
            gap=_chosen(*(side.gap for side in sides)),
            lead=self._comment(*(side.lead for side in sides)),
            separator=_chosen(*(side.separator for side in sides)),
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
        self._ours, self._theirs = _Edit.of(base, ours), _Edit.of(base, theirs)
        layouts = {side.layout for side in self._sides}
        self._layout = Layout.LIST if layouts == {Layout.LIST, Layout.FIXED} else ours.layout
        self._origin: dict[Node, list[Node]] = {}
        """For a merged node, those that it was made of."""

    def text(self, kind: str) -> bytes:
        self._refuse_doubtful()
        twins = self._join_twins()
        nodes = [twins.get(node, node) for node in self._in_order()]
        children = [node for node in nodes if node]
        self._refuse_unreachable(children)
        return b"".join(self._written(children, kind)) + _chosen(*(side.end for side in self._sides))

    def _changed(self, edit: _Edit) -> set[int]:
        kept = edit.kept
        return {
            at
            for at, old in enumerate(self._base)
            if at not in kept or _signature(kept[at]) != _signature(old)
        }

    def _refuse_doubtful(self) -> None:
        ours, theirs, base = self._ours, self._theirs, self._base
        left, right = self._changed(ours), self._changed(theirs)
        own = [*ours.new, *theirs.new, *(base[at] for at in left ^ right)]
        if self._merger.unordered_only and not all(node.is_unordered for node in own):
            raise Unmergeable("order may matter")
        if self._layout is Layout.OPERATION and (left or ours.new) and (right or theirs.new) and own:
            raise Unmergeable("two changes to one value")
        if len({side.margin for side in self._sides}) > 1 and (ours.new or theirs.new):
            raise Unmergeable("added to what the other side indented anew")
        numbers = [{at for at in side if _NUMBER.fullmatch(base[at].text)} for side in (left, right)]
        if self._layout is not Layout.LINES and numbers[0] and numbers[1] and numbers[0] != numbers[1]:
            raise Unmergeable("two changes to one row of numbers")
        if self._layout is Layout.WORDS:
            self._refuse_neighbours(left, right)
        for edit, other in ((ours, theirs), (theirs, ours)):
            gone = {_signature(old) for at, old in enumerate(base) if at not in edit.kept}
            moved = {_signature(old) for at, old in enumerate(base) if at not in other.kept}
            back = {_signature(node) for node in other.new if not node.is_token} & gone & moved
            if back - {_signature(node) for node in edit.new}:
                raise Unmergeable("moved and deleted")
        self._refuse_one_number()

    def _refuse_neighbours(self, left: set[int], right: set[int]) -> None:
        """Between the two sides' edits to a line, a word must stand that neither has touched."""
        ours, theirs = (
            {*edit.added, *changed, *(at + 1 for at in changed)}
            for edit, changed in ((self._ours, left), (self._theirs, right))
        )
        if ours & theirs:
            raise Unmergeable("two wordings")

    def _refuse_one_number(self) -> None:
        """Where each entry has a number of its own, as in an enum, both sides may have taken the next."""
        old, ours, theirs = (
            {
                node.text: found[1]
                for node in nodes
                if node.text[200:] == b"" and (found := _NUMBERED.fullmatch(node.text))
            }
            for nodes in (self._base, self._ours.new, self._theirs.new)
        )
        taken = {number for text, number in ours.items() if text not in theirs}
        is_numbered = 1 < len(old) == len(set(old.values()))
        if is_numbered and taken & set(theirs.values()) - set(old.values()):
            raise Unmergeable("one number for two things")

    def _join_twins(self) -> dict[Node, Node | None]:
        """What both sides have added under one name is kept once, where ours has it."""
        found: dict[Node, Node | None] = {}
        by_key = defaultdict[bytes | None, list[Node]](list)
        for node in self._ours.new:
            by_key[node.key].append(node)
        for theirs in (node for node in self._theirs.new if node.key and node.key in by_key):
            ours, *others = by_key[theirs.key]
            if others or ours in found:
                raise Unmergeable(f"{theirs.key!r} is set several times")
            both = self._merger.node(self._shared(ours, theirs), ours, theirs)
            found[ours], found[theirs] = replace(both, gap=ours.gap, separator=ours.separator), None
            self._origin[found[ours] or ours] = [ours]
        return found

    def _shared(self, ours: Node, theirs: Node) -> Node:
        """A base for two nodes that were both added: their heading, with nothing under it."""
        if _signature(ours) == _signature(theirs):
            return replace(theirs, lead=b"", note=b"")
        a, b = ours.parts, theirs.parts
        is_import = bool(ours.key and ours.key.startswith(b"from "))
        if not (a and b and ((a.is_open and b.is_open) or is_import or "import" in ours.kind)):
            raise Unmergeable(f"two values for {ours.key!r}")
        children = []
        for i, j in _matched(a.children, b.children):
            left, right = a.children[i], b.children[j]
            if _signature(left) == _signature(right):
                children.append(left)
            elif not left.key and left.kind == right.kind and left.kind != "line" and left.parts:
                children.append(self._shared(left, right))
        return Node(ours.kind, b"", read=lambda: replace(a, children=children))

    def _in_order(self) -> Iterator[Node]:
        ours, theirs, count = self._ours, self._theirs, len(self._base)
        for at in range(count + 1):
            for edit, other in ((ours, theirs), (theirs, ours)):
                if edit.added[at] and self._is_orphan(edit.added[at][0], at, other):
                    raise Unmergeable("added to what the other side removed")
            yield from self._both(ours.added[at], theirs.added[at])
            yield from self._replacement(at)
            if at < count:
                yield from self._kept(at)

    def _is_orphan(self, node: Node, at: int, other: _Edit) -> bool:
        """Whether it would stand within removed children, or carry on from a removed line of text."""
        follows_gone = at > 0 and at - 1 not in other.kept
        carries_on = self._layout is Layout.LINES and node.gap.count(b"\n") == 1 and not node.key
        return follows_gone and (carries_on or (at < len(self._base) and at not in other.kept))

    def _replacement(self, at: int) -> list[Node]:
        ours, theirs, count = self._ours, self._theirs, len(self._base)
        left, right = ours.replaced.get(at, []), theirs.replaced.get(at, [])
        if left and list(map(_signature, left)) == list(map(_signature, right)):
            return left + [node for node in right if node.key]
        for nodes, edit, other in ((left, ours, theirs), (right, theirs, ours)):
            if nodes and not all(each in other.kept for each in edit.gone_from(at, count)):
                raise Unmergeable(f"two replacements of {self._base[at].text[:60]!r}")
        return left or right

    def _kept(self, at: int) -> Iterator[Node]:
        old, ours, theirs = self._base[at], self._ours.kept.get(at), self._theirs.kept.get(at)
        if ours and theirs:
            node = self._merger.node(old, ours, theirs)
            self._origin[node] = [old, ours, theirs]
            yield node
        elif (left := ours or theirs) and squeezed(b"".join(left.content)) != squeezed(b"".join(old.content)):
            raise Unmergeable(f"changed and removed: {old.text[:60]!r}")

    def _both(self, ours: list[Node], theirs: list[Node]) -> list[Node]:
        """What the two sides have added at one place."""
        if not (ours and theirs):
            return ours or theirs
        left, right = ([_signature(node) for node in nodes if not node.key] for nodes in (ours, theirs))
        shared = [left[at] for at, _ in common(left, right)]
        if shared and shared == right:
            return ours + [node for node in theirs if node.key]
        if shared and shared == left:
            return [node for node in ours if node.key] + theirs
        first = theirs[0]
        if first.is_unordered and not first.key and first.content == ours[0].content:  # As under `Fixed:`.
            return [ours[0], *self._both(ours[1:], theirs[1:])]
        layout, added = self._layout, [*ours, *theirs]
        if any(map(_is_rewording, product(ours[:20], theirs[:20]))):
            raise Unmergeable("two wordings of one addition")
        if layout in (Layout.LIST, Layout.ARGUMENTS):
            fits = not shared and not any(node.is_token for node in added)
            fits &= layout is Layout.LIST or all(map(self._is_named_argument, added))
        else:
            firsts = self._sides[1].children[0], self._sides[2].children[0]
            fits = layout is not Layout.WORDS and all(b"\n" in node.gap or node in firsts for node in added)
            fits &= not any(node.is_token for node in added) and all(map(_is_balanced, (ours, theirs)))
        if not fits:
            raise Unmergeable(f"two additions for one place: {ours[0].text[:60]!r}")
        self._close_up(ours[-1], theirs[0])
        return added

    def _is_named_argument(self, node: Node) -> bool:
        """One without a name will do if it is a name that is new to the file, such as a new parameter's."""
        name = node.text.rpartition(b".")[2]
        is_new = re.fullmatch(rb"[A-Za-z_]\w*", name) and name not in self._merger.whole_base
        is_constant = name.lower() in (b"true", b"false", b"none", b"null", b"nil") or name.isupper()
        return bool(node.key or (is_new and not is_constant))

    def _refuse_unreachable(self, children: Sequence[Node]) -> None:
        ours, theirs = set(self._ours.new), set(self._theirs.new)
        for node, after in pairwise(children):
            if node.is_exit and ((node in ours and after in theirs) or (node in theirs and after in ours)):
                raise Unmergeable("one side's code would never run")

    def _written(self, children: Sequence[Node], kind: str) -> Iterator[bytes]:
        """Neighbours that no side has next to each other get the comma and the spacing of the others."""
        places = [{node: at for at, node in enumerate(side.children)} for side in self._sides]
        entries = [node for node in children if not (node.is_token or node.kind.endswith("comment"))]
        is_list = self._layout in (Layout.LIST, Layout.ARGUMENTS)
        last = [
            next((node.separator for node in reversed(side.children) if not node.is_token), b"")
            for side in self._sides
        ]
        code = [node for node in children if not node.kind.endswith("comment")]
        followed = {node for node, after in pairwise(code) if not after.is_token}
        for before, node in zip([None, *children], children, strict=False):
            separator = node.separator
            if is_list and not node.is_token and separator != b";":
                if node in followed and (separator or not self._was_followed(node, places)):
                    separator = b","
                elif entries and node is entries[-1]:
                    separator = b"," if kind == "tuple" and not entries[1:] else _chosen(*last)
            yield from (self._gap(before, node, places), node.lead, node.text, separator, node.note)

    def _was_followed(self, node: Node, places: Sequence[dict[Node, int]]) -> bool:
        """Whether every side that has `node` has something other than a closing bracket after it."""
        return all(
            any(not each.is_token for each in side.children[place[own] + 1 : place[own] + 2])
            for side, place in zip(self._sides, places, strict=True)
            for own in self._origin.get(node, [node])
            if own in place
        )

    def _gap(self, before: Node | None, node: Node, places: Sequence[dict[Node, int]]) -> bytes:
        firsts = [side.children[0].gap for side in self._sides if side.children]
        if not before:
            return _chosen(*firsts) if len(firsts) == 3 else firsts[0]
        own = [(place, each) for place in places for each in self._origin.get(node, [node]) if each in place]
        gap, was_first = node.gap, any(place[each] == 0 for place, each in own)
        if self._layout in (Layout.LIST, Layout.ARGUMENTS):
            if not (node.is_token or before.is_token or b"\n" in gap):
                gap = before.gap if self._has_a_line_each(before) else gap or b" "
            elif before.text in (b"(", b"[", b"{") and not (node.is_token or b"\n" in gap):
                gap = next((side.children[1].gap for side in self._sides if side.children[2:]), gap)
        elif was_first and self._layout is not Layout.WORDS and b"\n" not in gap:
            gap = self._usual_gap(node)
        if (before.note or before.kind.endswith("comment")) and b"\n" not in gap:
            raise Unmergeable("it would become part of a comment")
        return gap

    def _has_a_line_each(self, node: Node) -> bool:
        """Whether `node` begins a line, and a side puts each entry of the list on a line of its own."""
        return b"\n" in node.gap and any(
            all(b"\n" in each.gap for each in side.children if not each.is_token) for side in self._sides
        )

    def _usual_gap(self, node: Node) -> bytes:
        """For a child that was the first, and so had no gap of its own."""
        others = [each for side in self._sides[1:] for each in side.children[1:] if b"\n" in each.gap]
        if others:
            return next((each.gap for each in others if each.kind == node.kind), others[0].gap)
        ours = self._sides[1]
        newline = b"\r\n" if b"\r\n" in self._merger.whole_base else b"\n"
        return newline + (ours.margin or ours.end.rpartition(b"\n")[2])

    def _close_up(self, last: Node, first: Node) -> None:
        """Theirs began a list, after a blank line. Now it goes on from ours, spaced like the rest."""
        if (
            self._layout is Layout.LINES
            and _is_entry(last)
            and _is_entry(first)
            and first.gap.count(b"\n") > 1
        ):
            pairs = (pair for side in self._sides for pair in pairwise(side.children))
            gaps = (b.gap for a, b in pairs if _is_entry(a) and _is_entry(b))
            single = re.sub(rb"(?s).*?(\r?\n[^\n]*)\Z", rb"\1", first.gap)
            first.gap = first.gap if next(gaps, single).count(b"\n") > 1 else single


def _is_entry(node: Node) -> bool:
    return node.kind == "line" and bool(node.key or re.match(rb"[-*+]\s", node.text))


def _is_rewording(pair: tuple[Node, Node]) -> bool:
    """Whether one long line or statement is the other with a little more, or in another letter case."""
    a, b = sorted((Counter(_WORD.findall(node.text[:4_000].lower())) for node in pair), key=Counter.total)
    is_close = a.total() >= _LONG and a <= b and 4 * b.total() <= 5 * a.total()
    return is_close and not (pair[0].key or pair[1].key) and _signature(pair[0]) != _signature(pair[1])


def _is_balanced(nodes: Sequence[Node]) -> bool:
    """Whether lines of code that has no grammar close the brackets that they open."""
    text = b"".join(node.text for node in nodes if node.kind == "line" and not node.is_unordered)
    return all(text.count(pair[:1]) == text.count(pair[1:]) for pair in (b"()", b"[]", b"{}"))
