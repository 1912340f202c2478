"""The queue in front of one provider's window, shared by all agents."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fanfold.executor.throttle_window import Window

_STARTS_A_PASS = 32
"""Of the event loop. When it is the bottleneck, more would only hold memory and make each pass long."""


class Call:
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
    async def permit(self) -> AsyncIterator[Call]:
        """A place for one call. Leaving normally, unless refused, is a success; an exception is neither."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            self._settle()
            await turn
            call = Call(self._window)
            yield call
            if not call._refused:
                self._window.succeeded(_now(), call._began)
        finally:
            # A task can be cancelled after its turn came and before it woke. The place is its own even so.
            turn.cancel()
            if not turn.cancelled():
                self._window.end()
            self._settle()

    def refused(self, retry_after: float | None) -> None:
        """A refusal of a call that held no permit."""
        self._window.refused(_now(), _now(), retry_after)
        self._settle()

    def _settle(self) -> None:
        while self._waiting and (self._waiting[0].cancelled() or self._start()):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        if self._timer and not (self._waiting and self._timer.when() == self._window.widens_at):
            self._timer.cancel()
            self._timer = None
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_at(self._window.widens_at, self._wake)

    def _start(self) -> bool:
        if self._starts == _STARTS_A_PASS or not self._window.start(_now()):
            return False
        if not self._starts:
            asyncio.get_running_loop().call_soon(self._next_pass)
        self._starts += 1
        return True

    def _next_pass(self) -> None:
        self._starts = 0
        self._settle()

    def _wake(self) -> None:
        self._timer = None
        self._settle()


def _now() -> float:
    return asyncio.get_running_loop().time()
