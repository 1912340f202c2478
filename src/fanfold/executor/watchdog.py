"""Ending an attempt that times out, stalls or loops, without stopping its agent."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Outcome
from fanfold.core.values import Reason

LOOP_ROUNDS = 8
LONGEST_LOOP = 3

HEARTBEAT_SECONDS = 30.0

_STALLS = {
    "working": ("stalled", "showed no sign of life"),
    "asked": ("stalled", "got no answer from the model"),
    "streaming": ("stream_stalled", "got part of a reply, then nothing"),
}


class Watchdog:
    """Waiting for a permit or for children counts toward neither the timeout nor the stall limit."""

    def __init__(self, seconds: float, stall: float, heartbeat: Callable[[], None]) -> None:
        self.left = seconds
        self.stage: Literal["working", "asked", "streaming"] = "working"
        self._stall = stall
        self._heartbeat = heartbeat
        self._counted = self._active = self._beat = time.monotonic()
        self._pauses = 0
        self._limit: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._tripped: Reason | None = None

    async def run(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        try:
            async with asyncio.timeout(None) as self._limit:
                self._counted = self._active = time.monotonic()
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
        self._active = time.monotonic()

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
        now = time.monotonic()
        if self._pauses:
            self._active = now
        else:
            self.left -= now - self._counted
        self._counted = now
        return now

    def _check(self) -> None:
        now = self._count()
        quiet = now - self._active
        if self.left <= 0:
            return self.trip(Reason(Code.TIMEOUT, "ran out of time; allow more with --timeout"))
        if quiet >= self._stall:
            code, what = _STALLS[self.stage]
            return self.trip(Reason(code, f"{what} for {self._stall:g} s; allow more with --stall"))
        if now - self._beat >= HEARTBEAT_SECONDS:
            self._beat = now
            self._heartbeat()
        soonest = min(self.left, self._stall - quiet, HEARTBEAT_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(max(soonest, 0.01), self._check)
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
