"""A change with its repeated edits grouped, as sections of entries for the page. It blocks."""

import time
from collections.abc import Callable, Sequence

from fanfold.core.text import plural, visible
from fanfold.core.values import Json
from fanfold.fold import patches
from fanfold.fold.grouping.groups import Edit, group
from fanfold.fold.grouping.missed import Place, missed
from fanfold.trees.repository import Repository
from fanfold.web import diffs, highlight
from fanfold.web.highlight import Row

_MOST_ENTRIES = 300
_MOST_PLACES = 100
_ENTRY_BYTES = 10_000
_HIGHLIGHT_SECONDS = 3


def sections(repo: Repository, start: str, commit: str, redact: Callable[[str], str] = str) -> list[Json]:
    found = group(patches.read(repo, start, commit, file_bytes=diffs.FILE_BYTES))
    deadline = time.monotonic() + _HIGHLIGHT_SECONDS

    def entry(what: str, places: Sequence[Edit | Place], edit: Edit | None = None) -> Json:
        every = _rows(edit) if edit else []
        rows = diffs.fitted(every, _ENTRY_BYTES, redact)
        highlight.mark_words(rows, deadline)
        highlight.mark_syntax(rows, places[0].path, dict, deadline)
        return {
            "what": visible(redact(what)),
            "places": [[visible(redact(place.path)), place.line] for place in places[:_MOST_PLACES]],
            "all": len(places),
            "rows": [row.json() for row in rows],
            "left": len(every) - len(rows),
        }

    def whole(file: patches.FileDiff) -> str:
        notes = [*file.notes, "generated" * file.generated, "too large to group" * file.cut]
        return ", ".join(
            filter(None, [*notes, f"+{file.added:,} -{file.removed:,}" * bool(file.added + file.removed)])
        )

    parts: dict[str, list[tuple[str, Sequence[Edit | Place], Edit | None]]] = {
        "Odd ones": [(edit.why, [edit], edit) for edit in found.odd],
        "Files that lines do not show": [(whole(file), [Place(file.path)], None) for file in found.notable],
        "Perhaps missed": [
            (f"Group {each.group}: {each.what}", each.places, None)
            for each in missed(repo, commit, found, everywhere=True)
        ],
        "Repeated edits": [
            (
                f"Group {number}: {plural(len(each.edits), 'time')} in {plural(len(each.paths), 'file')}",
                sorted(each.edits, key=lambda edit: edit is not each.example),
                each.example,
            )
            for number, each in enumerate(found.groups, 1)
        ],
    }
    return [
        {"title": title, "all": len(entries), "entries": [entry(*each) for each in entries[:_MOST_ENTRIES]]}
        for title, entries in parts.items()
        if entries
    ]


def _rows(edit: Edit) -> list[Row]:
    lines = [
        f"{sign}{line.removesuffix(chr(10))}"
        for sign, side in (("-", edit.old), ("+", edit.new))
        for line in side
    ]
    return list(highlight.rows_of([patches.Hunk(edit.line, edit.line, "", lines)]))[1:]
