"""Which items of an edited sequence are which of the original's, in time that is close to linear."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise

Pairs = list[tuple[int, int]]

_MOST_COMPARED = 40_000


def common(old: Sequence[Hashable], new: Sequence[Hashable]) -> Pairs:
    """The positions of equal items, in order on both sides."""
    most, head, tail = min(len(old), len(new)), 0, 0
    while head < most and old[head] == new[head]:
        head += 1
    while head + tail < most and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    inner = _inner(old[head : len(old) - tail], new[head : len(new) - tail])
    return [
        *((index, index) for index in range(head)),
        *((head + a, head + b) for a, b in inner),
        *((len(old) - back, len(new) - back) for back in range(tail, 0, -1)),
    ]


def between(pairs: Pairs, old: int, new: int) -> Iterator[tuple[range, range]]:
    """The stretches that `pairs` leave out of two sequences of these lengths."""
    for (a, b), (next_a, next_b) in pairwise([(-1, -1), *pairs, (old, new)]):
        if next_a - a > 1 or next_b - b > 1:
            yield range(a + 1, next_a), range(b + 1, next_b)


def edits(old: bytes, new: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The lines that each edit removes, and those that it adds."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    for a, b in between(common(before, after), len(before), len(after)):
        yield b"".join(before[a.start : a.stop]), b"".join(after[b.start : b.stop])


def _inner(old: Sequence[Hashable], new: Sequence[Hashable]) -> Pairs:
    """Items that occur once on each side are matched first, as in a patience diff."""
    pairs = _unique(old, new)
    for a, b in list(between(pairs, len(old), len(new))):
        if 0 < len(a) * len(b) <= _MOST_COMPARED:
            matcher = SequenceMatcher(None, old[a.start : a.stop], new[b.start : b.stop], autojunk=False)
            blocks = matcher.get_matching_blocks()
            pairs += [(a.start + i + n, b.start + j + n) for i, j, size in blocks for n in range(size)]
    return sorted(pairs)


def _unique(old: Sequence[Hashable], new: Sequence[Hashable]) -> Pairs:
    """The longest run of them that is in order on both sides."""
    in_old, in_new = Counter(old), Counter(new)
    place = {item: index for index, item in enumerate(new) if in_new[item] == 1 == in_old[item]}
    ends: Pairs = []
    before: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in ((index, place[item]) for index, item in enumerate(old) if item in place):
        length = bisect_left(ends, pair[1], key=lambda end: end[1])
        before[pair] = ends[length - 1] if length else None
        ends[length : length + 1] = [pair]
    found, last = [], ends[-1] if ends else None
    while last:
        found.append(last)
        last = before[last]
    return found[::-1]


def narrowed(base: bytes, ours: bytes, theirs: bytes) -> tuple[bytes, bytes, bytes]:
    """The three texts, each with every edit that touches no line beside an edit of the other side."""
    texts = [text.splitlines(keepends=True) for text in (base, ours, theirs)]
    in_ours, in_theirs = (dict(common(texts[0], side)) for side in texts[1:])
    stable = [(at, in_ours[at], in_theirs[at]) for at in in_ours if at in in_theirs]
    found: tuple[list[bytes], ...] = ([], [], [])
    for start, stop in pairwise([(-1, -1, -1), *stable, tuple(map(len, texts))]):
        old, left, right = (text[a + 1 : b] for text, a, b in zip(texts, start, stop, strict=True))
        if old == left:
            old = left = right
        elif right in (old, left):
            old = right = left
        for lines, part in zip(found, (old, left, right), strict=True):
            lines += part + texts[0][stop[0] : stop[0] + 1]
    return b"".join(found[0]), b"".join(found[1]), b"".join(found[2])
