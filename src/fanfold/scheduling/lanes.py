"""Which agent is admitted next. A state machine with no I/O and no clock.

Tickets that need the same lanes share a queue, so a decision looks only at the front of each queue, and a
full lane blocks only the tickets that need it. There are about as many queues as roles.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice

RUN = "run"
PATIENCE = 64  # How often the oldest ticket of a queue is overtaken before it goes first.
FRONT = 32  # How many tickets of a queue are told why they wait.


@dataclass(eq=False, slots=True)
class Ticket:
    """One request for a place in each of `lanes`."""

    lanes: tuple[str, ...]
    returning: bool
    """Its agent has released its places, and wants them back."""
    number: int


@dataclass(slots=True)
class _Queue:
    by_age: OrderedDict[Ticket, None] = field(default_factory=OrderedDict)
    by_rank: list[tuple[tuple[int, ...], Ticket]] = field(default_factory=list)
    overtaken: int = 0
    reason: str = ""

    @property
    def oldest(self) -> Ticket:
        return next(iter(self.by_age))

    @property
    def best(self) -> tuple[tuple[int, ...], Ticket]:
        while self.by_rank[0][1] not in self.by_age:  # A heap cannot drop a ticket when it leaves.
            heapq.heappop(self.by_rank)
        return self.by_rank[0]


class Lanes:
    """After any change, call `admit` and then `reasons`."""

    def __init__(self, limits: Mapping[str, int]) -> None:
        self._limits = dict(limits)
        self.hold: str | None = None
        self.admits_all = False
        self._admitted: set[Ticket] = set()
        self._used: Counter[str] = Counter()
        self._queues: dict[tuple[tuple[str, ...], bool], _Queue] = {}
        self._numbers = count()

    def join(
        self, lanes: Iterable[str], priority: int, depth: int, returning: bool, chain: int = 0
    ) -> Ticket:
        narrowest_first = sorted(set(lanes), key=lambda lane: (lane == RUN, lane[:5] != "role:", lane))
        ticket = Ticket(tuple(narrowest_first), returning, next(self._numbers))
        queue = self._queues.setdefault((ticket.lanes, returning), _Queue())
        queue.by_age[ticket] = None
        heapq.heappush(queue.by_rank, ((-priority, not returning, -depth, -chain, ticket.number), ticket))
        return ticket

    def leave(self, ticket: Ticket) -> None:
        """Give up the ticket's places, or its wait for them."""
        if ticket in self._admitted:
            self._admitted.remove(ticket)
            self._used.subtract(ticket.lanes)
        else:
            self._dequeue(ticket)

    def admit(self) -> list[Ticket]:
        """Admit every ticket that can go now. Under `admits_all`, new tickets are admitted with no lanes."""
        admitted = []
        if self.admits_all:
            for ticket in [
                t for (_, returning), queue in self._queues.items() if not returning for t in queue.by_age
            ]:
                self._dequeue(ticket)
                ticket.lanes = ()
                admitted.append(ticket)
            self._admitted.update(admitted)
        while chosen := self._choose():
            self._dequeue(chosen)
            self._admitted.add(chosen)
            self._used.update(chosen.lanes)
            self._count_overtaking(chosen)
            admitted.append(chosen)
        return admitted

    def reasons(self) -> Iterator[tuple[Ticket, str]]:
        """Why the first tickets of each queue wait, if the cause is, or just was, not the run's own limit."""
        for (lanes, returning), queue in self._queues.items():
            before, queue.reason = queue.reason, self._reason(lanes, returning)
            if before or queue.reason:
                yield from ((ticket, queue.reason) for ticket in islice(queue.by_age, FRONT))

    def _choose(self) -> Ticket | None:
        queues = self._eligible_queues()
        reserved: dict[str, int] = {}
        overdue = (queue.oldest for queue in queues if queue.overtaken >= PATIENCE)
        for ticket in sorted(overdue, key=lambda ticket: ticket.number):
            if (full := self._first_full(ticket.lanes, reserved)) is None:
                return ticket
            # Its lanes may never have room at the same moment, so it reserves places, narrowest first.
            # Reserving one in every lane would idle a place in the run for as long as its role is busy.
            for lane in ticket.lanes[: ticket.lanes.index(full) + 1]:
                reserved[lane] = reserved.get(lane, 0) + 1
        ready = [queue.best for queue in queues if self._first_full(queue.oldest.lanes, reserved) is None]
        return min(ready)[1] if ready else None

    def _count_overtaking(self, admitted: Ticket) -> None:
        """A ticket is overtaken when a later one is admitted to the lane that it waits for."""
        for queue in self._eligible_queues():
            oldest = queue.oldest
            if oldest.number < admitted.number and self._first_full(oldest.lanes, {}) in admitted.lanes:
                queue.overtaken += 1

    def _eligible_queues(self) -> list[_Queue]:
        return [queue for (_, returning), queue in self._queues.items() if not self._held_back(returning)]

    def _held_back(self, returning: bool) -> bool:
        return bool(self.hold and self._admitted and not returning)

    def _first_full(self, lanes: tuple[str, ...], reserved: Mapping[str, int]) -> str | None:
        for lane in lanes:
            if lane in self._limits and self._used[lane] + reserved.get(lane, 0) >= self._limits[lane]:
                return lane
        return None

    def _reason(self, lanes: tuple[str, ...], returning: bool) -> str:
        if self.hold and self._held_back(returning):
            return self.hold
        full = self._first_full(lanes, {})
        if full is None or full == RUN:
            return ""
        return f"{full.replace(':', ' ', 1)} is limited to {self._limits[full]}"

    def _dequeue(self, ticket: Ticket) -> None:
        queue = self._queues[ticket.lanes, ticket.returning]
        if ticket is queue.oldest:
            # Count afresh for the next, or a long queue would be overdue at once and defeat priorities.
            queue.overtaken = 0
        del queue.by_age[ticket]
        if not queue.by_age:
            del self._queues[ticket.lanes, ticket.returning]
