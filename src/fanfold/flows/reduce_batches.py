"""Packing any number of answers into requests of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fanfold.core.text import listing, one_line, size

REQUEST_BYTES = 48_000
_LABEL_BYTES = 400


@dataclass(frozen=True, slots=True)
class Part:
    """A text, and the names of the inputs that it stands for."""

    text: str
    names: tuple[str, ...]
    combined: bool = False

    def __str__(self) -> str:
        names = listing([one_line(name, 25) for name in self.names])
        label = f"combined from {len(self.names):,} answers" if self.combined else f"from {names}"
        return f"<answer {label}>\n{self.text}\n</answer>\n"


def distinct(answers: Iterable[tuple[str, str]]) -> list[Part]:
    """One part for each distinct text in pairs of name and text. Spacing does not count."""
    found: dict[str, tuple[str, list[str]]] = {}
    for name, text in answers:
        found.setdefault(" ".join(text.split()), (text.strip(), []))[1].append(name)
    return [Part(text, tuple(names)) for text, names in found.values() if text]


def groups(parts: Sequence[Part], room: int) -> list[list[Part]]:
    """In order, each of at most `room` bytes. A part that is too long for one is split."""
    packed: list[list[Part]] = []
    left = 0
    for part in parts:
        for text in _pieces(part.text, room):
            piece = Part(text, part.names, part.combined)
            if (needed := size(str(piece))) > left:
                packed.append([])
                left = room
            packed[-1].append(piece)
            left -= needed
    return packed


def shortened(text: str, room: int) -> str:
    """A combined answer, cut so that two always fit in `room`. Each round then halves what is left."""
    return next(_pieces(text, room // 2), "")


def _pieces(text: str, room: int) -> Iterator[str]:
    """Split at the end of a line where there is one. `</answer>` is escaped, so a text cannot end its tag."""
    data, most = text.replace("</answer>", "<\\/answer>").encode(errors="replace"), room - _LABEL_BYTES
    start = 0
    while start < len(data):
        piece = data[start : start + most].decode(errors="ignore")
        if start + most < len(data) and (end := piece.rfind("\n")) > len(piece) // 2:
            piece = piece[: end + 1]
        start += size(piece)
        yield piece
