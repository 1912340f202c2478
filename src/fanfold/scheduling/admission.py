"""Admission control: every agent acquires a `Slot` here before it works."""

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
        """`on_wait` gets any cause of a wait but the run's own limit, and "" when that cause is gone.

        `chain` is the length of the longest chain of tasks that depend on this one.
        """
        return Slot(self, lanes, priority, depth, chain, on_wait)

    def hold(self, reason: str | None) -> None:
        """While there is a reason, a new agent is admitted only when no other is at work."""
        self._lanes.hold = reason
        self._grant()

    def admit_all(self) -> None:
        """For a pause: admit every new agent, with no lane, so that it sees the pause and ends."""
        self._lanes.admits_all = True
        self._grant()

    def _join(self, slot: "Slot", returning: bool) -> None:
        slot._ticket = self._lanes.join(slot._lanes, slot._priority, slot._depth, returning, slot._chain)
        self._slots[slot._ticket] = slot
        self._grant()

    def _leave(self, slot: "Slot") -> None:
        ticket, slot._ticket = slot._ticket, None
        if ticket:
            del self._slots[ticket]
            self._lanes.leave(ticket)
            self._grant()

    def _grant(self) -> None:
        # A place belongs to the slot from this moment, not from when its task wakes, so a cancellation
        # in between finds it and gives it back.
        updates = []
        for ticket in self._lanes.admit():
            slot = self._slots[ticket]
            slot._lanes = ticket.lanes
            slot._granted.set()
            updates.append((slot, ""))
        updates += [(self._slots[ticket], reason) for ticket, reason in self._lanes.reasons()]
        for slot, reason in updates:
            slot._report_wait(reason)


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
        self._granted = asyncio.Event()  # Clear only while the ticket is queued.
        self._entered = False
        self._blocks = 0

    async def __aenter__(self) -> Self:
        try:
            self._request(returning=False)
            await self._granted.wait()
        except BaseException:
            self._release()
            raise
        self._entered = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        self._entered = False
        self._release()

    @asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Release the places for the block, as a parent must while it waits for children.

        If blocks overlap, the last to end reacquires them. A block that raises queues for them but does
        not wait: a caller that catches the exception and continues should await `reacquired` first.
        """
        self._blocks += 1
        try:
            self.release()
            yield
        finally:
            self._blocks -= 1
            if self._entered and not self._blocks:
                self._request(returning=True)
        await self.reacquired()

    def release(self) -> None:
        """Release the places until `reacquired` is awaited, which it may never be."""
        self._release()
        self._report_wait("")

    async def reacquired(self) -> None:
        """Wait until the slot has its places back."""
        if self._entered and not (self._ticket or self._blocks):
            self._request(returning=True)
        await self._granted.wait()

    def _request(self, returning: bool) -> None:
        self._granted.clear()
        self._admission._join(self, returning)

    def _release(self) -> None:
        self._granted.set()
        self._admission._leave(self)

    def _report_wait(self, reason: str) -> None:
        if reason != self._reason:
            self._reason = reason
            self._on_wait(reason)
