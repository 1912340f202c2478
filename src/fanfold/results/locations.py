"""Turns the paths that a check prints into paths in the repository, which are the same on every tree."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fanfold.core.results import Result
from fanfold.results.scripts import entered

_INSTALLED = re.compile(r"(?:^|/)(?:(?:site|dist)-packages|node_modules|\.venv|\.tox)/")
_ENTERED_BY_MAKE = re.compile(r"make(?:\[\d+\])?: Entering directory [`'](.+)'")


def _spellings(path: str) -> Iterator[str]:
    """Go gives a file by its import path, and the JVM by its package."""
    yield path
    if path.endswith(".go"):
        parts = path.split("/")[-20:]
        yield from ("/".join(parts[start:]) for start in range(1, len(parts)))
    elif path.endswith((".java", ".kt")):
        yield from (
            f"src/{use}/{language}/{path}" for use in ("main", "test") for language in ("java", "kotlin")
        )


class Locations:
    """`roots` are the tree's path on this machine, and then any that commands see it at. It blocks."""

    def __init__(self, roots: Sequence[Path], prefix: str, temp: Path, commands: str = "") -> None:
        self._tree = roots[0]
        spellings = {each for root in roots for each in (str(root), os.path.realpath(root))}
        self._roots = sorted(spellings, key=len, reverse=True)
        self._temps = tuple(f"{each}/" for each in (temp, os.path.realpath(temp), "/tmp", "/private/tmp"))
        self._root = re.compile(rf"(?:file://)?(?:{'|'.join(map(re.escape, self._roots))})(?:/|(?![\w.-]))")
        self._temp = re.compile(rf"{re.escape(str(temp))}(?![\w.-])")
        self._folders = [prefix]
        for name in [*entered(commands), *_ENTERED_BY_MAKE.findall(commands)][:50]:
            for start in {prefix, self._folders[-1]}:
                folder = self._within(os.path.join(self._roots[0], start, name))  # noqa: PTH118
                if folder and folder not in self._folders and os.path.isdir(self._tree / folder):  # noqa: PTH112
                    self._folders.append(folder)
        self.relative = cache(self._relative)

    def _within(self, path: str) -> str | None:
        path = os.path.normpath(path)
        return next((path[len(root) + 1 :] for root in self._roots if path.startswith(f"{root}/")), None)

    def _relative(self, path: str) -> str | None:
        """None if it is outside. A relative path is tried in each folder that the check is seen to enter."""
        path = path.removeprefix("file://")
        if not path or path.startswith(("/", "<", "node:")):
            return self._within(path)
        folders = [*self._folders[::-1], ""]
        tried = (self._within(f"{self._roots[0]}/{at}/{each}") for each in _spellings(path) for at in folders)
        found = next((each for each in tried if each and os.path.lexists(self._tree / each)), None)
        return found or self._within(f"{self._roots[0]}/{self._folders[-1]}/{path}")

    def is_temporary(self, path: str) -> bool:
        return path.startswith(self._temps) and not self.relative(path)

    def origin(self, frames: Sequence[Sequence[str]], test_file: str | None) -> str | None:
        """Of `frames`, each a path and a function, with the innermost last."""
        for path, function in reversed(frames):
            if (file := self.relative(path)) and not _INSTALLED.search(file):
                return None if file == test_file else f"{file}:{function}"
        return None

    def without_tree(self, text: str) -> str:
        return self._temp.sub("$TMPDIR", self._root.sub("", text)) if "/" in text else text

    def placed(self, result: Result) -> Result:
        """A result whose paths are as a tool printed them, with paths in the repository."""
        file, origin = result.file and self.relative(result.file), None
        if result.origin:
            origin = self.origin([result.origin.partition(":")[::2]], None)
        suite = file if file and result.suite == result.file else result.suite
        if (file, origin, suite) == (result.file, result.origin, result.suite):
            return result
        return replace(result, file=file, origin=origin, suite=suite)
