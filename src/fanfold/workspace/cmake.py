"""The options in a CMake build folder, and which of them the user chose. It all blocks."""

import os
import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path

_CACHE_ENTRY = re.compile(r"^([\w.+-]+):(\w+)=(.*)$", re.MULTILINE)
_OWN_ENTRY = re.compile(r"(?!CMAKE_|CPACK_).+|CMAKE_(?:BUILD_TYPE|\w+_(?:COMPILER|FLAGS|STANDARD|FILE|PATH))")
_DECLARATION = re.compile(
    r"""\b(option|cmake_dependent_option|set)\s*\(((?>"(?>[^"\\]|\\.)*+"|[^()"])*+)\)""", re.IGNORECASE
)
_ARGUMENT = re.compile(r'"((?>[^"\\]|\\.)*+)"|(\S+)')
_TRUE = ("1", "ON", "YES", "TRUE", "Y")


def _entries(folder: Path) -> dict[str, tuple[str, str]]:
    text = (folder / "CMakeCache.txt").read_text(errors="replace")
    return {key: (kind, value) for key, kind, value in _CACHE_ENTRY.findall(text)}


def defaults(folder: Path, sources: Iterable[Path]) -> list[str]:
    """The cache entries of `folder` that may just hold the default which `sources` declare.

    CMake keeps a cached value when its default changes, so these would hide that change.
    """
    entries, found = _entries(folder), set()
    for source in filter(Path.is_file, sources):
        for command, text in _DECLARATION.findall(source.read_text(errors="replace")):
            name, *words = [quoted or bare for quoted, bare in _ARGUMENT.findall(text)] or [""]
            is_set = command.lower() == "set"
            if name not in entries or (is_set and "CACHE" not in words):
                continue
            default = ";".join(words[: words.index("CACHE")] if is_set else words[1:2])
            kind, value = entries[name]
            same = (
                (default.upper() in _TRUE) == (value.upper() in _TRUE) if kind == "BOOL" else default == value
            )
            if same or "$" in default:
                found.add(name)
    return sorted(found)


def configure_again(folder: Path, name: str, root: Path, start: Path, without: Collection[str]) -> str | None:
    """A command for the folder `start` that makes another build like the one in `folder`, at `name`.

    A CMake build cannot be moved from the `root` that it was made in.
    """
    entries = _entries(folder)
    source = Path(entries.get("CMAKE_HOME_DIRECTORY", ("", ""))[1])
    if not source.is_relative_to(root):
        return None
    here = root / start
    words = ["cmake", "-S", os.path.relpath(source, here), "-B", build := os.path.relpath(root / name, here)]
    words += ["-G", entries["CMAKE_GENERATOR"][1]] if "CMAKE_GENERATOR" in entries else []
    words += [
        f"-D{key}={value}"
        for key, (kind, value) in entries.items()
        if kind not in ("INTERNAL", "STATIC")
        and _OWN_ENTRY.fullmatch(key)
        and key not in without
        and value
        and str(root) not in value
    ]
    return f"{shlex.join(words)} && cmake --build {shlex.quote(build)}"
