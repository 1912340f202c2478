"""What needs a person, as a list of bounded length. Tasks with one cause share an entry."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from fanfold.core.attention import TITLES, Item, by_cause
from fanfold.core.text import listing, one_line
from fanfold.core.waiting_for_user import Step

_MOST_ENTRIES = {True: 5, False: 30}
"""Of each kind, in a closing summary and in `show`."""
_MOST_NAMES = {True: 5, False: 30}
_DETAIL_LINES = {True: 4, False: 12}
_JOINTS = {"run": "", "question": ", ", "blocked": ", ", "tests": " ", "flag": " ", "file": " "}
_TO_READ = ("tests", "flag", "merge", "file")


def attention_lines(items: Sequence[Item], run: str, *, closing: bool) -> Iterator[Text]:
    for kind, found in groupby(items, lambda item: item.kind):
        causes = by_cause(found)
        shown, rest = causes[: _MOST_ENTRIES[closing]], causes[_MOST_ENTRIES[closing] :]
        style = "red" if kind in ("run", "failed", "follow_up") else "yellow"
        count = len({item.agent for cause in causes for item in cause})
        yield Text(f"  {TITLES[kind]}{f' ({count:,})' if count > 1 else ''}", f"bold {style}")
        for cause in shown:
            yield from _entry(cause, style, closing)
        if more := [str(item.name) for cause in rest for item in cause]:
            names = one_line(listing(more, _MOST_NAMES[closing]), 1_000)
            yield Text(f"    Also {names}: fanfold show {run}{'' if closing else ' --json'}")


def tally(items: Sequence[Item]) -> str:
    counts = Counter(item.kind for item in items if item.kind != "run")
    return ", ".join(f"{TITLES[kind].lower()} {count:,}" for kind, count in counts.items())


def step_lines(steps: Sequence[Step], indent: int) -> list[Text]:
    width = max((len(command) for command, _ in steps), default=0)
    return [Text.assemble(f"{'':{indent}}{command:{width}}  ", (what, "dim")) for command, what in steps]


def _entry(cause: Sequence[Item], style: str, closing: bool) -> Iterator[Text]:
    first = cause[0]
    names = listing([one_line(item.name, 100) for item in cause if item.name], _MOST_NAMES[closing])
    if not (is_same := len({item.text for item in cause}) == 1):
        yield Text.assemble("    ", (names, style), ", such as")
        names = one_line(str(first.name), 100)
    joint, text = _JOINTS.get(first.kind, ": "), one_line(first.text, 600)
    if joint == " ":  # The text says what the task does.
        joint, text = ": each " if cause[1:] and is_same else " ", f"{text}."
    yield Text.assemble("    ", (names, style), joint, text)
    detail = [line for line in first.detail.splitlines() if line.strip()]
    if first.kind != "run" and len(detail) > (most := _DETAIL_LINES[closing]):
        detail[most // 2 : -most // 2] = ["…"]
    yield from (Text(f"      {line[:600]}", "dim") for line in detail)
    if first.kind == "skipped" or (first.kind in _TO_READ and closing):
        return
    if first.ref:
        yield Text(f"      {'Its work is' if first.agent else 'What landed is'} on {first.ref}")
    yield from step_lines(first.steps, 6)
