"""What a resume mends before any agent goes on. It only restores facts: agents start the usual way."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.events import AttemptStarted, Noticed, Snapshotted
from fanfold.core.refs import Refs
from fanfold.core.state import AgentState
from fanfold.core.text import listing
from fanfold.executor.attempt import open_conflicts
from fanfold.executor.tree_lease import Trees
from fanfold.fleet.run import Run
from fanfold.trees.repository import Repository

_LOCK_SECONDS = 5  # Far longer than a live git holds the lock of a ref.


def clear_ref_locks(repo: Repository, run: str) -> None:
    """Git leaves these if it is killed along with the coordinator, and never removes them. Blocks."""
    folder = repo.common_dir
    branches = (folder / f"refs/heads/fanfold{joint}{run}.lock" for joint in "/-")
    for lock in (*(folder / Refs(run).prefix).rglob("*.lock"), *branches):
        with suppress(FileNotFoundError, NotADirectoryError):
            while 0 <= time.time() - lock.stat().st_mtime < _LOCK_SECONDS:
                time.sleep(0.05)
            lock.unlink()


async def record_snapshots(run: Run, agents: Iterable[AgentState]) -> None:
    """Record the work of attempts that ended with no snapshot, as when the coordinator died."""
    attempts = [agent.attempt for agent in agents if agent.attempt and not agent.work]
    if run.trees:
        for snapshot in await in_thread(_rescued, run.trees, Refs(run.state.run), attempts):
            run.emit(snapshot)


def _rescued(trees: Trees, names: Refs, attempts: list[AttemptStarted]) -> list[Snapshotted]:
    """Work that is still only in its tree is left out: a missing ref would read as no change."""
    trees.pool.rescue()
    owed = {
        started.agent
        for started in attempts
        if trees.pool.has_unsaved_work(Path(started.folder), names.attempt(started.agent, started.number))
    }
    refs = trees.repo.refs(names.prefix)
    found = []
    for started in attempts:
        if started.start and started.agent not in owed:
            commit = refs.get(names.attempt(started.agent, started.number), started.carried)
            files = trees.repo.changes(started.start, commit) if commit else ()
            conflicts = open_conflicts(trees.repo, started, commit)
            found.append(Snapshotted(started.agent, started.start, commit, files, conflicts))
    return found


async def rebuild(run: Run, standing: Collection[str], why: str | None = None) -> Noticed | None:
    """Take back the first landing that is not among `standing`, and all that were built on it.

    The agents behind those are not paid for again: their commits go through the merge queue anew.
    """
    landings = run.state.landings
    kept = sum(1 for _ in takewhile(lambda landing: landing.agent in standing, landings))
    if kept == len(landings):
        return None
    gone = [run.state.history[landing.agent].name for landing in landings if landing.agent not in standing]
    why = why or f"Edited or removed since they landed: {listing(gone, 10)}"
    text = f"{why}. The branch is being rebuilt; its old tip is on {await run.queue.rewind(kept)}."
    return Noticed(text + (" What you have applied stays in your checkout." if run.state.applied else ""))
