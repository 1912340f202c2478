"""Paths as the disk spells them. Where it ignores letter case, `realpath` keeps the caller's. It blocks."""

import os
import unicodedata
from contextlib import suppress
from pathlib import Path


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Speller:
    """It remembers the folders that it has seen, so use one for one decision."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def real(self, path: Path) -> Path:
        """`path` without symlinks, with each name that exists spelt as its folder lists it."""
        spelt = ""
        for name in filter(None, os.path.realpath(path).split("/")):
            if (step := f"{spelt}/{name}") not in self._known:
                self._known[step] = f"{spelt}/{_listed(spelt, name)}"
            spelt = self._known[step]
        return Path(spelt or "/")


def _listed(folder: str, name: str) -> str:
    """On a case-sensitive disk this is one `lstat`."""
    if not name.isascii() or (name.swapcase() != name and os.path.lexists(f"{folder}/{name.swapcase()}")):
        with suppress(OSError):
            names = os.listdir(f"{folder}/")  # noqa: PTH208
            if name not in names and os.path.lexists(f"{folder}/{name}"):
                return next((each for each in names if folded(each) == folded(name)), name)
    return name
