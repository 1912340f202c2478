"""Finds the report files that a check writes. It all blocks."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from fanfold.core.path_view import View
from fanfold.tools.nofollow import folder_of

MOST_BYTES = 128 * 2**20
"""Of a check's output, and of each report."""
_NOT_SEARCHED = {".git", "node_modules", ".venv"}


class ReportFiles:
    """Made before the check, to tell what it writes from what was there. Paths are as the check sees them."""

    def __init__(self, globs: Sequence[str], view: View, root: Path, folder: Path) -> None:
        self._globs, self._view, self._root, self._folder = globs, view, view.real(root), view.real(folder)
        self._before = {path: _stamp(path) for glob in globs for path in self._matches(glob)}

    def written(self) -> dict[str, list[Path]]:
        """For each glob, the files on this machine that were written since."""
        return {
            glob: sorted({path for path in self._matches(glob) if _stamp(path) != self._before.get(path)})
            for glob in self._globs
        }

    def _matches(self, glob: str) -> Iterator[Path]:
        """Only in the tree: a project that is not trusted may set the globs, and an agent makes the links."""
        pattern = Path(os.path.normpath(self._folder / glob))
        if pattern.is_relative_to(self._root):
            yield from self._walk(self._root, pattern.relative_to(self._root).parts)

    def _walk(self, folder: Path, parts: Sequence[str]) -> Iterator[Path]:
        try:
            with os.scandir(self._view.written(folder)) as listing:
                entries = list(listing)
        except OSError:
            return
        if parts and parts[0] == "**":
            yield from self._among(entries, folder, parts[1:] or ["*"])
            for entry in entries:
                if entry.name not in _NOT_SEARCHED and entry.is_dir(follow_symlinks=False):
                    yield from self._walk(folder / entry.name, parts)
        elif parts:
            yield from self._among(entries, folder, parts)

    def _among(self, entries: list[os.DirEntry[str]], folder: Path, parts: Sequence[str]) -> Iterator[Path]:
        for entry in entries:
            if entry.name == parts[0] or fnmatchcase(entry.name, parts[0]):
                with suppress(ValueError, OSError):
                    path = self._view.real(folder / entry.name) if entry.is_symlink() else folder / entry.name
                    if entry.is_symlink() and not path.is_relative_to(self._root):
                        continue
                    if parts[1:]:
                        yield from self._walk(path, parts[1:])
                    elif self._view.written(path).is_file():
                        yield self._on_disk(path)

    def _on_disk(self, path: Path) -> Path:
        """Resolves only the links above the tree or a mount, as one below may have been swapped in since."""
        top = next(each for each in path.parents if each == self._root or self._view.is_mounted(each))
        return self._view.written(top).resolve() / path.relative_to(top)


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        facts = path.lstat()
        return facts.st_ino, facts.st_size, facts.st_mtime_ns
    return None


def contents(path: Path, limit: int = MOST_BYTES) -> bytes:
    """Empty unless it is a plain file within the limit. No link is followed: a test may still be running."""
    with suppress(OSError), folder_of(path) as folder:
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            facts = os.fstat(descriptor)
            if stat.S_ISREG(facts.st_mode) and facts.st_size <= limit:
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    return file.read(facts.st_size)
        finally:
            os.close(descriptor)
    return b""
