"""The result branch, which shows the user a tip that has passed."""

import time
from contextlib import suppress
from itertools import count

from fanfold.core.cancellation import in_thread
from fanfold.core.events import Emit, Noticed, Published
from fanfold.core.refs import Refs
from fanfold.core.state import RunState
from fanfold.trees.git import GitError
from fanfold.trees.repository import Repository

_LOCK_SECONDS = 5  # Far longer than a live git holds the lock of a ref.


class ResultBranch:
    """If it is checked out, or the user's commits on it would be lost, a new one is started."""

    def __init__(self, repo: Repository, state: RunState, emit: Emit) -> None:
        self._repo = repo
        self._state = state
        self._emit = emit

    async def point_at(self, commit: str | None) -> None:
        old = self._state.published
        if commit == old.commit:
            return
        branch, left = await in_thread(self._move, old, commit)
        if left:
            goes_on = f" The result goes on in {branch}." if branch else ""
            self._emit(Noticed(f"{left} is checked out or has your commits, so it stays as it is.{goes_on}"))
        self._emit(Published(branch, commit))

    def _move(self, old: Published, commit: str | None) -> tuple[str | None, str | None]:
        """The branch that now points at `commit`, and the earlier one if that had to be left."""
        # `commit` counts as ours too: a coordinator may have died after moving the branch, before the event.
        ours = (None, old.commit, commit)
        now = self._repo.values_of([ref := f"refs/heads/{old.branch}"])[ref] if old.branch else None
        if old.branch and (now in ours or (now and commit and self._repo.is_ancestor(now, commit))):
            try:
                if commit is None:
                    self._repo.unpublish(old.branch)
                    return None, None
                return self._repo.publish(old.branch[len("fanfold/") :], commit), None
            except GitError as error:
                if error.code != "branch_in_use":
                    raise
        return (self._start(commit) if commit else None), old.branch

    def _start(self, commit: str) -> str:
        names = (self._state.run + (f"-{number}" if number > 1 else "") for number in count(1))
        while True:
            name = next(names)
            found = {self._repo.resolve(f"refs/heads/fanfold{joint}{name}") for joint in "/-"}
            if found <= {None, commit}:
                try:
                    return self._repo.publish(name, commit)
                except GitError as error:
                    if error.code != "branch_in_use":
                        raise


def clear_ref_locks(repo: Repository, run: str) -> None:
    """Remove the locks on a run's branch and refs that git leaves if it is killed with the run. Blocks."""
    folder = repo.common_dir
    branches = (folder / f"refs/heads/fanfold{joint}{run}.lock" for joint in "/-")
    for lock in (*(folder / Refs(run).prefix).rglob("*.lock"), *branches):
        with suppress(FileNotFoundError, NotADirectoryError):
            while 0 <= time.time() - lock.stat().st_mtime < _LOCK_SECONDS:
                time.sleep(0.05)
            lock.unlink()
