"""Which of this machine's files a guest sees."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fanfold.core.protocols import Grants, IsolationOptions
from fanfold.isolation.secret_paths import well_known


@dataclass(frozen=True, slots=True)
class Mount:
    path: Path
    source: Path
    """`path` with its links resolved."""
    access: Literal["write", "read", "none"]
    is_folder: bool = True


def mounts_for(root: Path, grants: Grants, options: IsolationOptions) -> list[Mount]:
    """Outer ones come first. It looks at the disk, so call it from a thread."""
    access: dict[Path, Literal["write", "read", "none"]] = dict.fromkeys(
        (*grants.readable, *options.allow_read), "read"
    )
    if grants.link:
        access[grants.link] = "read"  # A socket on a read-only mount can still be connected to.
    access |= dict.fromkeys((*options.allow_write, *grants.writable), "write")
    access[root] = "read" if grants.read_only else "write"
    mounts = [
        Mount(path, path.resolve(), how, path.is_dir()) for path, how in access.items() if path.exists()
    ]
    mounts = [mount for mount in mounts if all(mount.path != other.path for other in grants.mounts)]
    mounts += [
        Mount(m.path, m.source, "write" if m.writable else "read", m.source.is_dir()) for m in grants.mounts
    ]
    private = [*grants.hidden, *well_known(Path.home(), os.getuid(), os.environ)]
    # Unlike `Path.exists`, this does not raise for what is in another user's folder.
    for hidden in sorted({path.resolve() for path in private if os.path.exists(path)}):  # noqa: PTH110
        mounts += [
            Mount(mount.path / hidden.relative_to(mount.source), hidden, "none", hidden.is_dir())
            for mount in mounts
            if mount.access != "none" and mount.source in hidden.parents and shows(mounts, hidden)
        ]
    return sorted(set(mounts), key=lambda mount: mount.path)


def shows(mounts: list[Mount], path: Path) -> bool:
    """Whether the innermost mount around the resolved `path` lets it be read."""
    around = [mount for mount in mounts if path.is_relative_to(mount.source)]
    return bool(around) and max(around, key=lambda mount: len(mount.source.parts)).access != "none"
