"""The --notify command at the end of a background run. Every function blocks."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fanfold.core.errors import FanfoldError
from fanfold.store.runs import RunFolder

_LOCK = "notifying"
_POLL_SECONDS = 0.05


@contextmanager
def notifying_afterwards(folder: RunFolder, command: str, release: Callable[[], None]) -> Iterator[None]:
    """On leaving, read the run, `release` it, and notify. Until then `await_notification` waits."""
    with (folder.path / _LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield
        finally:
            notify(folder, command, release)


def notify(folder: RunFolder, command: str, release: Callable[[], None] = lambda: None) -> None:
    # Imported late, so that a supervisor stays small while it waits.
    import asyncio

    from fanfold.telemetry.alerts import notify_of_end, run_command

    try:
        sending = notify_of_end(folder.read())
    except FanfoldError as error:  # The journal is damaged. This is what --json would print.
        problem = {"error": {"code": error.code, "message": error.message}}
        sending = run_command("notify", command, Path(), problem)
    release()
    if notice := asyncio.run(sending):
        with suppress(OSError), folder.printed.open("a", encoding="utf-8", errors="replace") as file:
            print(f"fanfold: {notice.text}", file=file)


def await_notification(folder: RunFolder, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            with suppress(FileNotFoundError), (folder.path / _LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
        else:
            return
