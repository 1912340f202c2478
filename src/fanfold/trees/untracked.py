"""Finding what is in a tree that its commit does not track."""

import os
import stat
import time
from functools import lru_cache
from pathlib import Path

from fanfold.trees import disk
from fanfold.trees.case_insensitive import Spellings
from fanfold.trees.tracked_files import Listing

_CLOCK_STEP_NS = 2 * 10**9  # The coarsest timestamp resolution of any file system.


class Walker:
    """Unlike git's own walk, this sees nested `.git` folders, special files and what is in a submodule.

    It remembers the folders in which it found nothing. Adding to a folder moves its change time, which no
    program can set back, so most folders cost one `lstat` and are not read again.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._clear: dict[str, tuple[str, int, int]] = {}

    def untracked(self, listing: Listing) -> list[disk.Found]:
        """All but the top `.git`. Untracked folders are listed and not entered."""
        return self.walk(listing)[0]

    def walk(self, listing: Listing) -> tuple[list[disk.Found], set[str]]:
        """What is `untracked`, and the tracked paths that a case-insensitive disk now spells another way."""
        found: list[disk.Found] = []
        spellings, renamed = Spellings(self._root, listing), set[str]()
        entered, root, settled = {""}, str(self._root), time.time_ns() - _CLOCK_STEP_NS
        for folder, content in listing.folders.items():
            if folder.rpartition("/")[0] not in entered or folder in renamed:  # Gone, or behind a link.
                continue
            try:
                status = os.lstat(f"{root}/{folder}")
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(status.st_mode):
                continue
            entered.add(folder)
            stamp = (content, status.st_ino, status.st_ctime_ns)
            if self._clear.get(folder) != stamp:
                inside = disk.contents(f"{root}/{folder}", f"{folder}/" if folder else "")
                strays = [item for item in inside if not _tracked(item, listing)]
                for item in strays:
                    others = spellings.tracked_as(item[0])
                    # Two tracked folders that differ only in case are one here, with the files of both.
                    if not any(other.rpartition("/")[2] == item[1].name for other in others):
                        found.append(item)
                        renamed.update(others)
                if not strays and status.st_ctime_ns < settled:
                    self._clear[folder] = stamp
        return found, renamed


@lru_cache(maxsize=64)
def walker_for(root: Path) -> Walker:
    """One for each tree, so that its cache outlasts a lease."""
    return Walker(root)


def _tracked(found: disk.Found, listing: Listing) -> bool:
    path, entry = found
    if path in listing.files:
        return entry.is_file(follow_symlinks=False) or entry.is_symlink()
    if entry.name == ".git":
        return path == ".git" or path.removesuffix("/.git") in listing.filled
    return path in listing.folders and disk.is_folder(entry)
