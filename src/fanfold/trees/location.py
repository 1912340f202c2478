"""Where the files of a tree are on disk. Every function blocks.

A tree that is mounted at the checkout's path can be anywhere. Commands see any other tree at its real path,
so it is a *named* tree: its path ends like the checkout's, and has no dotted folder, which some tools skip,
and no space, which breaks others.
"""

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fanfold.trees import disk

ENTRY = re.compile(r"[0-9a-f]{8}(-named)?")
"""The name in a pool of a tree's folder, or of a link to it."""
_NAME = "name"
_OWNER = "entry"
_LEVELS = 3


def name_for(checkout: Path) -> Path:
    return Path("at", *checkout.parts[1:][-_LEVELS:])


def is_named(entry: Path) -> bool:
    return entry.name.endswith("-named")


def files_of(entry: Path) -> Path:
    folder = entry.resolve()
    return folder / (os.fsdecode((folder / _NAME).read_bytes()) if is_named(entry) else "tree")


def is_awkward(folder: Path) -> bool:
    return bool(re.search(r"/\.|\s", str(folder)))


def create(pool: Path) -> Path:
    (entry := pool / secrets.token_hex(4)).mkdir()
    return entry


def create_named(pool: Path, checkout: Path, elsewhere: Path | None) -> Path:
    """A new entry in `pool` for a named tree. With `elsewhere`, it is a link to a folder there."""
    key = secrets.token_hex(4)
    entry, folder = pool / f"{key}-named", (elsewhere or pool) / (key if elsewhere else f"{key}.new")
    folder.mkdir()
    (folder / _NAME).write_bytes(os.fsencode(name_for(checkout)))
    if elsewhere:
        entry.symlink_to(folder)
        (folder / _OWNER).symlink_to(entry)
    else:
        folder.rename(entry)
    return entry


def orphans(elsewhere: Path) -> list[Path]:
    """The trees in `elsewhere` whose pool has been deleted."""
    return [link.parent for link in elsewhere.glob(f"*/{_OWNER}") if not link.readlink().parent.exists()]


def link_beside(files: Path, checkout: Path, paths: Iterable[Path]) -> dict[Path, Path]:
    """Link those of `paths` that are near `checkout` beside `files`, so that `../lib` works there too."""
    links, levels = {}, len(name_for(checkout).parts) - 1
    top, tree_top = checkout.parents[levels - 1], files.parents[levels - 1]
    for path in sorted(paths):
        beside = [
            entry
            for above in checkout.parents[:levels]
            if above.is_relative_to(path)
            for entry in above.iterdir()
        ]
        for each in beside or [path]:
            if top in each.parents and not (checkout.is_relative_to(each) or each.is_relative_to(checkout)):
                link = tree_top / each.relative_to(top)
                with suppress(OSError):
                    if link.parent.resolve() == link.parent:
                        link.parent.mkdir(parents=True, exist_ok=True)
                        disk.remove(link)
                        link.symlink_to(each)
                        links[link] = each
    return links
