"""Which of a project's files a file may run, guessed from the words of its import lines."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import PurePosixPath

from fanfold.flows.fix_groups import Reach
from fanfold.trees.repository import Repository

_SUFFIXES = "py js jsx mjs cjs ts tsx mts cts vue go rs java kt scala c cc cpp h hpp rb php"
_IMPORT_LINE = (
    r"^[[:space:]]*(import|from|use|pub use|mod|pub mod|#[[:space:]]*include)[[:space:]]"
    r"""|(from|require|require_relative|import) ?[("']|^[[:space:]]+([[:alnum:]_]+ )?"[^" ]+"$"""
)
_STANDS_FOR_FOLDER = ("__init__", "index", "mod", "lib")
_TEST_AFFIX = re.compile(r"^test_|(?:[._](?:test|spec)|Tests?)$")
_MOST_FILES = 5_000


def read_reach(repo: Repository, commit: str) -> Reach:
    """Blocks."""
    tree, paths = repo.searchable(commit), [f":(top)*.{suffix}" for suffix in _SUFFIXES.split()]

    def grep(*options: str) -> str:
        plain = ("-IzE", "--full-name", "--no-color", "--no-line-number", "--no-column")
        return os.fsdecode(repo.git.run("grep", *plain, *options, tree, "--", *paths, ok=(0, 1, 128)).stdout)

    with_code = re.findall(rf"{tree}:([^\0]*)\0", grep("-le", "[=({]"))
    if len(with_code) > _MOST_FILES:
        return lambda _: None
    words = defaultdict[str, set[str]](set)
    for path, line in re.findall(rf"{tree}:([^\0]*)\0(.*)\n", grep("-e", _IMPORT_LINE)):
        words[path].update(re.findall(r"[\w-]+", line))
    return reach_of(words, set(with_code))


def reach_of(imported: Mapping[str, Collection[str]], with_code: set[str]) -> Reach:
    """`imported` has the words of each file's import lines. A word leads to every file of that name."""
    named = defaultdict(list)
    for path in map(PurePosixPath, {*imported, *with_code}):
        whole_folder = path.stem in _STANDS_FOR_FOLDER or path.suffix == ".go"
        if not path.name.endswith("_test.go"):
            named[path.parent.name if whole_folder else path.stem].append(str(path))

    def words_of(path: PurePosixPath) -> list[str]:
        """A test may use its subject, or in Go its package, with no import."""
        own = path.parent.name if path.suffix == ".go" else _TEST_AFFIX.sub("", path.stem)
        return [own, *imported.get(str(path), ())]

    @cache
    def reach(start: str) -> frozenset[str] | None:
        found, seen = [start], set[str]()
        for path in found:
            for word in words_of(PurePosixPath(path)):
                if word not in seen:
                    seen.add(word)
                    found += named.get(word, ())
        code = frozenset(with_code.intersection(found))
        is_test = _TEST_AFFIX.search(PurePosixPath(start).stem) or "test" in start.rpartition("/")[0]
        return None if not code or (is_test and code == {start}) else code

    return reach
