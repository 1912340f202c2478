"""Getting Ctrl-C through to a workflow that blocks, while the event loop cannot handle a signal."""

import asyncio
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

_REPEAT_SECONDS = 0.1


class Interrupted(BaseException):
    """Ends a blocking call of the script's."""


@contextmanager
def interruptible(script: Path, package: Path) -> Iterator[None]:
    """Raise `Interrupted` in `script` on a signal, and again until the event loop cancels the task.

    Once is not enough: the signal may land in `package` or in a finalizer, or another task may block next.
    """
    task = asyncio.current_task()

    def interrupt(frame: FrameType | None) -> None:
        for above, _ in traceback.walk_stack(frame) if frame else ():
            if above.f_code.co_filename == str(script):
                raise Interrupted
            if Path(above.f_code.co_filename).is_relative_to(package):
                return  # Our own code never blocks, and must not be interrupted.

    def on_signal(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGALRM, on_timer)
        signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        interrupt(frame)

    def on_timer(number: int, frame: FrameType | None) -> None:
        if task and not task.cancelling() and not _is_cleaning_up():
            interrupt(frame)

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        # The handler stays, since a last tick may be on its way and would kill the process.
        if signal.getsignal(signal.SIGALRM) is on_timer:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _is_cleaning_up() -> bool:
    """Whether the script is in a `finally`, `except` or `__exit__` because it was interrupted."""
    error = sys.exception()
    while error is not None and not isinstance(error, Interrupted):
        error = error.__context__
    return error is not None
