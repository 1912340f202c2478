"""Bounded excerpts of a run's transcripts and outputs. Every function blocks."""

import codecs
from pathlib import Path

from fanfold.core.text import inert
from fanfold.core.values import Json

TEXT_BYTES = 256 * 2**10


def tail(path: Path, since: int = 0, limit: int = TEXT_BYTES) -> Json:
    """At most the last `limit` bytes after byte `since`. `next` is the `since` for the next call."""
    size = _size(path)
    return _part(path, max(min(since, size), size - limit), size)


def head(path: Path, limit: int = TEXT_BYTES) -> Json:
    size = _size(path)
    return {**_part(path, 0, min(size, limit)), "cut": size > limit}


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
