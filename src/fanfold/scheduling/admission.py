"""The one point that every agent passes before it works."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Self

from fanfold.scheduling.lanes import Lanes, Ticket


class Admission:
    """Lanes are named "run", "role:NAME" and "provider:NAME". One with no limit is unlimited."""

    def __init__(self, limits: Mapping[str, int]) -> None:
        self._lanes = Lanes(limits)
        self._slots: dict[Ticket, Slot] = {}

    def slot(
        self,
        lanes: Sequence[str],
        *,
        priority: int,
        depth: int,
        on_wait: Callable[[str], None],
        chain: int = 0,
    ) -> "Slot":
        """`on_wait` hears of any cause but the run's own limit, and "" when that cause is gone.

        `chain` is the longest run of tasks that come after this one.
        """
        return Slot(self, lanes, priority, depth, chain, on_wait)

    def hold(self, reason: str | None) -> None:
        """While there is a reason, a new agent is admitted only when no other is at work."""
        self._lanes.hold = reason
        self._settle()

    def admit_all(self) -> None:
        """From now on let every new agent through, with no lane, so that it can see the pause and end."""
        self._lanes.wide_open = True
        self._settle()

    def _join(self, slot: "Slot", returning: bool) -> None:
        slot._ticket = self._lanes.join(slot._lanes, slot._priority, slot._depth, returning, slot._chain)
        self._slots[slot._ticket] = slot
        self._settle()

    def _leave(self, slot: "Slot") -> None:
        ticket, slot._ticket = slot._ticket, None
        if ticket:
            del self._slots[ticket]
            self._lanes.leave(ticket)
            self._settle()

    def _settle(self) -> None:
        # A place belongs to the slot from this moment, not from when its task wakes, so a cancellation
        # in between finds it and gives it back.
        news = []
        for ticket in self._lanes.admit():
            slot = self._slots[ticket]
            slot._lanes = ticket.lanes
            slot._go.set()
            news.append((slot, ""))
        news += [(self._slots[ticket], reason) for ticket, reason in self._lanes.reasons()]
        for slot, reason in news:
            slot._tell(reason)


class Slot:
    """One place in each of an agent's lanes, held for the length of an `async with`."""

    def __init__(
        self,
        admission: Admission,
        lanes: Sequence[str],
        priority: int,
        depth: int,
        chain: int,
        on_wait: Callable[[str], None],
    ) -> None:
        self._admission = admission
        self._lanes = lanes
        self._priority = priority
        self._depth = depth
        self._chain = chain
        self._on_wait = on_wait
        self._reason = ""
        self._ticket: Ticket | None = None
        self._go = asyncio.Event()  # Clear just while the ticket waits.
        self._entered = False
        self._blocks = 0

    async def __aenter__(self) -> Self:
        try:
            self._ask(returning=False)
            await self._go.wait()
        except BaseException:
            self._give_up()
            raise
        self._entered = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        self._entered = False
        self._give_up()

    @asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Lend the places to others, as a parent must while it waits for children.

        Of overlapping blocks only the last to end takes the places back. One that ends by an exception asks
        for them but does not wait: a caller that catches it and works on should await `reacquired` first.
        """
        self._blocks += 1
        try:
            self._give_up()
            self._tell("")
            yield
        finally:
            self._blocks -= 1
            if self._entered and not self._blocks:
                self._ask(returning=True)
        await self.reacquired()

    async def reacquired(self) -> None:
        """Wait while the slot is in the queue to get its places back."""
        await self._go.wait()

    def _ask(self, returning: bool) -> None:
        self._go.clear()
        self._admission._join(self, returning)

    def _give_up(self) -> None:
        self._go.set()
        self._admission._leave(self)

    def _tell(self, reason: str) -> None:
        if reason != self._reason:
            self._reason = reason
            self._on_wait(reason)
