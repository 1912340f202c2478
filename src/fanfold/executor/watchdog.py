"""Ending an attempt that times out, stalls or loops, without stopping its agent."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from fanfold.core.awake import Stopwatch
from fanfold.core.codes import PROVIDER_BUSY, Code
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Outcome
from fanfold.core.values import Reason

LOOP_ROUNDS = 8
LONGEST_LOOP = 3

HEARTBEAT_SECONDS = 30.0
LONGEST_RETRYING = 1_800.0
"""A worker's own retries are not charged to its timeout, so something else must end them."""
_SLEEP_SECONDS = 30.0

_STALLS = {
    "working": ("stalled", "showed no sign of life"),
    "asked": ("stalled", "got no answer from the model"),
    "streaming": ("stream_stalled", "got part of a reply, then nothing"),
}


class Watchdog:
    """Waiting for a permit or for children counts toward neither the timeout nor the stall limit.

    Nor does time suspended. Time lost to a provider's failures does not count toward the timeout.
    """

    def __init__(self, seconds: float, stall: float, heartbeat: Callable[[], None]) -> None:
        self.left = self._left_at_progress = seconds
        self.stage: Literal["working", "asked", "streaming"] = "working"
        self._stall = stall
        self._heartbeat = heartbeat
        self._clock = Stopwatch(min(seconds, stall))
        self._counted = self._active = self._beat = 0.0
        self._pauses = 0
        self._failing: tuple[str, float] | None = None
        """The code of the latest failed model call, and the time of the first, until the model answers."""
        self._wall = time.time()
        self._slept = False
        """The machine has slept since the worker last made progress, which may have broken a connection."""
        self._limit: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._tripped: Reason | None = None

    async def run(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        outcome = await self._watch(work)
        if outcome.failure and outcome.failure.code in {*PROVIDER_BUSY, Code.QUOTA}:
            self.left = self._left_at_progress
        return outcome

    async def _watch(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        try:
            async with asyncio.timeout(None) as self._limit:
                self._counted = self._active = self._clock.now()
                self._check()
                return await work()
        except FanfoldError as error:
            return Outcome(failure=self._tripped or Reason(error.code, error.message))
        except Exception as error:
            return Outcome(failure=self._tripped or Reason(Code.CRASHED, f"the worker raised {error!r}"))
        finally:
            self._limit = None
            self._count()
            if self._timer:
                self._timer.cancel()

    def trip(self, reason: Reason) -> None:
        """Cancel the work, which then fails for `reason`."""
        if self._limit and not self._tripped:
            self._tripped = reason
            self._limit.reschedule(0)

    def alive(self) -> None:
        self._active = self._clock.now()

    def progressed(self) -> None:
        """The model has answered, or a tool call has ended."""
        self._count()
        self._left_at_progress, self._failing, self._slept = self.left, None, False

    def call_failed(self, code: str) -> None:
        """Give back the time since the last progress, and charge none until the next."""
        if code in PROVIDER_BUSY:
            now = self._count()
            self.left, self._failing = (
                self._left_at_progress,
                (code, self._failing[1] if self._failing else now),
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._count()
        self._pauses += 1
        try:
            yield
        finally:
            self._count()
            self._pauses -= 1

    def _count(self) -> float:
        now = self._clock.now()
        if self._pauses:
            self._active = now
        elif not self._failing:
            self.left -= now - self._counted
        self._counted = now
        return now

    def _check(self) -> None:
        now, wall = self._count(), time.time()
        self._slept |= wall - self._wall > _SLEEP_SECONDS
        self._wall, quiet = wall, now - self._active
        if self.left <= 0:
            return self.trip(Reason(Code.TIMEOUT, "ran out of time; allow more with --timeout"))
        if self._failing and (quiet >= self._stall or now - self._failing[1] >= LONGEST_RETRYING):
            return self.trip(Reason(self._failing[0], "kept trying its model, and got no answer"))
        if quiet >= self._stall and self._slept:
            return self.trip(Reason(Code.UNAVAILABLE, "got no answer after the machine had been suspended"))
        if quiet >= self._stall:
            code, what = _STALLS[self.stage]
            return self.trip(Reason(code, f"{what} for {self._stall:g} s; allow more with --stall"))
        if now - self._beat >= HEARTBEAT_SECONDS:
            self._beat = now
            self._heartbeat()
        self._timer = asyncio.get_running_loop().call_later(self._clock.lap, self._check)
        return None


class LoopDetector:
    """Detects repeated tool calls. Results are compared too: polling something that changes is progress."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=LOOP_ROUNDS * LONGEST_LOOP)

    def is_loop(self, tool: str, arguments: str, result: str) -> bool:
        """Record a call, and say whether the last few have given the same results `LOOP_ROUNDS` times."""
        self._recent.append(hash((tool, arguments, result)))
        recent = list(self._recent)
        return any(
            recent[-size * LOOP_ROUNDS :] == recent[-size:] * LOOP_ROUNDS
            for size in range(1, LONGEST_LOOP + 1)
        )
