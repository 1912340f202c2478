"""Following a run from another process, through deaths and resumes. It all blocks."""

from fanfold.core.errors import UsageError
from fanfold.core.events import Event
from fanfold.core.state import RunState
from fanfold.store.journal import Follower
from fanfold.store.runs import RunFolder


class RunMonitor:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.going = True
        """Once this is false, all that the run does is done, its output file included."""
        self._follower = Follower(folder.journal)
        self._abandoned = False

    @property
    def state(self) -> RunState:
        return self._follower.state

    def refresh(self) -> list[Event]:
        """Bring `state` up to date, and return the events that are new."""
        self.going = self.folder.is_live()  # Asked first, so that a run which closes meanwhile is not dead.
        if not self.folder.path.exists():
            raise UsageError(
                "no_run", f"Run {self.folder.run} is gone: its preflight failed, or it was cleaned."
            )
        news = self._follower.read()
        if self._abandoned and news:  # The ends that were made up for it no longer hold.
            self._follower, self._abandoned = Follower(self.folder.journal), False
            self._follower.read()
        if self.state.status == "running" and not self.going:
            self.going = self.folder.is_live()
            if not self.going:
                self.state.abandon()
                self._abandoned = True
        return news
