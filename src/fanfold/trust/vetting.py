"""The trust checks that every run must pass, however it is started."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fanfold.core.settings import Settings
from fanfold.core.task import Task
from fanfold.core.text import listing
from fanfold.roles.catalog import Catalog
from fanfold.trust.paths import named_paths, path_requests
from fanfold.trust.record import Request, Trust
from fanfold.trust.roles import role_requests
from fanfold.trust.user_baseline import Baseline, is_unconfined


class VettedProject:
    """Raises `UsageError` when made, if the project's roles or the paths in its build files lack trust.

    A `resumed` run is not refused for an untrusted path. The path stays hidden from it.
    """

    def __init__(
        self, folder: Path, settings: Settings, roles: Catalog, tasks: Sequence[Task], resumed: str | None
    ) -> None:
        self.trust = Trust(folder, resumed)
        baseline = Baseline(folder, settings, settings, tasks)
        baseline.roles = roles
        self._of_roles = list(role_requests(roles, baseline))
        paths = named_paths(baseline)
        asked = path_requests(paths, baseline)
        hidden = {path: request for path, request in asked.items() if not self.trust.covers(request)}
        self.trust.require([*self._of_roles, *([] if resumed else hidden.values())])
        names = listing([request.value for request in hidden.values() if request.needed])
        self.notice = (
            names and f"The project now names {names}, which stays hidden. To allow it: fanfold trust"
        )
        added = [str(path) for path in paths if path not in hidden and str(path) not in settings.allow_read]
        readable = {"allow_read": (*settings.allow_read, *added)} if added else {}
        self.settings = settings.model_copy(update=readable)
        """The run's settings, with the permitted build paths added to `allow_read`."""

    def vet_isolation(self, level: str | None, more: Sequence[Request]) -> None:
        """For a task that a program adds later. With no sandbox, the project's commands need trust too."""
        if is_unconfined(level):
            self.trust.require(replace(request, needed=True) for request in (*more, *self._of_roles))
