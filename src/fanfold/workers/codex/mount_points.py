"""Keeping Codex's mount points in place in the writable folders that agents share.

For each command, Codex makes these in every writable folder, mounts over them, and removes them again. It
agrees on that with other copies through TMPDIR, which agents do not share, so one would remove what another
is mounting. It leaves alone those that were there before.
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
_OURS = stat.S_ISVTX | 0o500  # By this mode, whoever leaves last knows them from the user's own.
_TRIES = 100


@asynccontextmanager
async def steadied(roots: Sequence[Path]) -> AsyncIterator[None]:
    """The last agent to leave a root, in any process, removes them."""
    held = ExitStack()
    try:
        for root in roots:
            await in_thread(_hold, root, held)
        yield
    finally:
        await in_thread(held.close)


def _hold(root: Path, held: ExitStack) -> None:
    try:
        folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return  # A file, or nothing: Codex mounts nothing in it.
    held.callback(os.close, folder)
    held.callback(_clear, folder)
    for _ in range(_TRIES):  # Another program may keep a lock on the folder for ever.
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            break
        time.sleep(0.01)
    for name in _NAMES:
        with suppress(OSError):
            os.mkdir(name, _OURS, dir_fd=folder)


def _clear(folder: int) -> None:
    try:
        fcntl.flock(folder, fcntl.LOCK_UN)  # Or two that leave together would each wait for the other.
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return
    for name in _NAMES:
        with suppress(OSError):
            if os.lstat(name, dir_fd=folder).st_mode & (stat.S_ISVTX | 0o777) == _OURS:
                os.rmdir(name, dir_fd=folder)
