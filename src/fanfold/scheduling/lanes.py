"""Who is admitted next. A state machine with no I/O and no clock.

Tickets that need the same lanes wait in one line, so a decision looks only at the front of each line and a
full lane holds up nobody who does not need it. There are about as many lines as roles, however many wait.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice

RUN = "run"
PATIENCE = 64  # How often the oldest ticket of a line is overtaken before it goes first.
FRONT = 32  # How many tickets of a line learn why they wait.


@dataclass(eq=False, slots=True)
class Ticket:
    """One request for a place in each of `lanes`."""

    lanes: tuple[str, ...]
    returning: bool
    number: int


@dataclass(slots=True)
class _Line:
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
        self.wide_open = False
        self._admitted: set[Ticket] = set()
        self._used: Counter[str] = Counter()
        self._lines: dict[tuple[tuple[str, ...], bool], _Line] = {}
        self._numbers = count()

    def join(
        self, lanes: Iterable[str], priority: int, depth: int, returning: bool, chain: int = 0
    ) -> Ticket:
        narrowest_first = sorted(set(lanes), key=lambda lane: (lane == RUN, lane[:5] != "role:", lane))
        ticket = Ticket(tuple(narrowest_first), returning, next(self._numbers))
        line = self._lines.setdefault((ticket.lanes, returning), _Line())
        line.by_age[ticket] = None
        heapq.heappush(line.by_rank, ((-priority, not returning, -depth, -chain, ticket.number), ticket))
        return ticket

    def leave(self, ticket: Ticket) -> None:
        """Give up the ticket's places, or its wait for them."""
        if ticket in self._admitted:
            self._admitted.remove(ticket)
            self._used.subtract(ticket.lanes)
        else:
            self._take_out(ticket)

    def admit(self) -> list[Ticket]:
        """Admit everyone who can go now. One who is let through a wide open gate has no lanes left."""
        admitted = []
        if self.wide_open:
            for ticket in [t for (_, back), line in self._lines.items() if not back for t in line.by_age]:
                self._take_out(ticket)
                ticket.lanes = ()
                admitted.append(ticket)
            self._admitted.update(admitted)
        while chosen := self._choose():
            self._take_out(chosen)
            self._admitted.add(chosen)
            self._used.update(chosen.lanes)
            self._count_overtaking(chosen)
            admitted.append(chosen)
        return admitted

    def reasons(self) -> Iterator[tuple[Ticket, str]]:
        """Why those at the front wait, where that is or just was more than the run's own limit."""
        for (lanes, returning), line in self._lines.items():
            before, line.reason = line.reason, self._reason(lanes, returning)
            if before or line.reason:
                yield from ((ticket, line.reason) for ticket in islice(line.by_age, FRONT))

    def _choose(self) -> Ticket | None:
        lines = self._moving_lines()
        kept: dict[str, int] = {}
        overdue = (line.oldest for line in lines if line.overtaken >= PATIENCE)
        for ticket in sorted(overdue, key=lambda ticket: ticket.number):
            if (full := self._first_full(ticket.lanes, kept)) is None:
                return ticket
            # Its lanes may never have room at the same moment, so it collects places, narrowest first.
            # Keeping one in every lane would idle a place in the run for as long as its role is busy.
            for lane in ticket.lanes[: ticket.lanes.index(full) + 1]:
                kept[lane] = kept.get(lane, 0) + 1
        ready = [line.best for line in lines if self._first_full(line.oldest.lanes, kept) is None]
        return min(ready)[1] if ready else None

    def _count_overtaking(self, admitted: Ticket) -> None:
        """To be overtaken is to see a later ticket take the very place that one waits for."""
        for line in self._moving_lines():
            oldest = line.oldest
            if oldest.number < admitted.number and self._first_full(oldest.lanes, {}) in admitted.lanes:
                line.overtaken += 1

    def _moving_lines(self) -> list[_Line]:
        return [line for (_, returning), line in self._lines.items() if not self._held_back(returning)]

    def _held_back(self, returning: bool) -> bool:
        return bool(self.hold and self._admitted and not returning)

    def _first_full(self, lanes: tuple[str, ...], kept: Mapping[str, int]) -> str | None:
        for lane in lanes:
            if lane in self._limits and self._used[lane] + kept.get(lane, 0) >= self._limits[lane]:
                return lane
        return None

    def _reason(self, lanes: tuple[str, ...], returning: bool) -> str:
        if self.hold and self._held_back(returning):
            return self.hold
        full = self._first_full(lanes, {})
        if full is None or full == RUN:
            return ""
        return f"{full.replace(':', ' ', 1)} is limited to {self._limits[full]}"

    def _take_out(self, ticket: Ticket) -> None:
        line = self._lines[ticket.lanes, ticket.returning]
        if ticket is line.oldest:
            # Each waits its own turn, or a long queue would fall due together and priorities would end.
            line.overtaken = 0
        del line.by_age[ticket]
        if not line.by_age:
            del self._lines[ticket.lanes, ticket.returning]
