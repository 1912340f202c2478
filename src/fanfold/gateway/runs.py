"""Opening the gateway's runs, which share its daily budget."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Emit, Event, RunOpened, Spent
from fanfold.core.values import Reason, Usage
from fanfold.fleet import Coordinator, Fleet, coordinator_of, state_of
from fanfold.flows.source import Work
from fanfold.gateway.limits import DailyBudget
from fanfold.gateway.store import Store
from fanfold.runs.runner import fleet_for
from fanfold.store.runs import RunFolder

# A run keeps all its agents in memory, and cannot be cleaned while it is open.
SHARED_RUN_TURNS = 1_000
SHARED_RUN_SECONDS = 3_600
_log = logging.getLogger(__name__)


def stored_run(run: str | None) -> RunFolder | None:
    """None if it was refused, was cleaned, or never got as far as its first record. Blocks."""
    folder = RunFolder.of(run or "-")
    return folder if (folder.path / "summary.json").exists() else None


class Runs:
    def __init__(self, folder: Path, daily_budget: DailyBudget) -> None:
        self.folder = folder
        self._daily_budget = daily_budget
        self.listeners: dict[str, Emit] = {}
        """By the id of the agent whose events each wants."""

    @asynccontextmanager
    async def open(
        self, work: Work, named: Callable[[str], None], resume: str | None = None
    ) -> AsyncIterator[Fleet]:
        """`named` is told the run's id before anything is spent."""
        counted = Usage()

        def note(event: Event) -> None:
            nonlocal counted
            if isinstance(event, RunOpened | Spent):
                total = state_of(fleet).total
                before, counted = counted, Usage(total.usage.tokens, 0, total.known_cost)
                if isinstance(event, RunOpened):
                    return named(event.run)
                cost = total.known_cost - (before.cost_usd or 0)
                return self._daily_budget.add(Usage(counted.tokens - before.tokens, 0, cost))
            listener = self.listeners.get(getattr(event, "agent", ""))
            return listener(event) if listener else None

        fleet = fleet_for(replace(work, options={**work.options, "folder": self.folder}), note, resume=resume)
        async with fleet:
            coordinator_of(fleet).run.limits.share(self._daily_budget.today)
            yield fleet


@dataclass(slots=True)
class _OpenRun:
    coordinator: Coordinator
    until: float = field(default_factory=lambda: time.monotonic() + SHARED_RUN_SECONDS)
    turns: int = 0
    left: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def admits(self) -> bool:
        state = self.coordinator.run.state
        full = len(state.agents) + self.turns >= SHARED_RUN_TURNS or time.monotonic() >= self.until
        return not (full or state.stopping or state.pausing)


class SharedRun:
    """The run that all conversations take their turns in. A new one follows when it is old or has paused."""

    def __init__(self, runs: Runs, work: Work, store: Store, tasks: asyncio.TaskGroup) -> None:
        self._runs = runs
        self._work = work
        self._store = store
        self._tasks = tasks
        self._open_run: asyncio.Future[_OpenRun | FanfoldError] | None = None

    async def load(self) -> None:
        """Close the shared runs that a killed gateway left open, so that they do not look resumable."""
        for run in await self._store.all("hall", str):
            if folder := await in_thread(stored_run, run):
                with suppress(FanfoldError):
                    await in_thread(folder.close, "stopped", Reason("stopped", "the gateway was killed"))
            self._store.drop("hall", run)

    @asynccontextmanager
    async def join(self) -> AsyncIterator[Coordinator]:
        while True:
            if not (opening := self._open_run):
                opening = self._open_run = asyncio.get_running_loop().create_future()
                self._tasks.create_task(self._hold(opening))
            open_run = await asyncio.shield(opening)
            if isinstance(open_run, _OpenRun) and open_run.admits:
                break
            self._open_run = None if self._open_run is opening else self._open_run
            if isinstance(open_run, FanfoldError):
                raise open_run
            open_run.left.set()
        open_run.turns += 1
        try:
            yield open_run.coordinator
        finally:
            open_run.turns -= 1
            open_run.left.set()

    async def _hold(self, opened: asyncio.Future[_OpenRun | FanfoldError]) -> None:
        try:
            async with self._runs.open(self._work, lambda run: self._store.put("hall", run, "")) as fleet:
                opened.set_result(open_run := _OpenRun(coordinator_of(fleet)))
                # When the gateway ends, each turn stops its own agent, and an idle run is simply done.
                with suppress(asyncio.CancelledError):
                    while open_run.admits or open_run.turns:
                        open_run.left.clear()
                        with suppress(TimeoutError):
                            async with asyncio.timeout(1):  # `fanfold stop` tells only the run.
                                await open_run.left.wait()
            self._store.drop("hall", state_of(fleet).run)
        except (FanfoldError, OSError) as error:
            _log.warning("%s", error)
            if not opened.done():
                opened.set_result(
                    error if isinstance(error, FanfoldError) else FanfoldError("system", str(error))
                )
