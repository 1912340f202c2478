"""The owner of a run's live agents. Every agent is started here, whoever asks for it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from fanfold.core.codes import Code
from fanfold.core.errors import UsageError
from fanfold.core.events import Approved, CutShort, Ended, Spawned, Stopping
from fanfold.core.graph import chains
from fanfold.core.names import Namer
from fanfold.core.state import AgentState
from fanfold.core.values import Json, Reason
from fanfold.core.waiting_for_user import awaits_approval, awaits_reply
from fanfold.executor.function_registry import FunctionRegistry
from fanfold.fleet import mail
from fanfold.fleet.agent import Agent, Turn
from fanfold.fleet.context import RunContext
from fanfold.fleet.resolve import Spec, TaskRegistry
from fanfold.store.random_names import ANIMALS
from fanfold.trust.record import Request
from fanfold.trust.vetting import VettedProject

T = TypeVar("T")

RunAgent = Callable[["Coordinator", Agent], Coroutine[None, None, None]]


def no_repository(folder: Path, what: str) -> UsageError:
    return UsageError(
        "no_repository",
        f"{what} needs a git repository, and {folder} is not in one. "
        "Run `git init` and commit your files, or use --read-only.",
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class StartRules:
    """What every spec must pass. The preflight asks too, so that a run is refused before it has a journal."""

    folder: Path
    has_repository: bool
    functions: FunctionRegistry
    project: VettedProject
    if_unconfined: Sequence[Request]
    """What needs trust before any task leaves the sandbox."""

    def check(self, spec: Spec) -> None:
        """Raises `UsageError`."""
        self.functions.vet(spec.worker, spec.isolation)
        self.project.vet_isolation(spec.isolation, self.if_unconfined)
        if not (spec.read_only or self.has_repository):
            raise no_repository(self.folder, f"Task {spec.name!r} may write, so it")


class Coordinator:
    def __init__(self, run: RunContext, tasks: TaskRegistry, rules: StartRules, run_agent: RunAgent) -> None:
        """`run_agent` is each agent's life. It is passed in because it starts children through this class."""
        self.run = run
        self.tasks = tasks
        self.rules = rules
        self.agents: dict[str, Agent] = {}
        """Those started since the run was last opened, by id."""
        self._run_agent = run_agent
        self._is_open = False
        self._own_work: asyncio.Task[Any] | None = None
        self._nicknames = Namer(agent.nickname for agent in run.state.history.values())

    def start(
        self,
        spec: Spec,
        agent_id: str | None = None,
        *,
        parent: Agent | None = None,
        commit: str | None = None,
        turn: Turn | None = None,
    ) -> Agent:
        """Validate, journal, count and launch an agent. Raises `UsageError`, having recorded nothing.

        With no `agent_id` it is a new top-level task. A known id starts that agent again, with its history.
        A child starts from `commit`. Until the run is open, launching waits.
        """
        run = self.run
        self.rules.check(spec)
        state = self._journal(spec, agent_id or self.tasks.add(spec), parent, commit, turn)
        agent = self.agents[state.id] = Agent(run, spec, state, parent, turn)
        # A program that spawns a reader after work has landed means it to read that work.
        agent.sees_landings = bool(run.state.landings and not (agent_id or spec.duty))
        # The initial tasks have been allowed as a whole, before any children that a resume brings back.
        if (no_room := run.limits.count(state, allowed=not self._is_open)) and not agent.finished_earlier():
            agent.end = Ended(state.id, "paused", no_room)
        if self._is_open:
            self._launch(agent)
        return agent

    def open(self) -> None:
        """Launch the initial tasks. The first to ask get the free slots, so they ask in the queue's order."""
        self._is_open, chain = True, chains(self.tasks.initial)
        for agent in self.agents.values():
            agent.chain = chain[agent.spec.name]
        for agent in sorted(self.agents.values(), key=lambda each: (-each.spec.task.priority, -each.chain)):
            self._launch(agent)

    def reuse(self, spec: Spec, end: Ended, turn: Turn) -> None:
        """List a turn that ended before a resume, without running it again."""
        state = self._journal(spec, end.agent, None, None, turn)
        self.run.emit(replace(end, reused=True))
        if not self.run.state.is_gateways:  # Such a run may last for months, so its limits are each turn's.
            self.run.limits.count(state)

    def move_start(self, child: Agent, commit: str) -> None:
        """Change the commit that a child starts from, before its first attempt."""
        self._journal(child.spec, child.state.id, child.parent, commit, None)

    def stop(self, reason: Reason) -> None:
        """End every agent now. Each keeps its work as it goes."""
        if self.run.state.status == "running" and not self.run.state.stopping:
            self.run.emit(Stopping(reason))
            self.cancel_own_work()
        for agent in self.agents.values():
            agent.stop(reason)

    def stop_by_user(self, agent: Agent) -> None:
        code = Code.DISMISSED if agent.parent else Code.STOPPED
        agent.stop(Reason(code, "stopped by the user"), by_user=True)

    def cut_short(self) -> None:
        """Record that the program or team that starts agents will not reach its end."""
        if not self.run.state.cut_short:
            self.run.emit(CutShort())

    async def unless_stopped(self, work: Coroutine[None, None, T]) -> T | None:
        """Do the run's own work, such as a workflow or a check of the base. A stop cancels it."""
        self._own_work = asyncio.create_task(work)
        if self.run.state.stopping:
            self._own_work.cancel()
        try:
            result: T = await self._own_work
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self.cut_short()
            return None
        return result

    def cancel_own_work(self) -> None:
        if self._own_work:
            self._own_work.cancel()

    async def all_ended(self) -> None:
        while going := [agent.task for agent in self.agents.values() if not agent.state.end]:
            await asyncio.wait(going)

    def handle(self, request: Json) -> Json:
        """Carry out a request from the control socket."""
        if request.get("command") == "approve":
            return self._approve(request.get("agent", ""))
        agent = self.agents.get(request.get("agent", ""))
        if request.get("command") == "send" and agent and awaits_reply(agent.state):
            return self._unblock(
                agent, lambda: mail.send(self.run, agent.state, request["text"], request.get("from"))
            )
        if "agent" in request and (not agent or agent.state.end):
            raise UsageError("not_going", "That agent is not going.")
        match request.get("command"), agent:
            case "stop", None:
                self.stop(Reason(Code.STOPPED, "stopped by `fanfold stop`"))
            case "stop", _ if agent:
                self.stop_by_user(agent)
            case "pause", None:
                self.run.limits.pause(Reason(Code.PAUSED, "paused by `fanfold pause`"))
            case "send", _ if agent:
                agent.send(request["text"], request.get("from"))
            case _:
                raise UsageError("bad_request", "The run does not know that command.")
        return {}

    def _journal(
        self, spec: Spec, agent_id: str, parent: Agent | None, commit: str | None, turn: Turn | None
    ) -> AgentState:
        known, member = self.run.state.history.get(agent_id), turn.member if turn else None
        animal = ANIMALS[int(agent_id, 16) % len(ANIMALS)].title()
        nickname = known.nickname if known else self._nicknames.unique(animal)
        spawned = Spawned(
            agent_id,
            spec.name,
            spec.task.given(),
            parent=parent.state.id if parent else None,
            nickname=member or nickname,
            start=commit,
            duty=spec.duty,
            risk=spec.risk.level if spec.risk else None,
            member=member,
            writes=spec.role.edits and not (parent or spec.read_only),
            mends=spec.mends,
        )
        self.run.emit(spawned)
        return self.run.state.agents[agent_id]

    def _launch(self, agent: Agent) -> None:
        after = agent.spec.task.after  # A child's are ids, and a top-level task's are names.
        agent.upstream = [self.run.state.history[n if agent.parent else self.tasks.ids[n]] for n in after]
        if stopped := self.run.state.stopping or (agent.parent and agent.parent.stopped):
            agent.stop(stopped)
        agent.launch(self._run_agent(self, agent))

    def _approve(self, agent_id: str) -> Json:
        agent = self.agents.get(agent_id)
        if agent and not self._is_open:
            return {"later": True}
        if not (agent and awaits_approval(agent.state)):
            raise UsageError("not_blocked", "That task does not wait for approval.")
        return self._unblock(agent, lambda: self.run.emit(Approved(agent_id)))

    def _unblock(self, agent: Agent, record: Callable[[], None]) -> Json:
        """`record` gives the blocked agent what it waits for."""
        in_workflow = bool(self._own_work and not self._own_work.done())
        busy = in_workflow or any(not each.state.end for each in self.agents.values())
        if self.run.state.status != "running" or not busy:
            return {"later": True}  # The run is closing, and would not wait for another agent.
        record()
        if in_workflow:  # It has had the receipt, and will not ask again until a resume.
            return {"started": False}
        for each in self._with_skipped_dependants(agent):
            self.start(each.spec, each.state.id, turn=each.turn)
        return {"started": True}

    def _with_skipped_dependants(self, first: Agent) -> list[Agent]:
        skipped_after = defaultdict[str, list[Agent]](list)
        for agent in self.agents.values():
            for above in agent.upstream if agent.state.status == "skipped" else ():
                skipped_after[above.id].append(agent)
        found = [first]
        for agent in found:
            found += skipped_after.pop(agent.state.id, [])
        return list(dict.fromkeys(found))
