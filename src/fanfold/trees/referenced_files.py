"""Finding the ignored files that a change imports or names."""

import os
import posixpath
import re
import stat
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from fanfold.trees import disk
from fanfold.trees.generated import is_cache, is_installed, is_output_file, is_output_folder

_MOST_ENTRIES = 2_000
"""Indexed per ignored folder. Beyond this, a file is found only by its whole path."""
_MOST_BYTES = 2**20
_LONGEST_PATH = 300  # Base64 looks like one path with thousands of parents.
_IMPORT = re.compile(
    r"""
      ^\s*(?:\#\s*include|(?:pub\S*\s+)?(?:use|mod|using|source|import)|from\s+\S+\s+import)\b
    | [:;]\s*(?:from\s+[\w.]+\s+)?import\b
    | \b(?:import\w*|require\w*|include\w*|load|from|mock)\s*\(?\s*["'`]
    | ^\s*(?:\w+\s+)?"[^"\s]+/[^"\s]+"\s*$
    """,
    re.VERBOSE,
)
_PATH = re.compile(r"[\w.@+/-]+")
_QUOTED = re.compile(r"""["'`]([^"'`]{1,300})["'`]""")
_PACKAGE_FILE = re.compile(r"(?:index|__init__|mod)\.\w+|.+\.go")
_LISTS_PATHS = re.compile(r"\.\w*ignore|\.gitattributes|\.worktreeinclude")


class ReferencedFiles:
    """`ignored` are the topmost ignored paths. Build output, caches and installs are never found."""

    def __init__(self, top: Path, ignored: Iterable[disk.Found], sources: Container[str]) -> None:
        self._top, self._sources = top, sources
        tops = [found for found in ignored if not disk.is_folder(found[1]) or self._may_enter(found)]
        self._folders = {path for path, entry in tops if disk.is_folder(entry)}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_module: dict[str, list[str]] = defaultdict(list)
        for found in tops:
            for path, entry in islice(self._walk(found), _MOST_ENTRIES):
                if not disk.is_folder(entry):
                    file = PurePosixPath(path)
                    self._by_name[file.name].append(path)
                    for module in {file.stem, file.name.partition(".")[0]} - {""}:
                        self._by_module[module].append(path)
                    if _PACKAGE_FILE.fullmatch(file.name):
                        self._by_module[file.parent.name].append(path)

    def reached_from(self, changed: Iterable[str], originals: Path) -> set[str]:
        """What the lines added to `changed` refer to, and what those files refer to in turn."""
        pending, judged, found = list(changed), set[str](), set[str]()
        while pending and (self._by_name or self._folders):
            source = pending.pop()
            if _LISTS_PATHS.fullmatch(posixpath.basename(source)):
                continue
            for line in _lines(self._top / source) - _lines(originals / source):
                for path in set(self._named(line, posixpath.dirname(source))) - judged:
                    judged.add(path)
                    if not is_output_file(self._top, path, self._sources):
                        found.add(path)
                        pending.append(path)
        return found

    def _named(self, line: str, folder: str) -> Iterator[str]:
        quoted = _QUOTED.findall(line)
        plain = (word.rstrip(".") for word in _PATH.findall(line) if len(word) <= _LONGEST_PATH)
        for word in {*quoted, *plain}:
            name = posixpath.basename(word)
            if "." in name or "/" in word or word in quoted:  # An unquoted word is no file name.
                yield from self._by_name.get(name, ())
            if "/" in word.strip("/"):
                for start in {"", folder}:
                    yield from self._at(posixpath.normpath(posixpath.join(start, word)))
        if _IMPORT.search(line):
            for word in re.findall(r"[\w-]+", line):
                yield from self._by_module.get(word, ())

    def _at(self, path: str) -> Iterator[str]:
        """The file at `path` in an ignored folder, or the files of a small folder there."""
        steps = [path, *map(str, PurePosixPath(path).parents)]
        if self._folders.isdisjoint(steps) or any(is_cache(part) for part in path.split("/")):
            return
        with suppress(OSError):
            if os.path.realpath(full := self._top / path) != str(full):
                return
            if stat.S_ISREG(disk.mode_of(full)):
                yield path
                return
            with os.scandir(full) as entries:
                files = [f"{path}/{entry.name}" for entry in islice(entries, 50) if entry.is_file()]
            yield from files if len(files) < 50 else ()

    def _may_enter(self, found: disk.Found) -> bool:
        name = found[1].name
        return not (
            name == ".git" or is_cache(name) or is_installed(found) or is_output_folder(self._top, found[0])
        )

    def _walk(self, top: disk.Found) -> Iterator[disk.Found]:
        """Breadth first and lazily, so that a large folder costs no more than what is taken of it."""
        yield top
        pending = deque([top] if disk.is_folder(top[1]) else [])
        while pending:
            folder, parent = pending.popleft()
            with suppress(OSError), os.scandir(parent.path) as entries:
                for entry in entries:
                    yield (found := (f"{folder}/{entry.name}", entry))
                    if disk.is_folder(entry) and self._may_enter(found):
                        pending.append(found)


def _lines(path: Path) -> set[str]:
    start = disk.start_of(path, _MOST_BYTES)
    return set() if b"\0" in start else set(os.fsdecode(start).splitlines())
