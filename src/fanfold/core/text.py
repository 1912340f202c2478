"""Truncating, sanitising and formatting text, mostly from agents."""

import re
from collections.abc import Container, Sequence

OUTPUT_BYTES = 8 * 2**20

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_UNUSUAL = re.compile(r"[^\t -~]")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CLOSES = re.compile(
    r"\b((?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?)\s++"
    r"((?:(?:[\w.-]++/[\w.-]++)?#|GH-|https?://[\w.-]++/[\w.-]++/[\w.-]++/(?:issues|pull)/)(?P<number>\d++))",
    re.IGNORECASE,
)


def inert(text: str) -> str:
    """`text` without terminal escapes and control characters. Newlines and tabs stay."""
    return _CONTROLS.sub("", _ESCAPES.sub("", text))


def visible(text: str) -> str:
    """One line, with escapes for what a terminal would obey or hide. `inert` could hide a change."""
    return _UNUSUAL.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    """`text` as a single inert line of at most `limit` characters."""
    line = " ".join(inert(text[: limit * 10]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def ending(text: str, limit: int) -> str:
    """The last `limit` characters at most, which is where programs say what went wrong."""
    text = text.strip()
    return text if len(text) <= limit else "…" + text[1 - limit :]


def size(text: str) -> int:
    """The length in UTF-8 bytes."""
    return len(text.encode(errors="replace"))


def fenced(text: str, language: str = "") -> str:
    """`text` as a Markdown code block that nothing in it can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in ("", *re.findall("`+", text))))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


class Capture:
    """Collects a stream in bounded memory: its start and its end, and how much was cut between."""

    def __init__(self, limit: int = OUTPUT_BYTES) -> None:
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += len(data)
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -(self._limit - self._limit // 2)]

    def text(self) -> str:
        cut = self._size - self._limit
        gap = f"\n[{cut:,} bytes cut: output is limited to {self._limit:,} bytes]\n" if cut > 0 else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


def closing_no_issue(text: str, but: Container[str] = ()) -> str:
    """`text`, in which GitHub finds no order to close an issue whose number is not among `but`."""
    return _CLOSES.sub(
        lambda found: found[0] if found["number"] in but else f"{found[1]} issue {found[2]}", text
    )
