"""Cutting a long reply into messages."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

_LONGEST_FENCE = 16
_FENCE = re.compile(rf"^[ \t]*(`{{3,{_LONGEST_FENCE}}})([^`\n]*)$", re.MULTILINE)
_LANGUAGE = re.compile(r"[\w+#.-]{1,20}", re.ASCII)


@dataclass(frozen=True, slots=True)
class _Block:
    """A code block is `text[start:end]`, and the code between its fences is `text[first:last]`."""

    start: int
    first: int
    last: int
    end: int
    fence: str
    language: str


def split(text: str, limit: int, escape: Callable[[str], str] = str) -> list[str]:
    """Parts, none blank, that are each at most `limit` UTF-16 units long once escaped.

    `escape` must treat each character by itself, and `limit` must leave room for fences: 100 or more.
    """
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").rstrip().lstrip("\n")
    sizes = {char: len(escape(char).encode("utf-16-le")) // 2 for char in set(text)}
    blocks = list(_blocks(text))
    parts = []
    start, opening = 0, ""
    while start < len(text):
        room = limit - len(opening)
        totals = list(accumulate(map(sizes.__getitem__, text[start : start + room + 1])))
        if totals[-1] <= room:
            parts.append(opening + text[start:])
            break
        end, following = _cut(text, start, start + bisect_right(totals, room - _LONGEST_FENCE - 1))
        closing = reopening = ""
        index = bisect_right(blocks, end - 1, key=lambda block: block.start) - 1
        if index >= 0 and end < (block := blocks[index]).end:
            if end <= block.first and block.start > start:
                end = following = block.start
            elif following >= block.last:
                end, following, closing = min(end, block.last), block.end, f"\n{block.fence}"
            else:
                closing, reopening = f"\n{block.fence}", f"{block.fence}{block.language}\n"
        if (body := text[start:end]).strip():
            parts.append(opening + body + closing if closing else (opening + body).rstrip().lstrip("\n"))
        start, opening = following, reopening
    return parts


def _cut(text: str, start: int, furthest: int) -> tuple[int, int]:
    """Where a part ends and the next begins. A part fills at least half its room, so the time is linear."""
    for gap in ("\n\n", "\n", " "):
        if (found := text.rfind(gap, (start + furthest + 1) // 2, furthest + len(gap))) >= 0:
            return found, found + len(gap)
    return furthest, furthest


def _blocks(text: str) -> Iterator[_Block]:
    fences = _FENCE.finditer(text)
    for opener in fences:
        fence, label = opener[1], opener[2].strip()
        closer = next((line for line in fences if len(line[1]) >= len(fence) and not line[2].strip()), None)
        last, end = (closer.start() - 1, closer.end()) if closer else (len(text), len(text))
        yield _Block(
            opener.start(), opener.end() + 1, last, end, fence, label if _LANGUAGE.fullmatch(label) else ""
        )
