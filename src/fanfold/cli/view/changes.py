"""A change as a list of files, or with its repeated edits grouped: as lines for a terminal, and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate

from rich.text import Text

from fanfold.core.text import listing, plural, visible
from fanfold.core.values import Json
from fanfold.fold.grouping import rules
from fanfold.fold.grouping.groups import Edit, Group, Grouped
from fanfold.fold.grouping.missed import Missed
from fanfold.fold.patches import FileDiff

_MOST_PLACES = 5
_MOST_MISSED = 10
_WIDEST_PATH = 70


def totals(files: Sequence[FileDiff]) -> Json:
    added, removed = sum(file.added for file in files), sum(file.removed for file in files)
    return {"added": added, "removed": removed, "files": [file.facts() for file in files]}


def stat_lines(files: Sequence[FileDiff]) -> Iterator[Text]:
    width = min(max((len(visible(file.path)) for file in files), default=0), _WIDEST_PATH)
    digits = len(str(max((max(file.added, file.removed) for file in files), default=0))) + 1
    for file in files:
        counts = ("", "") if file.binary else (f"+{file.added}", f"-{file.removed}")
        line = Text.assemble(
            f"  {visible(file.path):{width}}  ",
            (f"{counts[0]:>{digits}} ", "green"),
            (f"{counts[1]:>{digits}}  ", "red"),
            (_notes(file), "yellow"),
        )
        line.rstrip()
        yield line
    yield Text(_total(files), "bold")


def grouped_json(grouped: Grouped, missed: Sequence[Missed]) -> Json:
    def place(edit: Edit) -> Json:
        return {"path": edit.path, "line": edit.line}

    def whole(edit: Edit) -> Json:
        return {**place(edit), "old": edit.old, "new": edit.new}

    rare = set(grouped.rare)
    groups = [
        {
            **dict(zip(("old", "new"), rules.describe(each.rule), strict=True)),
            "count": len(each.edits),
            "rare": each in rare,
            "example": whole(each.example),
            "places": [
                {**place(edit), "removed": len(edit.old), "added": len(edit.new)} for edit in each.edits
            ],
        }
        for each in grouped.groups
    ]
    return {
        **totals(grouped.files),
        "notable": [{"path": file.path, "notes": _notes(file)} for file in grouped.notable],
        "odd": [{**whole(edit), "why": edit.why or None} for edit in grouped.odd],
        "missed": [asdict(each) for each in missed],
        "groups": groups,
    }


def grouped_lines(grouped: Grouped, missed: Sequence[Missed]) -> Iterator[Text]:
    repeats = len({edit for each in grouped.groups for edit in each.edits})
    odd = len(grouped.odd) + len(grouped.notable)
    found = f"{odd:,} odd, and {plural(repeats, 'edit')} in {plural(len(grouped.groups), 'group')}"
    yield Text(f"{_total(grouped.files)}: {found}.")
    numbers, rare = {each: at for at, each in enumerate(grouped.groups, 1)}, set(grouped.rare)
    if odd or rare:
        yield from (Text(), Text("Odd ones", "bold"))
    for file in grouped.notable:
        counts = f", +{file.added:,} -{file.removed:,}" if file.added or file.removed else ""
        yield Text.assemble((visible(file.path), "cyan"), "  ", (_notes(file) + counts, "yellow"))
    alike = defaultdict(list)
    for edit in grouped.odd:
        alike[tuple(edit.old), tuple(edit.new), edit.why].append(edit)
    for first, *others in alike.values():
        places = ", ".join(map(_place, [first, *others]))
        yield Text.assemble((places, "cyan"), (first.why and f"  {visible(first.why)}", "yellow"))
        yield from _edit(first)
    for group in grouped.rare:
        yield from _group(numbers[group], group)
    if missed:
        yield from (Text(), Text("Perhaps missed", "bold"))
    for each in missed:
        yield Text(
            f"Group {each.group}: {visible(each.what)} in {plural(len(each.places), 'place')}", "yellow"
        )
        for place in each.places[:_MOST_MISSED]:
            where = f"{place.path}:{place.line}" if place.line else place.path
            yield Text.assemble("  ", (visible(where), "cyan"), place.text and f"  {visible(place.text)}")
        if more := each.places[_MOST_MISSED:]:
            yield Text(f"  and {len(more):,} more, which --json lists", "dim")
    for group in grouped.groups:
        yield from () if group in rare else (Text(), *_group(numbers[group], group))


def _group(number: int, group: Group) -> Iterator[Text]:
    old, new = (visible(side) for side in rules.describe(group.rule))
    rule = f"  {old}  →  {new}" if old and new else f"  adds `{new}`" if new else f"  removes `{old}`"
    times = f"Group {number}: {plural(len(group.edits), 'time')} in {plural(len(group.paths), 'file')}"
    is_worth_it = group.example.old and group.example.new and len(rule) <= 100
    yield Text.assemble((times, "bold"), rule if is_worth_it else "")
    places = {edit.path: _place(edit) for edit in (*group.edits[::-1], group.example)}  # One in each file.
    named = [places.pop(group.example.path), *sorted(places.values())]
    yield Text(listing(named, _MOST_PLACES if len(named) <= _MOST_PLACES else 2), "cyan")
    yield from _edit(group.example)


def _edit(edit: Edit) -> Iterator[Text]:
    """Lines that are only added or only removed are shown between their neighbours."""
    old, new = (
        [Text(f"  {mark}{_code(line)}", style) for line in side]
        for mark, style, side in (("-", "red", edit.old), ("+", "green", edit.new))
    )
    for pair in zip(old, new, strict=True) if len(old) == len(new) else ():
        words = [rules.tokens(line.plain[3:]) for line in pair]
        starts = [list(accumulate(map(len, side), initial=3)) for side in words]
        for a, b, c, d in rules.align(*words):
            pair[0].stylize("reverse", starts[0][a], starts[0][b])
            pair[1].stylize("reverse", starts[1][c], starts[1][d])
    before, after = (
        [Text(f"   {_code(line)}", "dim")] if line and not (old and new) else []
        for line in (edit.before, edit.after)
    )
    yield from (*before, *old, *new, *after)


def _code(line: str) -> str:
    """With marks for the whitespace that one would not see."""
    text = visible(line.removesuffix("\n"))
    kept = text.rstrip(" \t")
    text = (kept + text[len(kept) :].replace(" ", "·")).replace("\t", "→   ")
    return text if line.endswith("\n") else f"{text}  (no newline at the end)"


def _place(edit: Edit) -> str:
    return f"{visible(edit.path)}:{edit.line}"


def _notes(file: FileDiff) -> str:
    more = {"test": file.test, "generated": file.generated, "too large to group": file.cut}
    return visible(", ".join([*file.notes, *(note for note, holds in more.items() if holds)]))


def _total(files: Sequence[FileDiff]) -> str:
    added, removed = sum(file.added for file in files), sum(file.removed for file in files)
    return f"{plural(len(files), 'file')}, +{added:,} -{removed:,}"
