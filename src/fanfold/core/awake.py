"""Time limits that leave out the time for which this process was suspended.

The monotonic clock stops while the machine sleeps, but runs on during SIGSTOP. So time is read in short laps,
and a lap that took far longer than planned counts only as planned.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_LONGEST_LAP = 1.0
_SHORTEST_LAP = 0.01
_LATENESS = 0.5


class Stopwatch:
    """Call `now` at least once in every `lap` seconds."""

    def __init__(self, limit: float) -> None:
        """`limit` is the shortest time that is to be measured."""
        self.lap = max(min(limit / 10, _LONGEST_LAP), _SHORTEST_LAP)
        self._elapsed = 0.0
        self._read = time.monotonic()

    def now(self) -> float:
        """The seconds for which the process has been awake since the stopwatch was made."""
        before, self._read = self._read, time.monotonic()
        passed = self._read - before
        self._elapsed += passed if passed <= self.lap + _LATENESS else self.lap
        return self._elapsed


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[Callable[[], None]]:
    """As `asyncio.timeout`. Gives a function that lifts the limit."""
    loop, stopwatch = asyncio.get_running_loop(), Stopwatch(seconds)
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := seconds - stopwatch.now()) > 0:
            timer = loop.call_later(min(left, stopwatch.lap), check)
        else:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(min(seconds, stopwatch.lap), check)
        try:
            yield lambda: timer.cancel()
        finally:
            timer.cancel()
