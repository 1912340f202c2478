"""An agent's children: starting them, waiting for them, and taking their work into its tree."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Collected, Noticed, Planned, Progressed, Uncollected
from fanfold.core.graph import named, prerequisites_first
from fanfold.core.names import Namer
from fanfold.core.refs import Refs
from fanfold.core.state import AgentState
from fanfold.core.task import Task
from fanfold.core.text import listing, plural
from fanfold.core.values import Json, Reason
from fanfold.fleet import gating, mail
from fanfold.fleet.identity import child_id
from fanfold.fleet.receipts import announcement
from fanfold.fleet.spec import Spec, inherit
from fanfold.fleet.spending import unpriced
from fanfold.scheduling.delegating import Census, refusal

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent

DISMISSED = "dismissed"
"""The code of a child that was stopped for good. A resume starts any other stopped child again."""


@dataclass(frozen=True, slots=True)
class Spawn:
    child: AgentState
    joined: bool
    """An identical sibling was already there, and this is it."""


class Family:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self.run = agent.run
        self.parent = agent.state
        self.role = agent.spec.role
        self.seat = agent.spec.seat
        self._changing = asyncio.Lock()
        self._awaited: Counter[str] = Counter()
        self.hearing: Counter[str | None] = Counter()
        """Children whose receipts a tool call is about to return."""

    @property
    def children(self) -> list[AgentState]:
        return [self.run.state.history[child] for child in self.parent.children]

    async def spawn(
        self, tasks: Sequence[Task], *, fork: bool = False, plan: Json | None = None
    ) -> list[Spawn]:
        """Start all of `tasks`, or raise `UsageError` and start none."""
        if self.seat and not self.seat.delegates:
            raise UsageError(
                "spawn_refused", "You may start no agents of your own this way. Do the work yourself."
            )
        tasks = named(tasks)
        order, history = prerequisites_first(tasks), self.run.state.history
        async with self._changing:
            if plan and plan != self.parent.plan:
                self.run.emit(Planned(self.parent.id, plan))
            ids: dict[str, str] = {}
            specs: dict[str, Spec] = {}
            namer = Namer(child.name for child in self.children)
            for task in (tasks[index] for index in order):
                spec = inherit(
                    task,
                    self._agent.spec,
                    self.run.settings,
                    self.run.roles,
                    [ids[name] for name in task.after],
                )
                ids[str(task.name)] = child = child_id(self.parent.id, spec, fork)
                if child not in specs:
                    known = history.get(child)
                    specs[child] = spec.renamed(
                        known.name if known else namer.unique(f"{self.parent.name}/{task.name}")
                    )
            fresh = {child: spec for child, spec in specs.items() if child not in history}
            await self._start_new(fresh, fork)
            for child, spec in specs.items():
                await self._join(history[child], spec)
        return [Spawn(history[ids[str(task.name)]], ids[str(task.name)] not in fresh) for task in tasks]

    async def follow_up(self, child: AgentState, text: str) -> None:
        """Send `text`, and start `child` again if it has ended, with its model, role and memory."""
        async with self._changing:
            spec = self._spec_of(child)
            if not (await self.run.placement(spec)).terms.converses:
                raise UsageError("no_conversation", f"{child.nickname} is a command, and reads no message.")
            unheard = not child.end or any(
                message.about == child.id for message in self.parent.inbox.values()
            )
            if unheard and mail.was_sent_last(self.run, child, text, self.parent):
                return  # The same call, made again after a stop.
            start = await self._checkpoint()
            mail.send(self.run, child, text, self.parent)
            if child.end:
                self._revive(child, start)

    def go_on(self) -> None:
        """After a resume, start the children that were cut short."""
        for child in self.children:
            end = child.end
            if (
                end
                and end.status in ("stopped", "paused", "skipped")
                and end.reason
                and end.reason.code != DISMISSED
            ):
                self._revive(child, child.start)

    async def wait(self, children: Sequence[AgentState], seconds: float | None = None) -> None:
        """Until all have ended or the time is up, which cancels nothing. The parent gives up its slot."""
        going = [child for child in children if not child.end]
        if not going or seconds == 0:
            return
        self._awaited += (ids := Counter(child.id for child in going))
        self._say_waiting()
        try:
            async with self._agent.slot.stepping_aside():
                await asyncio.wait([self.run.agents[child.id].task for child in going], timeout=seconds)
        finally:
            self._awaited -= ids
            self._say_waiting()

    async def collect(self, children: Sequence[AgentState]) -> None:
        """Apply each finished child's change to the parent's tree: three-way, once, all or nothing."""
        async with self._changing:
            for child in sorted(children, key=lambda child: child.end.at if child.end else 0):
                if child.end and child.end.ok and child.commit and not child.end.merge:
                    await finish(self._apply(child))
        await self.run.recorder.flush()  # A result is stored before anyone hears of it.

    def heard(self, children: Sequence[AgentState]) -> None:
        """The parent needs no announcement of these."""
        ids = {child.id for child in children}
        mail.strike(self.run, self.parent, [m.number for m in self.parent.inbox.values() if m.about in ids])

    def forget_collections(self) -> None:
        for child in self.children:
            if child.end and child.end.merge:
                self.run.emit(Uncollected(child.id))

    async def pass_on(self, upstream: Sequence[AgentState], child: AgentState) -> None:
        """Add the changes of the siblings that `child` comes after to the commit that it starts from."""
        trees, start = self.run.trees, child.start
        changes = [other.commit for other in upstream if other.commit]
        if not (trees and start and changes) or child.attempt:
            return
        for commit in changes:
            merged = await in_thread(trees.repo.merge, start, commit, child.name)
            if merged.conflicts:
                raise FanfoldError(
                    "conflict", f"the tasks that it comes after conflict in {listing(merged.conflicts)}"
                )
            start = merged.commit
        await in_thread(trees.repo.pin, {Refs(self.run.state.run).private(f"starts/{start[:12]}"): start})
        self.run.enrol(child.id, self._spec_of(child), self.parent.id, start)

    def announce(self, child: AgentState) -> None:
        """Even to a waiting parent: if the run stops first, this is how it knows what it has missed."""
        if not (child.status == "paused" and self.run.spending.hold_on(self.parent)):
            mail.post(self.run, self.parent, announcement(child), about=child.id)

    async def end(self, reason: Reason) -> None:
        """Stop the children that are still going, and wait until each has kept its work."""
        going = [self.run.agents[child.id] for child in self.children if not child.end]
        for child in going:
            child.stop(reason)
        if going:
            await finish(asyncio.wait([child.task for child in going]))

    def report_uncollected(self) -> None:
        for child in self.children:
            if child.commit and not (child.end and child.end.merge):
                kept = (
                    f"{plural(len(child.files), 'file')}, kept on {Refs(self.run.state.run).task(child.name)}"
                )
                text = f"{self.parent.name} did not collect the work of {child.name} ({kept})."
                self.run.emit(Noticed(text, self.parent.id))

    async def _start_new(self, specs: dict[str, Spec], fork: bool) -> None:
        if not specs:
            return
        run = self.run
        self._admit(len(specs))
        for spec in specs.values():
            await self._vet(spec, fork)
        memory = await self._agent.memory.recall() if fork else []
        start = await self._checkpoint()
        self._admit(len(specs))  # Again: other parents may have started children meanwhile.
        for child, spec in specs.items():
            if fork:
                run.recorder.memory(child).add(
                    {"fork": {"prompt": self._agent.spec.full_prompt, "memory": memory}}
                )
            self._agent.start_child(spec, run.enrol(child, spec, self.parent.id, start))

    def _admit(self, more: int) -> None:
        state = self.run.state
        census = Census(
            depth=self.parent.depth + 1,
            agents=len(state.agents) - len(self.run.exempt) + more,
            delegated=state.delegated + more,
            children=len(self.parent.children) + more,
            planned=bool(self.parent.plan),
        )
        if refused := refusal(census, self.run.settings):
            raise UsageError("spawn_refused", refused)

    async def _vet(self, spec: Spec, fork: bool) -> None:
        parent, theirs = self._agent.spec, self._agent.terms
        gating.vet_request(self.run, self.parent, spec.risk)
        terms = (await self.run.placement(spec)).terms
        if (
            parent.read_only
            and theirs.enforces_read_only
            and (spec.task.check or not terms.enforces_read_only)
        ):
            raise UsageError(
                "spawn_refused", "You are read-only, so your children may run no command or check."
            )
        if spec.task.check and not parent.role.rights.frees("Bash"):
            raise UsageError(
                "spawn_refused", "Your role limits your commands, so you may give a child no check."
            )
        if fork and not (terms.forks and spec.worker == parent.worker):
            raise UsageError(
                "spawn_refused", "Only a native agent can fork, into a native child. Leave out `fork`."
            )
        if terms.priced is False and (spec.task.budget or self.run.spending.counts_dollars(self.parent)):
            raise UsageError("spawn_refused", unpriced(str(spec.model)))

    async def _checkpoint(self) -> str | None:
        """The parent's files as they stand, as a commit."""
        trees, workspace, attempt = self.run.trees, self._agent.workspace, self.parent.attempt
        if not trees or self._agent.spec.read_only:
            return attempt.start if attempt else None
        commit = await workspace.checkpoint()
        await in_thread(trees.repo.pin, {Refs(self.run.state.run).private(f"starts/{commit[:12]}"): commit})
        return commit

    async def _apply(self, child: AgentState) -> None:
        """Doing this twice is harmless, so a death before the event is recorded costs nothing."""
        trees, workspace = self.run.trees, self._agent.workspace
        now = await self._checkpoint()  # On a ref, in case the files are left half written.
        assert trees and child.commit and now
        graft = await in_thread(trees.repo.graft, child.commit, now, child.name)
        if not graft.conflicts:
            await workspace.advance(now, graft.commit)
        self.run.emit(Collected(child.id, graft.conflicts))

    async def _join(self, child: AgentState, spec: Spec) -> None:
        """A child that is asked for again goes on if it was cut short, under the limits now asked for."""
        end = child.end
        if not end or end.ok or end.merge:
            return None
        if end.status != "failed":
            return self._revive(child, child.start, spec)
        # One that failed gets another go after a resume, like any task, or once its parent's files change.
        now, trees = await self._checkpoint(), self.run.trees
        changed = (
            await in_thread(trees.repo.changes, child.start, now) if trees and now and child.start else ()
        )
        if changed or end.at < self.run.state.opened.at:
            self._revive(child, now, spec)
        return None

    def _revive(self, child: AgentState, start: str | None, spec: Spec | None = None) -> None:
        spec = spec or self._spec_of(child)
        self.heard([child])
        self._agent.start_child(spec, self.run.enrol(child.id, spec, self.parent.id, start))

    def _spec_of(self, child: AgentState) -> Spec:
        task = Task.parse(child.task)
        return inherit(task, self._agent.spec, self.run.settings, self.run.roles, task.after).renamed(
            child.name
        )

    def _say_waiting(self) -> None:
        names = [self.run.state.history[child].nickname for child in self._awaited]
        self.run.emit(Progressed(self.parent.id, "waiting" if names else "working", listing(names)))
