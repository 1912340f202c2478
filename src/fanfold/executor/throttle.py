"""Adaptive concurrency for one provider's model calls: a `Window`, and the `Throttle` that queues for it."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

FIRST_SIZE = 8
SAFE_SHARE = 0.75  # Of the size that was refused. Up to there the window regrows quickly.
# Successes needed for the first slot beyond the safe size; each further slot needs half as many. A size that
# is refused repeatedly is a fixed limit, and is probed less and less often.
STRIDE, LONGEST_STRIDE = 16, 64
STRIKES = 3  # Refusals in a row, of calls made after the cut, that shut the window.
# Time without a refusal also grows the window. Otherwise long calls would never grow it.
SECONDS_TO_DOUBLE = 0.5
SECONDS_A_SUCCESS = 2.0
LONGEST_WAIT = 120.0

_STARTS_PER_PASS = 32
"""Calls started in one pass of the event loop. If the loop is the bottleneck, more only lengthen a pass."""


class Window:
    """How many calls a provider gets at once. A state machine with no I/O; the caller gives the time.

    A refusal cuts the window to the calls in flight, and it does not grow until Retry-After has passed.
    Pausing every call would waste a provider that only limits concurrency, so the window shuts only if no
    call is in flight, or if the replacement calls are refused too.
    """

    def __init__(self) -> None:
        self.size = FIRST_SIZE
        self.in_flight = 0
        self._safe = math.inf  # Below this size every success adds a slot.
        self._refused_size = 0
        self._stride = self._first_stride = STRIDE
        self._successes = 0
        self._changed_at = math.inf  # Set by the first call.
        self._cut_at: float | None = None  # When this burst of refusals began. Growth ends a burst.
        self._strikes = 0
        self._backoff_until = -math.inf
        self._shut = False

    @property
    def has_room(self) -> bool:
        return self.in_flight < self.size and not self._shut

    @property
    def widens_at(self) -> float:
        """When a full window grows even without a success."""
        if self._shut:
            return self._backoff_until
        wait = SECONDS_TO_DOUBLE if self.size < self._safe else SECONDS_A_SUCCESS * self._stride
        return max(self._changed_at, self._backoff_until) + wait

    def start(self, now: float) -> bool:
        """Take a slot for a call, if one is free."""
        if not self.has_room and now >= self.widens_at:
            if self._shut:
                self._shut, self.size, self._changed_at = False, self.in_flight + 1, now
            else:
                self._grow(now, self.size)
        if not self.has_room:
            return False
        self.in_flight += 1
        self._changed_at = min(self._changed_at, now)
        return True

    def end(self) -> None:
        """Release a slot, after `succeeded` or `refused` if either applies."""
        self.in_flight -= 1

    def succeeded(self, now: float, began: float) -> None:
        if self._cut_at is None or began > self._cut_at:
            self._strikes = 0
        # A window that is not full proves nothing about a larger one.
        if not self._shut and now >= self._backoff_until and self.in_flight >= self.size:
            self._successes += 1
            if self.size < self._safe or self._successes >= self._stride:
                self._grow(now, 1)

    def refused(self, now: float, began: float, retry_after: float | None) -> None:
        if self._cut_at is None:
            again = self.size == self._refused_size
            self._first_stride = min(self._first_stride * 2, LONGEST_STRIDE) if again else STRIDE
            self._cut_at, self._refused_size, self._safe = now, self.size, int(self.size * SAFE_SHARE)
        elif began > self._cut_at:
            self._strikes += 1
        self.size = max(min(self.size, self.in_flight) - 1, 0)
        self._stride, self._successes = self._first_stride, 0
        self._shut = self._shut or self.size == 0 or self._strikes >= STRIKES
        wait = retry_after if retry_after and retry_after > 0 else 2 ** min(self._strikes // 2, 3)
        self._backoff_until = max(self._backoff_until, now + min(wait, LONGEST_WAIT))

    def _grow(self, now: float, slots: int) -> None:
        if self.size < self._safe:
            self.size = int(min(self.size + slots, self._safe))
        else:
            self.size += 1
            self._stride //= 2
            if self._stride <= 1:
                self._safe = math.inf  # Whatever the limit was, it is gone.
        self._successes, self._changed_at, self._cut_at = 0, now, None


class Permit:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._began = _now()
        self._refused = False

    def refused(self, retry_after: float | None) -> None:
        """The provider answered that it is rate limited or overloaded."""
        self._refused = True
        self._window.refused(_now(), self._began, retry_after)


class Throttle:
    def __init__(self) -> None:
        self._window = Window()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._starts = 0

    @property
    def would_wait(self) -> bool:
        return bool(self._waiting) or not (self._window.has_room or _now() >= self._window.widens_at)

    @asynccontextmanager
    async def permit(self) -> AsyncIterator[Permit]:
        """A slot for one call. A normal exit is a success unless refused; an exception is neither."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            self._admit()
            await turn
            call = Permit(self._window)
            yield call
            if not call._refused:
                self._window.succeeded(_now(), call._began)
        finally:
            # A task cancelled after its turn came, but before it woke, still holds the slot.
            turn.cancel()
            if not turn.cancelled():
                self._window.end()
            self._admit()

    def refused(self, retry_after: float | None) -> None:
        """A refusal of a call that held no permit."""
        self._window.refused(_now(), _now(), retry_after)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and (self._waiting[0].cancelled() or self._start()):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        if self._timer and not (self._waiting and self._timer.when() == self._window.widens_at):
            self._timer.cancel()
            self._timer = None
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_at(self._window.widens_at, self._wake)

    def _start(self) -> bool:
        if self._starts == _STARTS_PER_PASS or not self._window.start(_now()):
            return False
        if not self._starts:
            asyncio.get_running_loop().call_soon(self._next_pass)
        self._starts += 1
        return True

    def _next_pass(self) -> None:
        self._starts = 0
        self._admit()

    def _wake(self) -> None:
        self._timer = None
        self._admit()


def _now() -> float:
    return asyncio.get_running_loop().time()
