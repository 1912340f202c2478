"""The program behind Glob and Grep. It uses only the standard library.

It takes a JSON query on stdin. Each line that it prints is a JSON pair: a file's real path, and a result.
"""

# ruff: noqa: PTH111, PTH112, PTH114 (os.path is faster for each file, and raises for no odd name)

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from fanfold.tools.nofollow import folder_of
else:
    sys.path.append(str(Path(__file__).parent))
    from nofollow import folder_of

RESULTS = 200
LINE_CHARS = 300
FILE_BYTES = 16 * 2**20
ALTERNATIVES = 256


def alternatives(glob: str) -> list[str]:
    """`a.{x,y}` as `a.x` and `a.y`."""
    done, pending = [], [glob]
    while pending:
        one = pending.pop()
        if braces := re.search(r"\{([^{}]*,[^{}]*)\}", one):
            pending += [one[: braces.start()] + each + one[braces.end() :] for each in braces[1].split(",")]
        else:
            done.append(one)
        if len(done) + len(pending) > ALTERNATIVES:
            raise ValueError(f"The pattern has more than {ALTERNATIVES} alternatives")
    return done


def fits(names: list[str], pattern: list[str]) -> bool:
    """Whether a path fits a glob, both split at slashes."""
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return len(pattern) == 1 or any(fits(names[skip:], pattern[1:]) for skip in range(len(names)))
    # Equality is for folders that are really named like [id].
    return (names[0] == pattern[0] or fnmatchcase(names[0], pattern[0])) and fits(names[1:], pattern[1:])


def files_under(folder: Path) -> Iterator[str]:
    """The files that git does not ignore. All files, outside a repository or in an ignored folder."""
    git = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z"]
    git += ["--cached", "--others", "--exclude-standard"]
    listed = os.fsdecode(subprocess.run(git, cwd=folder, capture_output=True).stdout)
    if names := sorted({name.rstrip("/") for name in listed.split("\0")} - {"", "."}):
        for name in names:
            path = folder / name
            if os.path.isdir(path) and not os.path.islink(path):  # A submodule, or a nested repository.
                yield from (f"{name}/{inner}" for inner in files_under(path))
            elif os.path.lexists(path):
                yield name
        return
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(set(folders) - {".git"})
        inner = Path(parent).relative_to(folder)
        yield from (str(inner / name) for name in sorted(files) if name != ".git")


def matching_files(start: Path, glob: str) -> Iterator[Path]:
    if not start.exists():
        raise ValueError(f"{start} does not exist")
    if not start.is_dir():
        yield start
        return
    # Start from the pattern's literal prefix, even if that is absolute, outside or ignored.
    spelt = re.split(r"[*?\[{]", glob)[0]
    fixed = spelt[: spelt.rfind("/") + 1]
    patterns = [each.split("/") for each in alternatives(glob.removeprefix(fixed))]
    if (folder := start / fixed).is_dir():
        for name in files_under(folder):
            if any(fits(name.split("/"), pattern) for pattern in patterns):
                yield folder / name


def matching_lines(data: bytes, path: Path, pattern: re.Pattern[str], names_only: bool) -> Iterator[str]:
    lines = data[:FILE_BYTES].decode("utf-8-sig", "replace").removesuffix("\n").split("\n")
    for number, line in enumerate(lines if data else (), 1):
        if found := pattern.search(line := line.removesuffix("\r")):
            if names_only:
                yield str(path)
                return
            start = max(min(found.start() - LINE_CHARS // 3, len(line) - LINE_CHARS), 0)
            end = start + LINE_CHARS
            before, after = "…" if start else "", "…" if end < len(line) else ""
            yield f"{path}:{number}:{before}{line[start:end]}{after}"
    if len(data) > FILE_BYTES:
        yield f"[{path} was searched only in its first {FILE_BYTES // 2**20} MiB.]"


def searched(path: Path, pattern: re.Pattern[str], names_only: bool) -> Iterator[tuple[str, str]]:
    try:
        if not path.is_file():
            return
        with path.open("rb") as file:
            if b"\0" in file.peek():
                return
            data, opened = file.read(FILE_BYTES + 1), os.fstat(file.fileno())
        if not (lines := list(islice(matching_lines(data, path, pattern, names_only), RESULTS + 1))):
            return
        real = Path(os.path.realpath(path))
        with folder_of(real) as folder:
            if not os.path.samestat(opened, os.stat(real.name, dir_fd=folder, follow_symlinks=False)):
                raise OSError(0, "It was replaced meanwhile")
    except OSError as error:
        yield os.path.realpath(path), f"[{path} was not searched: {error.strerror}.]"
        return
    yield from ((str(real), line) for line in lines)


def results(query: dict[str, Any]) -> Iterator[tuple[str, str]]:
    files = matching_files(Path(os.path.expanduser(query["path"])), query["glob"])
    if "pattern" not in query:
        return ((str(Path(os.path.realpath(path.parent), path.name)), str(path)) for path in files)
    pattern = re.compile(query["pattern"], re.IGNORECASE if query["ignore_case"] else 0)
    names_only = query["output_mode"] == "files_with_matches"
    return (result for path in files for result in searched(path, pattern, names_only))


def main() -> None:
    try:
        for result in results(json.load(sys.stdin)):
            sys.stdout.write(f"{json.dumps(result)}\n")
            sys.stdout.flush()
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"The pattern is not valid: {error}.")
    except (OSError, ValueError) as error:
        sys.exit(f"{error}.")


if __name__ == "__main__":
    main()
