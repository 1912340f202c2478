"""What a project's requests are measured against: the user's own settings, and the run's confinement."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.core.role import LADDER
from fanfold.core.settings import Settings
from fanfold.core.task import Task
from fanfold.roles import catalog
from fanfold.store.home import project_of


def is_unconfined(level: str | None) -> bool:
    return level in LADDER[: LADDER.index("sandbox")]


@dataclass
class Baseline:
    folder: Path
    own: Settings
    """What the user has set."""
    run: Settings
    """What the run would have, the project's keys included."""
    tasks: Sequence[Task] = ()

    @cached_property
    def project(self) -> Path:
        return project_of(self.folder)

    @cached_property
    def roles(self) -> catalog.Catalog:
        return catalog.load(self.folder, self.run.roles, self.run.agents)

    def resolved(self, path: str) -> Path:
        """A path from a setting, resolved as the sandbox resolves it."""
        return Path(os.path.realpath(self.folder / os.path.expanduser(path)))  # noqa: PTH111 (Path's raises)

    def is_unconfined_role(self, name: str | None) -> bool:
        """A role can lift the sandbox only if the run sets no isolation."""
        try:
            return not self.run.isolation and is_unconfined(self.roles.find(name).isolation)
        except UsageError:  # The run reports a bad role later.
            return False

    @cached_property
    def unconfined_by_default(self) -> bool:
        """Whether a task that names no isolation may run outside the sandbox."""
        if self.run.isolation:
            return is_unconfined(self.run.isolation)
        names = {self.run.role, *(each.role for each in self.run.routes), *(each.role for each in self.tasks)}
        if any(map(self.is_unconfined_role, names)):
            return True
        if self.run.cluster:
            return False
        with ThreadPoolExecutor(1) as thread:  # The caller may have an event loop of its own.
            return is_unconfined(thread.submit(asyncio.run, _default_isolation(self.folder)).result())

    @cached_property
    def unconfined(self) -> bool:
        """Whether any command of the run may run outside the sandbox."""
        return any(is_unconfined(task.isolation) for task in self.tasks) or self.unconfined_by_default


async def _default_isolation(folder: Path) -> str:
    """The default isolation level, which is weaker on a machine with no sandbox."""
    from fanfold.executor.isolations import Isolations, options_from  # Slow to import, and seldom needed.

    isolations = Isolations(options_from(Settings(), folder))
    try:
        return (await isolations.confinement(None)).level
    finally:
        await isolations.aclose()
