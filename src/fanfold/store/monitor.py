"""Following a run's state from another process, across crashes and resumes."""

from fanfold.core.errors import UsageError
from fanfold.core.state import RunState
from fanfold.store.journal import Follower
from fanfold.store.runs import RunFolder


class RunMonitor:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.going = True
        """Once this is false, the run has written everything, including its `--output` file."""
        self._follower = Follower(folder.journal)
        self._abandoned = False

    @property
    def state(self) -> RunState:
        return self._follower.state

    def refresh(self) -> None:
        liveness = self.folder.liveness(self._read_status)
        self.going = liveness == "live"
        if liveness == "died":
            self.state.abandon()
            self._abandoned = True

    def _read_status(self) -> str:
        if not self.folder.path.exists():
            raise UsageError(
                "no_run", f"Run {self.folder.run} is gone: its preflight failed, or it was cleaned."
            )
        if self._follower.read() and self._abandoned:
            # The run has been resumed, so the ends that `abandon` gave its agents are wrong.
            self._follower, self._abandoned = Follower(self.folder.journal), False
            self._follower.catch_up()
        return self.state.status
