"""A team's task board, folded from its events. It does no I/O, so every claim is atomic."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from fanfold.core import events as ev

LEAD = "lead"
FAILURES = 3
"""Consecutive failures after which a member is retired, and total failures after which a task fails."""


@dataclass(slots=True)
class Item:
    """A task on the shared list."""

    listed: ev.Listed
    owner: str | None
    status: Literal["pending", "claimed", "planned", "waiting", "done", "failed", "cancelled"] = "pending"
    """While `waiting`, its owner needs a reply to go on."""
    cleared: str | None = None
    """The teammate whose plan for it the lead has approved."""
    failed_by: list[str] = field(default_factory=list)
    refusals: int = 0
    reminded: bool = False
    """The lead has been reminded to answer its plan."""
    note: str = ""
    """Its last owner's final message, or the lead's comment on its plan."""

    @property
    def closed(self) -> bool:
        return self.status in ("done", "cancelled")


@dataclass(slots=True)
class Board:
    members: tuple[str, ...] = ()
    items: dict[str, Item] = field(default_factory=dict)
    turns: dict[str, ev.TurnBegan] = field(default_factory=dict)
    open: dict[str, ev.TurnBegan] = field(default_factory=dict)
    """By member. A turn is a lease on its task, and lasts as long as its agent."""
    failures: Counter[str] = field(default_factory=Counter)
    read: Counter[str] = field(default_factory=Counter)
    """The number of the last message delivered to each member."""
    news: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Notifications for each member's next turn."""
    asking: dict[str, bool] = field(default_factory=dict)
    """The members that have asked something in their latest turn, and whether each still needs the reply."""
    plans_await: bool = False
    decisions: dict[str, ev.Decided] = field(default_factory=dict)
    conclusion: str = ""

    def is_retired(self, member: str) -> bool:
        """A member that keeps failing, or that the user has stopped, gets no more turns."""
        return self.failures[member] >= FAILURES

    def ready(self, item: Item) -> bool:
        return item.status == "pending" and all(
            self.items[name].status == "done" for name in item.listed.after
        )

    def next_for(
        self, member: str, takers: Collection[str], programs: Collection[str] = (), *, has_mail: bool = False
    ) -> Item | None:
        """The next task for `member`: one that it owns, or else the one that has failed least.

        `takers` may take unowned tasks. A member that has failed a task is the last choice for it. `programs`
        do not take tasks written by a member, as they would run the prose as a command.
        """
        if member in self.open or self.is_retired(member):
            return None
        able = {taker for taker in takers if not self.is_retired(taker)}
        readers = able.difference(programs) if set(takers).difference(programs) else able
        free: Item | None = None
        for item in self.items.values():
            if item.owner == member and (self.ready(item) or (has_mail and item.status == "waiting")):
                return item
            if item.owner or (free and len(free.failed_by) <= len(item.failed_by)) or not self.ready(item):
                continue
            eligible = readers if item.listed.by else able
            if member in (eligible.difference(item.failed_by) or eligible):
                free = item
        return free

    def with_dependants(self, name: str) -> list[str]:
        """A task is listed after its prerequisites, so one pass finds them all."""
        found = {name: None}
        for other, item in self.items.items():
            if not item.closed and any(each in found for each in item.listed.after):
                found[other] = None
        return list(found)

    def apply(self, event: ev.TeamEvent) -> None:
        match event:
            case ev.Formed():  # A resume retries what had failed, as it does any task.
                self.members, self.failures = event.members, Counter()
                self.open = {member: turn for member, turn in self.open.items() if member in event.members}
                claimed = {turn.task for turn in self.open.values()}
                for name, item in self.items.items():
                    gone = item.owner not in (None, *event.members)
                    if not item.closed and name not in claimed and (gone or item.status == "failed"):
                        self.items[name] = Item(item.listed, None, note=item.note)
                self.plans_await = any(item.status == "planned" for item in self.items.values())
            case ev.Listed():
                self.items[event.task] = Item(event, event.owner)
            case ev.Reserved():
                self.items[event.task].owner = event.owner
            case ev.TurnBegan():
                self.turns[event.turn] = self.open[event.member] = event
                self.news.pop(event.member, None)
                self.asking.pop(event.member, None)
                self.plans_await &= event.member != LEAD
                if event.task:
                    self.items[event.task].status, self.items[event.task].owner = "claimed", event.member
            case ev.TurnEnded():
                self._end(self.turns[event.turn], event)
            case ev.Handed():
                self.read[event.member] = event.letter
                if event.member in self.asking:
                    self.asking[event.member] = False
                for item in self.items.values():
                    if item.status == "waiting" and item.owner == event.member:
                        item.status = "pending"
            case ev.Asked():
                self.asking[event.member] = event.needed or self.asking.get(event.member, False)
            case ev.Cancelled():
                for name in event.tasks:
                    self.items[name].status, self.items[name].owner = "cancelled", None
            case ev.Cleared():
                item = self.items[event.task]
                item.cleared, item.note = item.owner if event.approved else None, event.words
                item.reminded = False
                if not event.approved:
                    item.refusals += 1
                item.status = "failed" if item.refusals >= FAILURES else "pending"
            case ev.Decided():
                self.decisions[decision_key(event.what)] = event
                for member in set(self.members) - {event.by}:
                    self.news[member].append(f"{event.by} has recorded a decision: {event.what}")

    def _end(self, turn: ev.TurnBegan, end: ev.TurnEnded) -> None:
        member = turn.member
        if self.open.get(member) is turn:
            del self.open[member]
        if end.dismissed:
            self.failures[member] = FAILURES
        else:
            self.failures[member] = 0 if end.ok else self.failures[member] + 1
        self.news[member] += end.unread
        if turn.task:
            self._release(self.items[turn.task], turn, end)
        elif member == LEAD and end.ok:
            self.conclusion = end.words
            self._remind()
        elif member == LEAD:
            self.news[LEAD].append(f"Your last turn failed: {end.words}")
        if self.is_retired(member):
            why = "was stopped by the user" if end.dismissed else f"has failed {FAILURES} times in a row"
            self.news[LEAD].append(f"{member} {why}, and is set aside.")
            for item in self.items.values():
                if item.owner == member and item.status in ("pending", "planned", "waiting"):
                    item.owner, item.status = None, "pending"

    def _remind(self) -> None:
        """Remind the lead, once, of each plan that it has seen and not answered."""
        if self.plans_await:  # It is due another turn anyway.
            return
        for name, item in self.items.items():
            if item.status == "planned" and not item.reminded:
                item.reminded = self.plans_await = True
                self.news[LEAD].append(f"{name} still needs your ApprovePlan. Words do not approve it.")

    def _release(self, item: Item, turn: ev.TurnBegan, end: ev.TurnEnded) -> None:
        quoted = f"(agent://{turn.turn}) " + "\n> ".join(["says:", *end.words.splitlines()])
        item.note = end.words
        if end.ok and turn.kind == "plan":
            item.status, self.plans_await = "planned", True
            self.news[LEAD].append(f"{turn.task} needs your ApprovePlan. {turn.member} {quoted}")
        elif end.ok and turn.member in self.asking and (end.idle or self.asking[turn.member]):
            item.status = "pending" if end.unread else "waiting"
            self.news[LEAD].append(f"{turn.task} is not done, and waits for a reply. {turn.member} {quoted}")
        elif end.ok:
            item.status, idle = "done", ", with no change" if end.idle else ""
            if end.idle:
                item.note += " (It changed nothing.)"
            self.news[LEAD].append(f"{turn.task} is done{idle}. {turn.member} {quoted}")
        else:
            item.failed_by.append(turn.member)
            item.owner, item.status = None, "failed" if len(item.failed_by) >= FAILURES else "pending"
            if item.status == "failed":
                self.news[LEAD].append(f"{turn.task} has failed {FAILURES} times: {end.words}")


def decision_key(what: str) -> str:
    """Two decisions are the same if they differ only in letter case, spacing or a closing mark."""
    return " ".join(what.casefold().split()).rstrip(".!")
