"""Deciding what an agent does next: attempt, retry, fall back, repair, read its mail, or end."""

import asyncio
import random
from dataclasses import replace
from typing import TYPE_CHECKING

from fanfold.core.cancellation import finish
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Ended, Noticed, Progressed
from fanfold.core.text import listing, one_line
from fanfold.core.values import Reason
from fanfold.fleet.arbitration import arbitrate
from fanfold.fleet.attempts import Attempts, Step
from fanfold.fleet.family import DISMISSED
from fanfold.fleet.mishaps import is_mishap
from fanfold.fleet.spec import fallback_for
from fanfold.fleet.verdict import Judge

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent

RETRIED = ("crashed", "stalled", "stream_stalled", "rate_limited", "unavailable")
HELD = ("paused", "budget")
PAUSING = ("credentials", "quota")
_ARBITRATIONS = 2
"""The tip may move on while the first arbiter works."""


class Supervisor:
    """It reads the next step from the agent's history, so a resumed agent needs no path of its own."""

    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._run = agent.run
        self._state = agent.state
        self._attempts = Attempts(agent)
        self._judge = Judge(self._attempts)
        self._fallback = fallback_for(agent.spec, agent.run.settings) if agent.terms.converses else None
        self._retries = 0

    async def see_through(self) -> Ended:
        try:
            end = await self._work()
        finally:
            await finish(self._attempts.report_ignored())
        for _ in range(_ARBITRATIONS):
            if end.merge != "conflict" or self._state.parent:
                break
            await self._dismiss_children()
            if unsettled := await arbitrate(self._agent, end):
                return unsettled
            end = (await self._judge.verdict()).end
        return end

    async def _dismiss_children(self) -> None:
        self._agent.listening = False
        await self._agent.family.end(Reason(DISMISSED, f"its parent {self._state.name} ended"))

    async def _work(self) -> Ended:
        agent, state = self._agent, self._state
        await self._attempts.find_work()
        agent.family.go_on()
        await self._attempts.rejoin()
        # What the machine did to a task says nothing against its work, which is not paid for again.
        earlier = None if state.earlier_end and is_mishap(state.earlier_end.reason) else state.earlier_end
        failed_earlier = bool(earlier and not earlier.ok and earlier.status in ("failed", "done"))
        # Resuming a task that failed always grants it one more attempt.
        repairs = max(agent.spec.repairs, failed_earlier) if agent.terms.converses else 0
        unjudged = bool(earlier and earlier.reason and earlier.reason.code == "review_failed")
        afresh = failed_earlier and not (agent.terms.converses or unjudged)
        step = Step() if afresh else self._next_step()
        if failed_earlier and agent.spec.read_only and not step and earlier and earlier.reason:
            step = Step(feedback=earlier.reason.message)  # It has no change to repair, only its answer.
        while True:
            await agent.slot.regained()  # An attempt may have been cut off while it waited for children.
            if step:
                if held := self._run.spending.hold_on(state):
                    return await self._rest(held)
                await self._attempts.make(step)
                if failure := state.failure:
                    if end := await self._after_failure(failure):
                        return end
                    step = self._next_step()
                    continue
                if step := self._next_step():
                    continue
            if step := await self._attempts.question():
                continue
            await self._dismiss_children()
            verdict = await self._judge.verdict()
            if verdict.end.status in ("paused", "blocked"):
                return verdict.end
            if verdict.end.reason:
                self._run.alarm.failed(state.name, verdict.end.reason)
            else:
                self._run.alarm.succeeded()
            if not (verdict.repair and repairs):
                return verdict.end
            repairs, step, agent.listening = repairs - 1, verdict.repair, True

    async def _after_failure(self, failure: Reason) -> Ended | None:
        """How the agent ends, or None if it goes on."""
        run, agent, state = self._run, self._agent, self._state
        if failure.code in HELD or failure == run.spending.paused:
            return await self._rest(failure)
        if is_mishap(failure):
            raise FanfoldError(failure.code, failure.message)
        run.alarm.failed(state.name, failure)
        if failure.code in RETRIED and self._retries < agent.spec.retries:
            self._retries += 1
            run.emit(Progressed(state.id, "retrying", one_line(failure.message)))
            await asyncio.sleep(_backoff(failure, self._retries))
            return None
        if failure.code in RETRIED + PAUSING and self._fallback:
            spec, self._fallback, self._retries = self._fallback, None, 0
            run.emit(
                Noticed(
                    f"{state.name} falls back to {spec.model or spec.worker}: {failure.message}", state.id
                )
            )
            await agent.admit(spec)
            return None
        if failure.code in PAUSING:
            run.spending.pause(failure)
            return await self._rest(failure)
        in_conflict = bool(state.work and state.work.conflicts)
        if in_conflict:
            repairing = f"while repairing a conflict in {listing(state.repaired, 20)}"
            failure = replace(failure, message=f"{failure.message} ({repairing})")
        await self._judge.discard_botched_repair()
        return Ended(state.id, "failed", failure, "conflict" if in_conflict else None)

    async def _rest(self, reason: Reason) -> Ended:
        """Whatever holds this agent holds its children too: let them finish their turns."""
        await self._agent.family.wait(self._agent.family.children)
        return Ended(self._state.id, "paused", reason)

    def _next_step(self) -> Step | None:
        """What the agent's history calls for. None means that its answer only awaits a verdict."""
        state = self._state
        if not state.attempt:
            return Step()
        failure = state.failure if state.answered else Reason("stopped", "it was stopped")
        if failure:
            same_start = not state.work or state.work.start == state.attempt.start
            feedback = state.attempt.feedback if same_start else None
            why = "the run was paused" if failure.code in HELD + PAUSING else one_line(failure.message)
            return Step(keep_work=True, feedback=feedback, cut_short=why)
        if not (state.inbox and self._agent.terms.converses):
            return None
        # A child's change that its parent has taken is part of the child's new start.
        merge = state.earlier_end.merge if state.parent and state.earlier_end else None
        return Step(keep_work=merge != "merged", onto_tip=merge == "conflict")


def _backoff(failure: Reason, retry: int) -> float:
    """A provider that is refusing calls needs longer than a process that crashed."""
    first = 5 if failure.code in ("rate_limited", "unavailable") else 0.5
    return min(first * 2.0 ** min(retry - 1, 10), 120) * random.uniform(0.75, 1.25)
