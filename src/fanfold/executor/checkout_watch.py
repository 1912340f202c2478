"""Detecting changes to the user's checkout during a run whose isolation lets agents write there."""

from contextlib import suppress

from fanfold.core.text import listing
from fanfold.trees import checkout
from fanfold.trees.repository import Repository


class CheckoutWatch:
    """It sees HEAD and every file that git does not ignore. Its methods block."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._before = self._state()

    def notice(self) -> str | None:
        now = self._state()
        changed = sorted(name for name in now | self._before if now.get(name) != self._before.get(name))
        if not changed:
            return None
        return (
            f"Your checkout changed during the run: {listing(changed, 10)}. "
            "If that was not you, an agent or a check wrote there."
        )

    def _state(self) -> dict[str, object]:
        seen: dict[str, object] = {"HEAD": (self._repo.head(), self._repo.branch())}
        for name in checkout.dirty_files(self._repo):
            seen[name] = "gone"
            with suppress(OSError):
                status = (self._repo.root / name).lstat()
                seen[name] = (status.st_size, status.st_mtime_ns, status.st_mode)
        return seen
