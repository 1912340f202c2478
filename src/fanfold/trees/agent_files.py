"""The user's untracked instructions and skills for agent CLIs, of which every tree gets a copy.

Settings files are left out. They may hold secrets, and an agent could edit its copy, so workers pass them on.
"""

import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from fanfold.core.secret_patterns import is_env_file
from fanfold.trees.generated import INSTALLS, is_cache

_FILES = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", "AGENTS.override.md")
_IN_FOLDERS = {
    ".claude": ("CLAUDE.md", "skills", "commands", "rules", "hooks", "scripts", "output-styles"),
    ".codex": ("skills", "rules"),
    ".agents": ("skills",),
}


def among(root: Path, untracked: list[str]) -> list[str]:
    """The files that `untracked` holds. Links are followed, as skills are often linked into a project."""
    tops = (top for path in untracked for top in _wanted(path.removesuffix("/")))
    return [file for top in tops for file in _files(root, top, frozenset())]


def _wanted(path: str) -> Iterator[str]:
    steps = path.split("/")
    if steps[-1] in _FILES or any(b in _IN_FOLDERS.get(a, ()) for a, b in pairwise(steps)):
        yield path
    else:
        yield from (f"{path}/{name}" for name in _IN_FOLDERS.get(steps[-1], ()))


def _files(root: Path, path: str, above: frozenset[str]) -> Iterator[str]:
    name, real = path.rpartition("/")[2], os.path.realpath(root / path)
    if name in (".git", *INSTALLS) or is_cache(name) or is_env_file(path) or not os.access(real, os.R_OK):
        return
    if (root / path).is_file():
        yield path
    elif (root / path).is_dir() and real not in above and not root.is_relative_to(real):
        for inner in (root / path).iterdir():
            yield from _files(root, f"{path}/{inner.name}", above | {real})
