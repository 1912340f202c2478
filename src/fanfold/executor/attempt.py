"""Running one attempt under its watchdog, and snapshotting its tree afterwards."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.events import AttemptStarted, Emit, Noticed, Snapshotted
from fanfold.core.protocols import Outcome, Place
from fanfold.executor.tree_lease import TreeLease
from fanfold.executor.watchdog import Watchdog
from fanfold.trees.repository import Repository


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    started: AttemptStarted
    work: Callable[[Place], Awaitable[Outcome]]
    watchdog: Watchdog
    emit: Emit
    answer: Callable[[Outcome], Awaitable[None]]
    """Stores the outcome. This comes before the snapshot, which a resume can redo at no cost."""

    async def read(self, where: AbstractAsyncContextManager[Place]) -> None:
        """Work in a place whose changes, if any, are dropped."""
        async with where as place:
            outcome = await self.watchdog.run(lambda: self.work(place))
            await finish(self.answer(outcome))

    async def write(
        self, lease: TreeLease, where: AbstractAsyncContextManager[Place], refs: Sequence[str], message: str
    ) -> None:
        """Work in an opened tree, and keep the result on `refs` however the worker ends."""
        try:
            await lease.locked(lease.tree.begin, refs, message, self.started.carried, self.started.ignored)
        except asyncio.CancelledError:
            await finish(self._snapshot(lease))
            raise
        try:
            await self.read(where)
        finally:
            await finish(self._snapshot(lease))

    async def _snapshot(self, lease: TreeLease) -> None:
        snapshot = await lease.locked(lease.tree.snapshot)
        for notice in snapshot.notices:
            self.emit(Noticed(notice, self.started.agent))
        conflicts = await in_thread(open_conflicts, lease.trees.repo, self.started, snapshot.commit)
        self.emit(
            Snapshotted(self.started.agent, self.started.start, snapshot.commit, snapshot.files, conflicts)
        )


def open_conflicts(repo: Repository, started: AttemptStarted, commit: str | None) -> tuple[str, ...]:
    """The conflicts that an attempt was given and has not resolved."""
    if not (commit and started.carried and started.conflicts):
        return ()
    if repo.tree_of(commit) == repo.tree_of(started.carried):
        return started.conflicts  # Some kinds leave no marker, such as a file changed here and deleted there.
    return repo.markers(commit, started.conflicts)
