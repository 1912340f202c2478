"""A change as a list of files, or with its repeated edits grouped: as lines for a terminal, and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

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

    groups = [
        {
            **dict(zip(("old", "new"), rules.describe(each.rule), strict=True)),
            "count": len(each.edits),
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
    if odd:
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
    for number, group in enumerate(grouped.groups, 1):
        yield from _group(number, group)


def _group(number: int, group: Group) -> Iterator[Text]:
    old, new = (visible(side) for side in rules.describe(group.rule))
    rule = f"  {old}  →  {new}" if old and new else f"  adds `{new}`" if new else f"  removes `{old}`"
    times = f"Group {number}: {plural(len(group.edits), 'time')} in {plural(len(group.paths), 'file')}"
    is_worth_it = group.example.old and group.example.new and len(rule) <= 100
    yield from (Text(), Text.assemble((times, "bold"), rule if is_worth_it else ""))
    places = [group.example, *(edit for edit in group.edits if edit is not group.example)]
    yield Text(
        listing([_place(edit) for edit in places], _MOST_PLACES if len(places) <= _MOST_PLACES else 2), "cyan"
    )
    yield from _edit(group.example)


def _edit(edit: Edit) -> Iterator[Text]:
    """Lines that are only added or only removed are shown between their neighbours."""
    before, after = (
        [line] if line and not (edit.old and edit.new) else [] for line in (edit.before, edit.after)
    )
    for mark, style, lines in (
        (" ", "dim", before),
        ("-", "red", edit.old),
        ("+", "green", edit.new),
        (" ", "dim", after),
    ):
        for line in lines:
            text = visible(line.removesuffix("\n"))
            kept = text.rstrip(" \t") if style != "dim" else text
            ending = "" if line.endswith("\n") else "  (no newline at the end)"
            trailing = text[len(kept) :].replace(" ", "·").replace("\t", "→")
            yield Text.assemble((f"  {mark}{kept}".replace("\t", "→   "), style), (trailing + ending, "dim"))


def _place(edit: Edit) -> str:
    return f"{visible(edit.path)}:{edit.line}"


def _notes(file: FileDiff) -> str:
    more = {"test": file.test, "generated": file.generated, "too large to group": file.cut}
    return visible(", ".join([*file.notes, *(note for note, holds in more.items() if holds)]))


def _total(files: Sequence[FileDiff]) -> str:
    added, removed = sum(file.added for file in files), sum(file.removed for file in files)
    return f"{plural(len(files), 'file')}, +{added:,} -{removed:,}"
