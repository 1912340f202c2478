"""What other tools keep in a `.git` folder, and expect to find in a tree's too."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fanfold.core.credentials import without_credentials
from fanfold.trees import disk, mirror

_GITS_OWN = re.compile(
    r"""
      [A-Z_]+ | \..* | .*\.lock | (?:shared)?index.* | config.* | gc\..* | gitk.* | fsmonitor.* | fanfold.*
    | objects | refs | reftable | packed-refs | logs | info | hooks | branches | remotes | shallow | commondir
    | gitdir | locked | modules | worktrees | rr-cache | rebase-.* | sequencer | lost-found | lfs | annex
    | svn
    """,
    re.VERBOSE,
)
_PRIVATE = re.compile(r"crypt|secret|cred|token|key|auth|passw|\.env", re.IGNORECASE)
_MOST_FILES, _LARGEST = 50, 2**16  # A tool with more than this keeps a cache there.


def _files(top: os.DirEntry[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    found = mirror.walk(Path(top.path), top.name) if disk.is_folder(top) else [(top.name, top)]
    return ((path, entry) for path, entry in found if entry.is_file(follow_symlinks=False))


def copy_users(git_dir: Path, target: Path) -> None:
    """The small files that hold no credentials."""
    for top in os.scandir(git_dir):
        found = [] if _GITS_OWN.fullmatch(top.name) else list(islice(_files(top), _MOST_FILES + 1))
        for path, entry in found if len(found) <= _MOST_FILES else ():
            with suppress(OSError):  # Its tool may be at work.
                if not _PRIVATE.search(path) and entry.stat().st_size <= _LARGEST:
                    text = os.fsdecode(Path(entry.path).read_bytes())
                    if without_credentials(text) == text:
                        disk.copy(Path(entry.path), target / path)


def copy_setups(git_dir: Path, target: Path) -> None:
    """Also the settings and hooks, which a setup may have added to."""
    for top in os.scandir(git_dir) if git_dir.is_dir() and not git_dir.is_symlink() else ():
        if top.name in ("config", "hooks") or not _GITS_OWN.fullmatch(top.name):
            for path, entry in _files(top):
                disk.copy(Path(entry.path), target / path)
