"""Running one attempt under its watchdog, and snapshotting its tree afterwards."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.events import AttemptStarted, Emit, Noticed, Snapshotted
from fanfold.core.protocols import Outcome, Place
from fanfold.core.refs import Refs
from fanfold.executor.tree_lease import TreeLease, Trees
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
            if self.started.moved:
                await lease.locked(lease.tree.mark_unmerged, self.started.conflicts, self.started.moved)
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


def rescue_snapshots(trees: Trees, names: Refs, attempts: list[AttemptStarted]) -> list[Snapshotted]:
    """The snapshots of attempts that a crash cut off. Blocks.

    Work that is still only in its tree is left out, since a missing ref would read as no change.
    """
    trees.pool.rescue()
    unsaved = {
        started.agent
        for started in attempts
        if trees.pool.has_unsaved_work(Path(started.folder), names.attempt(started.agent, started.number))
    }
    refs = trees.repo.refs(names.prefix)
    found = []
    for started in attempts:
        if started.start and started.agent not in unsaved:
            commit = refs.get(names.attempt(started.agent, started.number), started.carried)
            files = trees.repo.changes(started.start, commit) if commit else ()
            conflicts = open_conflicts(trees.repo, started, commit)
            found.append(Snapshotted(started.agent, started.start, commit, files, conflicts))
    return found
