"""An agent, from the queue to its end: what it waits for, what it holds, and how it is stopped."""

import asyncio
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from time import time

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Ended, Progressed
from fanfold.core.protocols import Terms
from fanfold.core.state import AgentState
from fanfold.core.text import listing
from fanfold.core.values import Reason
from fanfold.executor.protocol import Workspace, WorkspaceRequest
from fanfold.fleet import gating, mail
from fanfold.fleet.family import DISMISSED, Family
from fanfold.fleet.mishaps import full_disk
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
    terms: Terms
    slot: Slot
    workspace: Workspace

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

    async def admit(self, spec: Spec) -> None:
        """Wait for a place in every lane of `spec`, giving up any that it held."""
        run, agent = self.run, self.state
        self._leave()
        self.admitted = spec
        self.terms = (await run.placement(spec)).terms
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
            self._fail(error.code, error.message)
        except OSError as error:
            self._fail("system", str(error))
        except Exception as error:
            self.run.recorder.log(agent, self.run.redact(traceback.format_exc()).encode(errors="replace"))
            self._fail("error", repr(error))

    def _fail(self, code: str, message: str) -> None:
        reason = Reason(code, self.run.redact(message))
        if full := full_disk(reason, self.run.state.run):
            self.run.stop(full)
        self._end = self._landed() or (None if full else Ended(self.state.id, "failed", reason))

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
            self.workspace = await holding.enter_async_context(run.executor.workspace(self._stay()))
            try:
                self._end = await Supervisor(self).see_through()
                return self._end
            finally:
                self.listening = False
                ended = Reason("stopped" if self._stopped else DISMISSED, f"its parent {agent.name} ended")
                await self.family.end(run.stopped or ended)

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

    def _stay(self) -> WorkspaceRequest:
        run, spec, attempt = self.run, self.spec, self.state.attempt
        if self.parent:
            lacks = any(other.commit for other in self.upstream)
        else:
            lacks = bool(run.settings.base or self._after_landings or (self.upstream and run.state.landings))
        return WorkspaceRequest(
            agent=self.state.id,
            requirements=spec.requirements,
            needs_tree=bool(lacks or spec.task.check or spec.role.own_tree),
            runs_more=bool(spec.task.check or run.settings.fallback),
            folder=Path(attempt.folder) if attempt else spec.seat.folder if spec.seat else None,
            parent=self.parent.workspace if self.parent else None,
        )
