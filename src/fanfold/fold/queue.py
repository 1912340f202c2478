"""The merge queue: waiting changes join the tip together, if the combined tree passes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.events import Emit, Landed, Rewound
from fanfold.core.refs import Refs
from fanfold.core.regressions import NONE, mended
from fanfold.core.state import RunState
from fanfold.core.text import listing
from fanfold.executor.checks import Checker, tested_event
from fanfold.executor.commands import CommandResult
from fanfold.fold.batch import Batch, Change
from fanfold.fold.bisection import bisect
from fanfold.fold.found_tests import put_back
from fanfold.fold.lost_tests import Doubt
from fanfold.fold.result_branch import ResultBranch
from fanfold.trees.git import shown
from fanfold.trees.repository import Repository

MOST_IN_A_BATCH = 64
_WAIT_FACTOR = 8
"""A batch waits for expected changes at most this many times as long as the last combined check took."""


@dataclass(frozen=True, slots=True)
class Conflict:
    files: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class MendsNothing:
    ran: CommandResult


Refusal = Conflict | CommandResult | Doubt | MendsNothing


@dataclass(eq=False, slots=True)
class _Entry:
    change: Change
    stacked: str = ""
    """The tip, with the batch up to and including this change."""
    suspect: bool = False
    """It was in a batch that failed, and no change has been blamed for that."""
    refusal: Refusal | None = None
    gone: bool = False
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class MergeQueue:
    """The journal records what has landed, and refs only mirror it, so a crash cannot land a change twice.

    The queue has no asyncio task of its own. The `land` call of the first waiting change works for all.
    """

    def __init__(
        self, repo: Repository, state: RunState, emit: Emit, flush: Callable[[], Awaitable[None]]
    ) -> None:
        self._repo = repo
        self._state = state
        self._emit = emit
        self._flush = flush
        self._refs = Refs(state.run)
        self._branch = ResultBranch(repo, state, emit)
        self._waiting: list[_Entry] = []
        self._expected = 0
        self._check_seconds = 0.0

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Marks a change as expected while its own checks run. They use the cores, so waiting is cheap."""
        self._expected += 1
        try:
            yield
        finally:
            self._expected -= 1
            self._wake_first()

    async def land(self, change: Change) -> Refusal | None:
        """Land `change`, or return what its author has to repair."""
        self._waiting.append(entry := _Entry(change, suspect=change.suspect))
        self._wake_first()
        try:
            while not entry.gone:
                if entry is self._waiting[0]:
                    await self._step(entry)
                else:
                    entry.wake.clear()
                    await entry.wake.wait()
        finally:
            self._leave(entry)
        return entry.refusal

    async def rewind(self, landings: int) -> str:
        """Take back every landing after the first `landings`. Returns the ref that keeps the old tip."""
        while landings and not self._state.landings[landings - 1].checked:
            landings -= 1
        tip = str(self._state.tip)
        kept = self._refs.private(f"old-tips/{tip[:12]}")
        await in_thread(self._repo.pin, {kept: tip})
        self._emit(Rewound(landings))
        await self._flush()
        await self._branch.point_at(None)
        return kept

    async def publish(self) -> None:
        """Bring the branch up to the tip, unless the tip has yet to pass the run's check."""
        if not self._state.deferred_check:
            await self._branch.point_at(self._state.tip if self._state.landings else None)

    async def publish_if_passing(self, checker: Checker, *, excused: bool, edits_tests: bool) -> str | None:
        """Run the deferred check on the final tree, and say why if it fails.

        Unless `excused`, it must also pass with the base's tests, since no single landing could show that.
        """
        base, tip, checks = str(self._state.opened.base), str(self._state.tip), self._state.combined_check
        if failed := await checker.check(tip, checks):
            return f"the combined work fails the check: {failed.describe(2_000)}"
        put = (
            None
            if excused
            else await in_thread(lambda: put_back(self._repo, base, tip, checks, keep_tests=edits_tests))
        )
        if put and put.commit:
            await in_thread(self._repo.pin, {self._refs.private("tried"): put.commit})
            if failed := await checker.check(put.commit, [str(self._state.deferred_check)]):
                edited = listing([shown(path) for path in (*put.tests, *put.settings)])
                way = "" if put.settings else "If they are meant, resume with --edits-tests. "
                without = failed.describe(2_000)
                return (
                    f"the combined work passes only with its edits to {edited}. {way}Without them: {without}"
                )
        await finish(self._branch.point_at(tip))
        return None

    async def _step(self, first: _Entry) -> None:
        """Check a batch. Land as much of it as is sound, and turn away the change after that."""
        await self._wait_for_more(first)
        if not (entries := await self._stack_batch(first)):
            return
        batch = Batch(self._repo, self._state, [e.change for e in entries], [e.stacked for e in entries])
        suspect = any(entry.suspect for entry in entries)
        try:
            found = await bisect(batch, len(entries), suspect=suspect)
        except BaseException:  # The next batch is to know of a failure that this one has seen.
            for entry in entries:
                entry.suspect |= batch.has_failed
            raise
        self._check_seconds = batch.seconds or self._check_seconds
        for entry in entries:
            entry.suspect = found.unexplained or entry.change.suspect
        sound = entries[: found.sound]
        refusal: Refusal | None = found.fault
        if sound and (useless := await self._mends_nothing(first)):
            sound, refusal = [], useless
        await finish(self._advance(sound, entries[len(sound)] if refusal else None, refusal))

    async def _mends_nothing(self, entry: _Entry) -> MendsNothing | None:
        if not (entry.change.must_mend and self._state.tolerates_failures):
            return None
        checker, check = entry.change.checker, self._state.opened.settings["check"]
        before, after = [await checker.result(str(each), check) for each in (self._state.tip, entry.stacked)]
        return None if mended(before.results or NONE, after.results or NONE) else MendsNothing(after)

    async def _wait_for_more(self, first: _Entry) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FACTOR * self._check_seconds):
                while (
                    self._expected
                    and len(self._waiting) < MOST_IN_A_BATCH
                    and not any(entry.change.urgent or entry.change.must_mend for entry in self._waiting)
                ):
                    first.wake.clear()
                    await first.wake.wait()

    async def _stack_batch(self, first: _Entry) -> list[_Entry]:
        """Stack waiting changes on the tip. One that conflicts with the batch waits, as that may yet fail."""
        batch: list[_Entry] = []
        onto = str(self._state.tip)
        seen: set[_Entry] = set()
        # The list changes during the awaits, and new arrivals join the batch.
        while entry := next((each for each in self._waiting[:MOST_IN_A_BATCH] if each not in seen), None):
            seen.add(entry)
            change = entry.change
            if not change.may_join(first.change):
                continue
            graft = await in_thread(self._repo.graft, change.commit, onto, change.message)
            if graft.conflicts and entry is first:
                entry.refusal = Conflict(graft.conflicts)
                self._leave(entry)
                return []
            if not graft.conflicts:
                already_there = graft.tree == await in_thread(self._repo.tree_of, onto)
                entry.stacked = onto = onto if already_there else graft.commit
                batch.append(entry)
        if self._state.combined_check or any(entry.change.check for entry in batch):
            await in_thread(self._repo.pin, {self._refs.private("candidate"): onto})
        return batch

    async def _advance(self, part: list[_Entry], refused: _Entry | None, refusal: Refusal | None) -> None:
        """Land `part` and turn `refused` away. Nobody leaves sooner, as that would start the next batch."""
        if part and not await self._record(part):
            return
        try:
            if part:
                await self._flush()
                await self.publish()
        finally:
            if refused:
                refused.refusal = refusal
            for entry in filter(None, [*part, refused]):
                self._leave(entry)

    async def _record(self, part: list[_Entry]) -> bool:
        """Make `part` the tip, unless a change was stopped meanwhile, since others are stacked on it."""
        tip, tested = part[-1].stacked, None
        if self._state.tolerates_failures:
            ran = await part[0].change.checker.result(tip, self._state.opened.settings["check"])
            tested = tested_event(tip, ran)
        await in_thread(self._repo.pin, {self._refs.private("tip"): tip})
        if any(entry.gone for entry in part):
            await in_thread(self._repo.pin, {self._refs.private("tip"): self._state.tip})
            return False
        if tested:
            self._emit(tested)
        for entry in part:
            self._emit(Landed(entry.change.agent, entry.stacked, entry.change.check, entry is part[-1]))
        return True

    def _leave(self, entry: _Entry) -> None:
        if not entry.gone:
            entry.gone = True
            entry.wake.set()
            self._waiting.remove(entry)
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].wake.set()
