"""Keeping Codex's mount points in place in writable folders that agents share.

For each command, Codex creates these folders in every writable root, mounts over them, and removes them. Its
processes coordinate this through TMPDIR, which agents do not share, so one would remove what another is
mounting. Codex leaves existing folders alone, so fanfold creates them first.
"""

import fcntl
import os
import stat
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from fanfold.core.cancellation import in_thread

_NAMES = (".agents", ".aws", ".codex", ".git")
_MARKER_MODE = stat.S_ISVTX | 0o500  # This mode tells our folders from the user's.
_TRIES = 100


@asynccontextmanager
async def keep_mount_points(roots: Sequence[Path]) -> AsyncIterator[None]:
    """Create the mount points in each root. The last agent to leave it, in any process, removes them."""
    stack = ExitStack()
    try:
        for root in roots:
            await in_thread(_hold, root, stack)
        yield
    finally:
        await in_thread(stack.close)


def _hold(root: Path, stack: ExitStack) -> None:
    try:
        folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return  # A file, or nothing: Codex mounts nothing in it.
    stack.callback(os.close, folder)
    stack.callback(_clear, folder)
    for _ in range(_TRIES):  # Another program may keep a lock on the folder for ever.
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            break
        time.sleep(0.01)
    for name in _NAMES:
        with suppress(OSError):
            os.mkdir(name, _MARKER_MODE, dir_fd=folder)


def _clear(folder: int) -> None:
    try:
        fcntl.flock(folder, fcntl.LOCK_UN)  # Otherwise two that leave together would block each other.
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return
    for name in _NAMES:
        with suppress(OSError):
            if os.lstat(name, dir_fd=folder).st_mode & (stat.S_ISVTX | 0o777) == _MARKER_MODE:
                os.rmdir(name, dir_fd=folder)
