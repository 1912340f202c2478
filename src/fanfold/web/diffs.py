"""A change for the page: a list of its files, and each file's lines apart. Every function blocks."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import accumulate, takewhile

from fanfold.core.text import visible
from fanfold.core.values import Json
from fanfold.fold.patches import FileDiff
from fanfold.trees.repository import Repository
from fanfold.web import highlight
from fanfold.web.highlight import Row

MOST_FILES = 20_000
FILE_BYTES = 8 * 2**20
PAGE_ROWS = 1_000
ROW_BYTES = 32
"""What a row costs besides its text."""


def key_of(file: FileDiff) -> str:
    """It is the same in any diff that changes this file in the same way."""
    facts = (file.path, file.old_path, file.old_blob, file.new_blob, file.old_mode, file.new_mode)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def listing(files: Sequence[FileDiff]) -> Json:
    """Tests come first, since they vouch for the rest, and generated files last."""
    ordered = sorted(files, key=lambda file: (file.generated, not file.test))
    return {
        "all": len(files),
        "added": sum(file.added for file in files),
        "removed": sum(file.removed for file in files),
        "files": [
            {
                "key": key_of(file),
                "path": visible(file.path),
                "notes": [visible(note) for note in file.notes],
                **{name: getattr(file, name) for name in ("added", "removed", "binary", "generated", "test")},
            }
            for file in ordered[:MOST_FILES]
        ],
    }


def lines(
    repo: Repository,
    file: FileDiff,
    part: slice,
    limit: int,
    deadline: float,
    redact: Callable[[str], str] = str,
) -> Json:
    """The rows in `part` that fit in `limit`. After `deadline` they are left plain."""
    every = list(highlight.rows_of(file.hunks))
    rows = fitted(every[part], limit, redact)
    highlight.mark_words(rows, deadline)
    if rows and not file.generated:
        highlight.mark_syntax(rows, file.path, lambda: _sources(repo, file), deadline)
    left = max(0, len(every) - (part.start or 0) - len(rows))
    return {"rows": [row.json() for row in rows], "left": left, "cut": file.cut}


def fitted(rows: list[Row], limit: int, redact: Callable[[str], str]) -> list[Row]:
    """The first rows that fit in `limit`, and at least one."""
    sizes = accumulate(len(row.text) + ROW_BYTES for row in rows)
    rows = rows[: max(1, len(list(takewhile(limit.__ge__, sizes))))]
    for row in rows:  # Before it is split into tokens, where no secret would be found.
        row.text = redact(row.text)
        if len(row.text) > limit:
            row.text = f"{row.text[:limit]} … [{len(row.text) - limit:,} more characters]"
    return rows


def _sources(repo: Repository, file: FileDiff) -> dict[str, str]:
    blobs = {side: blob for side, blob in (("old", file.old_blob), ("new", file.new_blob)) if blob}
    found = repo.read(list(blobs.values()), highlight.LEXED_BYTES)
    return {side: found[blob].decode(errors="replace") for side, blob in blobs.items() if blob in found}


def size_of(file: FileDiff) -> int:
    """The `limit` that all its rows need."""
    return sum(len(row.text) + ROW_BYTES for row in highlight.rows_of(file.hunks))
