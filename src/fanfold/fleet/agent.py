"""An agent, from the queue to its end: what it waits for, what it holds, and how it is stopped."""

import asyncio
import traceback
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path
from time import time

from fanfold.attempt.holding import HeldTree
from fanfold.attempt.sites import Confinement, Site
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Ended, Progressed
from fanfold.core.protocols import Place, Terms, Worker
from fanfold.core.state import AgentState
from fanfold.core.text import listing
from fanfold.core.values import Reason
from fanfold.fleet import gating, mail
from fanfold.fleet.family import DISMISSED, Family
from fanfold.fleet.playing import runs_commands
from fanfold.fleet.preflight import unenforced
from fanfold.fleet.run import OPEN_FLEET, Run
from fanfold.fleet.spec import Spec
from fanfold.fleet.spending import unpriced
from fanfold.fleet.supervision import Supervisor
from fanfold.scheduling.admission import Slot
from fanfold.store.database import StoreError


class Agent:
    """Every agent takes this path, whoever started it and whether or not it has a history."""

    admitted: Spec
    """`spec`, or its fallback."""
    worker: Worker
    terms: Terms
    confinement: Confinement
    slot: Slot
    site: Site

    def __init__(
        self,
        run: Run,
        spec: Spec,
        state: AgentState,
        upstream: list[AgentState],
        parent: "Agent | None" = None,
        *,
        chain: int = 0,
        after_landings: bool = False,
    ) -> None:
        self.run = run
        self.spec = spec
        self.state = state
        self.upstream = upstream
        self.parent = parent
        self.memory = spec.seat.memory if spec.seat else run.recorder.memory(state.id)
        self.family = Family(self)
        self.held: HeldTree | None = None
        """None while it is queued, and when it reads a folder in place."""
        self.listening = not spec.is_program
        """Whether it will take another turn if there is mail."""
        self.queued: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once it has asked for a slot, or never will."""
        self.dependants: list[Agent] = []
        self.heirs: list[asyncio.Future[None]] = []
        """When it ends, it keeps its slot until these are done."""
        self._chain = chain
        self._after_landings = after_landings
        self._leave: Callable[[], None] = lambda: None
        counted = not (parent and not spec.duty) and state.id not in run.exempt and state.id not in run.agents
        self._over_limit = counted and len(run.agents) - len(run.exempt) >= run.settings.max_agents
        self._stopped: Reason | None = None
        self._end: Ended | None = None
        self.task = asyncio.create_task(self._live(), name=f"agent {spec.name}")
        # A callback, because a task that is cancelled before its first step runs none of its own code.
        self.task.add_done_callback(self._ended)
        run.agents[state.id] = self
        if stopped := run.stopped or (parent and parent._stopped):
            self.stop(stopped)

    def start_child(self, spec: Spec, state: AgentState) -> "Agent":
        return Agent(
            self.run, spec, state, [self.run.state.history[other] for other in spec.task.after], self
        )

    def stop(self, reason: Reason) -> None:
        if not self._stopped:
            self._stopped = reason
            self.task.cancel()

    def send(self, text: str, sender: AgentState | str | None = None) -> None:
        if self.state.end or not self.listening:
            raise UsageError(
                "not_listening", f"{self.state.name} has no turn left in which to read a message."
            )
        mail.send(self.run, self.state, text, sender)

    @property
    def folder(self) -> Path:
        """Where it works. A child that reads in place sees what its parent sees."""
        return self.held.folder if self.held else self.parent.folder if self.parent else self.run.folder

    @property
    def may_run(self) -> bool:
        return (
            self.spec.read_only and self.spec.role.wants_shell and self.confinement.guarantee.confines_writes
        )

    @property
    def kept_from_writing(self) -> bool:
        """Whether read-only holds for it, by its worker or by its isolation."""
        return self.terms.enforces_read_only or self.confinement.guarantee.confines_writes

    def place(self, *, for_worker: bool) -> AbstractAsyncContextManager[Place]:
        worker, link = (self.confinement, self.run.links.folder) if for_worker else (None, None)
        if self.held:
            return self.held.place(worker, link)
        return self.site.place(self.root, self.folder, worker=worker, link=link, read_only=True)

    @property
    def root(self) -> Path:
        if self.held:
            return self.held.tree.path
        if self.parent:
            return self.parent.root
        return self.run.trees.repo.root if self.run.trees else self.run.folder

    async def admit(self, spec: Spec) -> None:
        """Wait for a place in every lane of `spec`, giving up any that it held."""
        run, agent = self.run, self.state
        self._leave()
        self.admitted = spec
        self.terms = await run.plugins.terms(spec, run.notify_once)
        self.worker, _ = await run.plugins.worker(spec.worker, spec.model)
        self.confinement = await run.isolations.of_worker(spec, self.terms, run.notify_once)
        self.listening = self.terms.converses
        if self.terms.priced is False and run.spending.counts_dollars(agent):
            raise UsageError("unpriced", unpriced(str(spec.model)))

        def on_wait(why: str) -> None:
            if agent.phase == "queued":
                run.emit(Progressed(agent.id, "queued", why))

        lanes = ["run", f"role:{spec.role.name.lower()}", f"provider:{self.terms.provider}"]
        slot = run.admission.slot(
            lanes, priority=spec.task.priority, depth=agent.depth, chain=self._chain, on_wait=on_wait
        )
        self.queued.cancel()
        self.slot = await slot.__aenter__()
        self._leave = slot.leave

    async def _live(self) -> None:
        agent = self.state.id
        OPEN_FLEET.set(None)
        try:
            self._end = self._finished_earlier() or await self._carry_out()
        except StoreError as error:
            self.run.stop(Reason(error.code, error.message))
        except FanfoldError as error:
            self._end = self._landed() or Ended(
                agent, "failed", Reason(error.code, self.run.redact(error.message))
            )
        except Exception as error:
            self.run.recorder.log(agent, self.run.redact(traceback.format_exc()).encode(errors="replace"))
            self._end = self._landed() or Ended(
                agent, "failed", Reason("error", self.run.redact(repr(error)))
            )

    def _ended(self, _: object) -> None:
        end = self._end or self._finished_earlier() or Ended(self.state.id, "stopped", self._stopped)
        if end.status not in ("paused", "stopped") and not end.reused:
            self.family.report_uncollected()
        self.run.emit(replace(end, at=time()))
        if self.parent and not (self.run.stopped or self.parent._stopped) and self.parent.listening:
            self.parent.family.announce(self.state)
        self.queued.cancel()
        # Tasks that can start now must be in the queue before the slot is free, or a lesser one takes it.
        ready = [other for other in self.dependants if all(each.end for each in reversed(other.upstream))]
        if heirs := self.heirs + [other.queued for other in ready]:
            asyncio.gather(*heirs, return_exceptions=True).add_done_callback(lambda _: self._leave())
        else:
            self._leave()

    def _landed(self) -> Ended | None:
        if self.state.id not in self.run.state.landed:
            return None
        return Ended(self.state.id, "done", merge="merged", reused=self.state.started_at is None)

    def _finished_earlier(self) -> Ended | None:
        """A child is started again only to do more."""
        earlier = self.state.earlier_end
        to_land = self.state.commit and self.spec.task.land
        if earlier and earlier.ok and not (earlier.merge or self.parent or to_land):
            return replace(earlier, reused=True)
        return self._landed()

    async def _carry_out(self) -> Ended:
        run, agent = self.run, self.state
        if self._over_limit:
            limit = (
                f"the run may have only {run.settings.max_agents:,} agents; resume with a higher --max-agents"
            )
            return Ended(agent.id, "paused", Reason("max_agents", limit))
        if barred := gating.before_work(run, self.spec, agent):
            return barred
        if blocker := await self._await_upstream():
            return Ended(
                agent.id, "skipped", Reason("upstream", f"comes after {blocker.name}, which did not succeed")
            )
        # The slot and the tree are held until the work lands. A repair then finds its own folder, and a
        # slow merge queue holds new agents back rather than let them start from a tip that is out of date.
        async with AsyncExitStack() as holding:
            await self.admit(self.spec)
            if held_back := run.spending.paused:
                return Ended(agent.id, "paused", held_back)
            run.emit(Progressed(agent.id, "preparing"))
            await self._take_site_and_tree(holding)
            try:
                self._end = await Supervisor(self).see_through()
                return self._end
            finally:
                self.listening = False
                ended = Reason("stopped" if self._stopped else DISMISSED, f"its parent {agent.name} ended")
                await self.family.end(run.stopped or ended)

    async def _take_site_and_tree(self, holding: AsyncExitStack) -> None:
        run, spec, agent = self.run, self.spec, self.state
        checks, commands = await run.isolations.of_role(spec, run.notify_once), runs_commands(spec.role)
        only_reads = (
            spec.read_only
            and self.terms.permits_each_call
            and not (spec.task.check or run.settings.fallback or commands or self.may_run)
        )
        in_place = not run.trees or (
            self._reads_in_place() and (checks.guarantee.confines_writes or not commands)
        )
        lease = run.sites.lease(agent.id, checks, runs_commands=not (only_reads and in_place))
        self.site = await holding.enter_async_context(lease)
        if not only_reads:
            await run.watch_checkout(self.confinement)
        if run.trees and not in_place:
            before = Path(agent.attempt.folder) if agent.attempt else spec.seat.folder if spec.seat else None
            self.held = await holding.enter_async_context(run.trees.hold(self.site, before))
        elif not self.kept_from_writing:
            run.notify_once(unenforced(spec))

    async def _await_upstream(self) -> AgentState | None:
        """The first prerequisite that did not succeed, if any."""
        if not self.upstream:
            return None
        self.run.emit(Progressed(self.state.id, "after", listing([other.name for other in self.upstream])))
        for other in self.upstream:
            if not other.end:
                self.run.agents[other.id].dependants.append(self)
        for other in self.upstream:
            if not other.end:
                await asyncio.wait([self.run.agents[other.id].task])
            if not (other.end and other.end.ok):
                return other
        if self.parent:
            await self.parent.family.pass_on(self.upstream, self.state)
        self.run.emit(Progressed(self.state.id, "queued"))
        return None

    def _reads_in_place(self) -> bool:
        """The folder will do as it is if the agent cannot change it and needs nothing that it lacks."""
        run, spec = self.run, self.spec
        if self.parent:
            needs_tree = any(other.commit for other in self.upstream)
        else:
            needs_tree = bool(
                run.settings.base or self._after_landings or (self.upstream and run.state.landings)
            )
        return (
            spec.read_only
            and self.kept_from_writing
            and not (spec.task.check or needs_tree or spec.role.own_tree)
        )
