"""Private folders outside the state folder, for sockets and temp files. Every function blocks."""

import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fanfold.core.errors import UsageError


def runtime_root() -> Path:
    """Not under TMPDIR or the state folder: a socket's path holds only about 100 bytes."""
    return Path("/tmp").resolve() / f"fanfold-{os.getuid()}"


def plain_root() -> Path | None:
    """A persistent private folder with no dot or space in its path, unlike most state folders."""
    usual = (
        Path.home() / "Library/fanfold"
        if sys.platform == "darwin"
        else Path(f"/var/tmp/fanfold-{os.getuid()}")
    )
    with suppress(OSError, UsageError):
        return _private(usual).resolve()
    return None


def _private(root: Path) -> Path:
    root.mkdir(mode=0o700, exist_ok=True)
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError("bad_runtime_folder", f"{root} is not a private folder of yours. Remove it.")
    return root


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


class RuntimeFolder:
    """A temp folder, locked while its process lives. Creating one removes those of dead processes."""

    def __init__(self, root: Path | None = None, delete: Callable[[Path], None] = _delete) -> None:
        root, self._delete = _private(root or runtime_root()), delete
        # Made and locked under the root's lock, or a sweep could take a new folder for a dead one.
        root_lock = os.open(root, os.O_RDONLY)
        try:
            fcntl.flock(root_lock, fcntl.LOCK_EX)
            dead = [path for path in root.iterdir() if _unlocked(path)]
            self.path = Path(tempfile.mkdtemp(prefix="", dir=root))
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        finally:
            os.close(root_lock)
        for path in dead:
            delete(path)

    def remove(self) -> None:
        self._delete(self.path)
        os.close(self._lock)


def _unlocked(path: Path) -> bool:
    with suppress(OSError):
        lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        finally:
            os.close(lock)
    return False
