"""What the agents of an open run share."""

import asyncio
from collections.abc import Coroutine
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fanfold.core.events import Emit, Event, Noticed, Spawned
from fanfold.core.model import ToolSpec
from fanfold.core.names import Namer
from fanfold.core.rights import Rights
from fanfold.core.secrets import Redactor
from fanfold.core.settings import Settings
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import one_line
from fanfold.core.values import Reason
from fanfold.executor.plugins import described
from fanfold.executor.protocol import Executor, Placement
from fanfold.executor.tree_lease import Trees
from fanfold.fleet.spec import Spec
from fanfold.fleet.spending import Spending
from fanfold.fold.queue import MergeQueue
from fanfold.roles.catalog import Catalog
from fanfold.scheduling.admission import Admission
from fanfold.store.recorder import Recorder
from fanfold.store.words import ANIMALS
from fanfold.telemetry.alerts import Alerts

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent
    from fanfold.fleet.fleet import Fleet

T = TypeVar("T")
OPEN_FLEET: ContextVar["Fleet | None"] = ContextVar("fleet", default=None)
"""The fleet whose block the caller is in. An agent is in none: it starts others only through its link."""


class Run:
    def __init__(
        self,
        *,
        folder: Path,
        settings: Settings,
        state: RunState,
        recorder: Recorder,
        redact: Redactor,
        roles: Catalog,
        instructions: str,
        executor: Executor,
        workers: set[tuple[str, str | None]],
        listener: Emit,
        trees: Trees | None,
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.state = state
        self.recorder = recorder
        self.redact = redact
        self.roles = roles
        self.instructions = instructions
        """The project's AGENTS.md or CLAUDE.md."""
        self.lent: dict[Rights, list[ToolSpec]] = {}
        """The delegation tools as agents with these rights see them."""
        self.executor = executor
        self._workers = workers
        """Those that the user has been told of, each with its model."""
        self.trees = trees
        """None outside a repository, where only read-only tasks run."""
        lanes = {_lane(lane, roles): limit for lane, limit in settings.lanes.items()}
        self.admission = Admission({**lanes, "run": settings.jobs})
        self.spending = Spending(settings, state, self.emit, self.admission.open_wide)
        self.alarm = Alerts(recorder.folder.run, folder, settings.alert, self.emit)
        self.agents: dict[str, Agent] = {}
        """Those that this coordinator has started, by id."""
        self.exempt: set[str] = set()
        """Those that `max_agents` does not count: while it is only the default, any that has a duty."""
        self.formed: set[str] = set()
        """The teams that this coordinator has started."""
        self.writes = False
        self.stopped: Reason | None = None
        self.cut_short = False
        """The program that holds the run open has not reached its end, and will not."""
        self.failure: Reason | None = None
        """What went wrong in the run's own work."""
        self.own_work: asyncio.Task[Any] | None = None
        """A workflow, or the check of the base or of the final tree, while it runs."""
        self._listener = listener
        self._nicknames = Namer(agent.nickname for agent in state.history.values())
        if trees:
            trees.on_flaky = lambda check: self.notify_once(
                f"The check `{one_line(check, 60)}` is flaky: it failed and then passed on the same tree."
            )

    @cached_property
    def queue(self) -> MergeQueue:
        assert self.trees
        return MergeQueue(self.trees.repo, self.state, self.emit, self.recorder.flush)

    def emit(self, event: Event) -> None:
        if isinstance(event, Noticed):
            event = replace(event, text=self.redact(event.text))
        self.state.apply(event)
        self.recorder.event(event)
        self._listener(event)

    def notify_once(self, text: str) -> None:
        if all(notice.text != text for notice in self.state.notices):
            self.emit(Noticed(text))

    async def placement(self, spec: Spec) -> Placement:
        """Raises `UsageError` if it cannot run. What the run's first lines did not say of it is told now."""
        placement = await self.executor.placement(spec.requirements)
        new = (spec.worker, spec.model) not in self._workers and spec.duty != "record"
        using = f"Also using {described(spec.worker, spec.model, placement.terms)}." if new else None
        for text in filter(None, [spec.notice, using, *placement.notices]):
            self.notify_once(text)
        return placement

    def enrol(
        self, agent: str, spec: Spec, parent: str | None = None, start: str | None = None
    ) -> AgentState:
        known = self.state.history.get(agent)
        nickname = (
            known.nickname
            if known
            else self._nicknames.unique(ANIMALS[int(agent, 16) % len(ANIMALS)].title())
        )
        if spec.duty and "max_agents" not in self.settings.model_fields_set:
            self.exempt.add(agent)
        risk = spec.risk.level if spec.risk else None
        member = spec.seat.member if spec.seat else None
        self.writes |= spec.role.edits and not (parent or spec.read_only)
        self.emit(
            Spawned(
                agent,
                spec.name,
                spec.task.given(),
                parent,
                member or nickname,
                start,
                spec.duty,
                risk,
                member,
            )
        )
        return self.state.agents[agent]

    async def unless_stopped(self, work: Coroutine[None, None, T]) -> T | None:
        """Do the run's own work, which `fanfold stop` ends as it does an agent's."""
        self.own_work = asyncio.create_task(work)
        if self.stopped:
            self.own_work.cancel()
        try:
            result: T = await self.own_work
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self.cut_short = True
            return None
        return result

    async def all_ended(self) -> None:
        while going := [agent.task for agent in self.agents.values() if not agent.state.end]:
            await asyncio.wait(going)

    def stop(self, reason: Reason) -> None:
        """End every agent now. Each keeps its work as it goes."""
        if self.own_work and not self.stopped:
            self.own_work.cancel()
        self.stopped = self.stopped or reason
        for agent in self.agents.values():
            agent.stop(reason)


def _lane(given: str, roles: Catalog) -> str:
    """A role answers to several spellings, and its lane has one."""
    kind, _, name = given.partition(":")
    return f"role:{roles.find(name).name.lower()}" if kind == "role" else given
