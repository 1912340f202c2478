"""The merge queue: waiting changes join the tip together, if the combined tree passes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.events import Emit, Landed, Rewound
from fanfold.core.refs import Refs
from fanfold.core.state import RunState
from fanfold.core.text import plural
from fanfold.core.values import CheckResult
from fanfold.executor.checks import Checker, OnResult
from fanfold.executor.commands import TIMED_OUT, CommandResult
from fanfold.fold.result_branch import ResultBranch
from fanfold.trees.repository import Repository

MOST_IN_A_BATCH = 64
_WAIT_FACTOR = 8
"""A batch waits for expected changes at most this many times as long as the last combined check took."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    agent: str
    commit: str
    message: str
    check: str | None
    checker: Checker
    """The author's checker, which may also run combined checks."""
    urgent: bool = False
    """Other tasks depend on it, so its batch does not wait for more changes."""
    on_result: OnResult = lambda *_: None
    on_turn: Callable[[str], None] = lambda _: None


@dataclass(frozen=True, slots=True)
class Conflict:
    files: tuple[str, ...]


@dataclass(eq=False, slots=True)
class _Entry:
    change: Change
    stacked: str = ""
    """The tip, with the batch up to and including this change."""
    refusal: Conflict | CommandResult | None = None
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
        self._batch: list[_Entry] = []
        """The first waiting changes, stacked on the tip."""
        self._failing = False
        """The batch as a whole is known to fail."""
        self._expected = 0
        self._check_seconds = 0.0

    @property
    def deferred(self) -> str | None:
        """The run's check, when the base may fail it and so only the final tree has to pass."""
        settings = self._state.opened.settings
        return settings.get("check") if settings.get("expect_failing") else None

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Marks a change as expected while its own checks run. They use the cores, so waiting is cheap."""
        self._expected += 1
        try:
            yield
        finally:
            self._expected -= 1
            self._wake_first()

    async def land(self, change: Change) -> Conflict | CommandResult | None:
        """Land `change`, or return what its author has to repair."""
        self._waiting.append(entry := _Entry(change))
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
        if not self.deferred:
            await self._branch.point_at(self._state.tip if self._state.landings else None)

    async def publish_if_passing(self, checker: Checker) -> CommandResult | None:
        """Run the deferred check on the final tree, and return it if it fails."""
        tip = str(self._state.tip)
        failed = await checker.check(tip, self._state.combined_check)
        if not failed:
            await finish(self._branch.point_at(tip))
        return failed

    async def _step(self, first: _Entry) -> None:
        """Check the batch, or the first half of one that fails. Land that part, or narrow the batch to it.

        A single change that has failed is thus checked once more, which retries a flaky check.
        """
        if not self._batch or any(entry.gone for entry in self._batch):
            await self._wait_for_more(first)
            await self._stack_batch(first)
        if not (batch := self._batch):
            return
        last_try = self._failing and len(batch) == 1
        part = batch[: max(len(batch) // 2, 1)] if self._failing else batch
        failed = await self._check(part)
        if not failed:
            await finish(self._advance(part))
        elif len(part) == 1 and (last_try or failed.exit_code == TIMED_OUT):
            first.refusal = failed
            self._batch = []
            self._leave(first)
        else:
            self._batch, self._failing = part, True

    async def _wait_for_more(self, first: _Entry) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FACTOR * self._check_seconds):
                while (
                    self._expected
                    and len(self._waiting) < MOST_IN_A_BATCH
                    and not any(entry.change.urgent for entry in self._waiting)
                ):
                    first.wake.clear()
                    await first.wake.wait()

    async def _stack_batch(self, first: _Entry) -> None:
        """Stack waiting changes on the tip. One that conflicts with the batch waits, as that may yet fail."""
        self._batch, self._failing = [], False
        batch: list[_Entry] = []
        onto = str(self._state.tip)
        seen: set[_Entry] = set()
        # The list changes during the awaits, and new arrivals join the batch.
        while entry := next((each for each in self._waiting[:MOST_IN_A_BATCH] if each not in seen), None):
            seen.add(entry)
            change = entry.change
            if change.checker.kind != first.change.checker.kind:
                continue
            graft = await in_thread(self._repo.graft, change.commit, onto, change.message)
            if graft.conflicts and entry is first:
                entry.refusal = Conflict(graft.conflicts)
                return self._leave(entry)
            if not graft.conflicts:
                already_there = graft.tree == await in_thread(self._repo.tree_of, onto)
                entry.stacked = onto = onto if already_there else graft.commit
                batch.append(entry)
        if self._checks(batch):
            await in_thread(self._repo.pin, {self._refs.private("candidate"): onto})
        self._batch = batch
        self._waiting.sort(key=lambda entry: entry not in batch)
        return None

    def _checks(self, part: list[_Entry]) -> list[str]:
        standing = [check for check in self._state.combined_check if check != self.deferred]
        return standing + [entry.change.check for entry in part if entry.change.check]

    async def _check(self, part: list[_Entry]) -> CommandResult | None:
        """Run the combined check. A failure is recorded for a change only if it was checked alone."""
        doing = "looking for what breaks a batch" if self._failing else "checking the merge"
        for entry in part:
            entry.change.on_turn(f"{doing}, with {plural(len(part) - 1, 'other')}" if part[1:] else doing)
        results: list[tuple[CheckResult, str]] = []
        checker = part[0].change.checker
        before = checker.checking_seconds
        failed = await checker.check(
            part[-1].stacked, self._checks(part), lambda *result: results.append(result), retry=False
        )
        self._check_seconds = checker.checking_seconds - before or self._check_seconds
        if not failed or len(part) == 1:
            for entry, result in product(part, results):
                if not entry.gone:
                    entry.change.on_result(*result)
        return failed

    async def _advance(self, part: list[_Entry]) -> None:
        tip = part[-1].stacked
        await in_thread(self._repo.pin, {self._refs.private("tip"): tip})
        if any(entry.gone for entry in part):  # A change was stopped, and others are stacked on it.
            await in_thread(self._repo.pin, {self._refs.private("tip"): self._state.tip})
            return
        for entry in part:
            self._emit(Landed(entry.change.agent, entry.stacked, entry.change.check, entry is part[-1]))
        self._batch = self._batch[len(part) :]
        try:
            await self._flush()
            await self.publish()
        finally:
            for entry in part:
                self._leave(entry)

    def _leave(self, entry: _Entry) -> None:
        if not entry.gone:
            entry.gone = True
            entry.wake.set()
            self._waiting.remove(entry)
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].wake.set()
