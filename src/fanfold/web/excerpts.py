"""Bounded excerpts of a run's transcripts, outputs and diffs. Every function blocks."""

import codecs
import re
from itertools import islice
from pathlib import Path

from fanfold.core.text import inert, one_line
from fanfold.core.values import Json
from fanfold.trees.repository import Repository

TEXT_BYTES = 256 * 2**10
MOST_FILES = 300

_FILE = re.compile(rb"^diff --git (.*)\n((?:[^@\n].*\n)*?)(?=^@@|^diff --git |\Z)", re.MULTILINE)


def tail(path: Path, since: int = 0, limit: int = TEXT_BYTES) -> Json:
    """At most the last `limit` bytes after byte `since`. `next` is the `since` for the next call."""
    size = _size(path)
    return _part(path, max(min(since, size), size - limit), size)


def head(path: Path, limit: int = TEXT_BYTES) -> Json:
    size = _size(path)
    return {**_part(path, 0, min(size, limit)), "cut": size > limit}


def diff(repo: Repository | None, start: str, commit: str, limit: int = TEXT_BYTES) -> Json:
    if not repo:
        return {"files": [], "missing": True}
    whole = repo.patch(start, commit)
    patch = whole[: whole.rfind(b"\n", 0, limit) + 1]
    found = list(islice(_FILE.finditer(patch), MOST_FILES + 1))
    ends = [*(each.start() for each in found[1:]), len(patch)]
    files = [
        {
            "path": one_line(_path(each[1], each[2]), 1_000),
            "notes": [one_line(line) for line in _text(each[2]).split("\n") if _is_file_note(line)],
            "hunks": _text(patch[each.end() : end]),
        }
        for each, end in zip(found[:MOST_FILES], ends, strict=False)
    ]
    return {"files": files, "cut": len(patch) < len(whole) or len(found) > MOST_FILES}


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _part(path: Path, start: int, end: int) -> Json:
    data = b""
    if end > start:
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = inert(decoder.decode(data))
    return {"text": text, "start": start, "next": end - len(decoder.getstate()[0])}


def _text(data: bytes) -> str:
    return inert(data.decode(errors="replace"))


def _is_file_note(line: str) -> bool:
    return line.startswith(("new file", "deleted file", "rename from", "old mode", "new mode", "Binary"))


def _path(names: bytes, header: bytes) -> str:
    """Except in a rename, `names` is `a/PATH b/PATH`. Git quotes unusual paths as C strings."""
    renamed = re.search(rb"^rename to (.*)", header, re.MULTILINE)
    path = renamed[1] if renamed else names[len(names) // 2 + 1 :]
    if path.startswith(b'"'):
        path = path[1:-1].decode("unicode_escape").encode("latin-1")
    return _text(path if renamed else path.removeprefix(b"b/"))
