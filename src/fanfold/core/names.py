"""Slugs, ref components and unique names for tasks, in any writing system."""

import hashlib
import unicodedata
from collections.abc import Iterable

_SLUG_BYTES = 100  # A ref is a file, and a file name holds 255 bytes.


def slug(text: str, words: int | None = None) -> str:
    """Lower-case letters and digits of `text`, or of its first `words` words, joined by hyphens."""
    head = unicodedata.normalize("NFC", " ".join(text[:1000].split()[:words])).lower()
    kept = "".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in head)
    return "-".join(kept.split()).encode()[:_SLUG_BYTES].decode(errors="ignore").rstrip("-") or "task"


def ref_part(name: str) -> str:
    """`name` as one component of a git ref. Different names give different components."""
    plain = slug(name)
    if name.replace("_", "-").lower() == plain:
        return name
    return f"{plain}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


class Namer:
    """Hands out names, giving repeats `-2`, `-3` and so on."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}-{self._uses[wanted]}"
        self._uses[name] = 1
        return name
