"""The file locks of one tree. The system drops them when their owner dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _lock(descriptor: int, *, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


class Locks:
    """The lease lock lasts from acquire to release. The operation lock is taken briefly: to try the lease
    lock, to rescue the tree, or to run git in it.

    So a process that has the operation lock and cannot get the lease knows that the tree is really in use,
    and not just being probed. Git inherits the operation lock, so a git that outlives a killed run ends
    before a rescue starts.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Other versions of fanfold may share the pool, so these two file names must stay.
        self._operation = (folder / "gate").open("a")
        try:
            self._lease = (folder / "held").open("a")
        except OSError:
            self._operation.close()
            raise

    @property
    def inherited(self) -> tuple[int, ...]:
        return (self._operation.fileno(),)

    def take(self, *, wait: bool) -> bool:
        """Take both locks, if the tree is free and still exists. `wait` applies to the operation lock."""
        return (
            _lock(self._operation.fileno(), wait=wait)
            and _lock(self._lease.fileno(), wait=False)
            and os.path.lexists(self._folder)
        )

    def end_operation(self) -> None:
        fcntl.flock(self._operation, fcntl.LOCK_UN)

    @contextmanager
    def operation(self) -> Iterator[None]:
        _lock(self._operation.fileno(), wait=True)
        try:
            yield
        finally:
            self.end_operation()

    def close(self) -> None:
        for file in (self._lease, self._operation):
            if not file.closed:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough while a child shares the descriptor.
                file.close()
