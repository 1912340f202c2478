"""The run's end of one attempt: what is recorded of it, its mail, and the tools that the run lends."""

import hashlib
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from fanfold.core.cancellation import in_thread
from fanfold.core.events import Answered, Event, Fetched, Heartbeat, Placed, Progressed, Spent
from fanfold.core.model import ToolSpec
from fanfold.core.schemas import MisfitError, value_in
from fanfold.core.state import AgentState
from fanfold.core.text import inert
from fanfold.core.values import SUMMARY_CHARS, Json, Reason, Usage
from fanfold.executor.protocol import AttemptResult, Halted
from fanfold.fleet import delegation, mail

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent


class RunReporter:
    def __init__(self, agent: "Agent", attempt: int, seconds: float) -> None:
        self._agent = agent
        self._family = agent.family
        self._run = agent.run
        self._state = agent.state
        self._seat = agent.spec.seat
        self._attempt = attempt
        self.seconds_left = seconds
        self.told: list[int] = []
        """Mail that a CLI has been handed. It counts as delivered once a model has answered since."""

    @property
    def tools(self) -> list[ToolSpec]:
        seat = self._seat
        own = delegation.specs(self._run, self._family.role.rights) if not seat or seat.delegates else []
        tools = [*own, *(seat.desk.specs if seat and seat.desk else ())]
        return list({tool.name: tool for tool in tools}.values())

    def note(self, event: Event) -> None:
        if isinstance(event, Placed) and not self._state.node:
            self.log(f"── on node {event.node} ──\n".encode())
        if not (isinstance(event, Fetched) and event.url in self._state.pages):
            self._run.emit(event)

    def log(self, data: bytes) -> None:
        self._run.recorder.log(self._state.id, data)

    def doing(self, activity: str) -> None:
        if self._state.phase == "working":
            self._run.emit(Progressed(self._state.id, "working", activity))

    def alive(self) -> None:
        self._state.active_at = time.time()

    def heartbeat(self) -> None:
        """Tells other processes, which see only the journal, when the agent was last active."""
        self._run.emit(Heartbeat(self._state.id, at=self._state.active_at))

    def spent(self, usage: Usage) -> None:
        self._confirm_told()
        self._run.emit(Spent(self._state.id, self._attempt, usage))
        self._run.spending.review(self._state, usage)

    def keep(self, record: Json) -> None:
        self._agent.memory.add(record)

    async def remember(self, record: Json) -> None:
        self.keep(record)
        await self._agent.memory.flush()

    async def flush(self) -> None:
        await self._agent.memory.flush()
        await self._run.recorder.flush()

    def unread(self) -> tuple[str | None, list[int]]:
        return mail.peek(self._state, self._family.hearing, self.told)

    def took(self, numbers: Sequence[int]) -> None:
        self.told += numbers
        if self._agent.terms.permits_each_call:
            self._confirm_told()

    def mail(self) -> str | None:
        text, numbers = self.unread()
        self.took(numbers)
        return text

    def held(self) -> Reason | None:
        return self._run.spending.hold_on(self._state)

    def left(self) -> tuple[float | None, int | None]:
        return self._run.spending.left_for(self._state)

    async def ready(self) -> None:
        """A wait that was cut off, as by a command's timeout, only queues for the slot again."""
        await self._agent.slot.regained()

    async def call(self, tool: str, arguments: Json) -> str:
        desk = self._seat.desk if self._seat else None
        desk = desk if desk and any(spec.name == tool for spec in desk.specs) else None
        return await (desk or delegation.Delegation(self._family, self._waiting)).call(tool, arguments)

    async def run_tasks(self, tasks: list[Json], plan: Json | None) -> Json:
        return await delegation.Delegation(self._family, self._waiting).run_tasks(tasks, plan)

    async def answer(self, ending: AttemptResult) -> None:
        run, agent, spec, outcome = self._run, self._state.id, self._agent.spec, ending.outcome
        self.seconds_left = ending.seconds_left
        if not outcome.failure:
            self._confirm_told()
        data = run.redact(outcome.text).encode(errors="replace")
        run.recorder.output(agent, data)
        summary = data.decode().strip()
        if len(summary) > SUMMARY_CHARS:
            cut = f"… [cut; all {len(data):,} bytes are at agent://{agent}]"
            summary = summary[: SUMMARY_CHARS - len(cut)] + cut
        hook = Reason("hook", ending.objection) if ending.objection else None
        failure, doubt, objection = (
            reason and Reason(reason.code, inert(run.redact(reason.message))[:SUMMARY_CHARS])
            for reason in (outcome.failure, outcome.doubt, hook)
        )
        value = json.loads(run.redact(json.dumps(outcome.value)))
        if (schema := spec.task.schema) is not None and not failure:
            try:
                value = await in_thread(
                    value_in, data.decode() if value is None else json.dumps(value), schema
                )
            except MisfitError as misfit:
                value, objection = None, objection or Reason("invalid_result", str(misfit))
        # One that is only to answer has no diff with which to outweigh a refusal.
        answers = spec.read_only or not spec.role.edits
        if (
            answers
            and doubt
            and doubt.code == "denied"
            and summary
            and (ending.did_some or value is not None)
        ):
            doubt = None
        run.emit(Answered(agent, summary, hashlib.sha256(data).hexdigest(), failure, doubt, value, objection))
        await run.recorder.flush()

    def _confirm_told(self) -> None:
        told, self.told = self.told, []
        mail.strike(self._run, self._state, told)

    @asynccontextmanager
    async def _waiting(self, children: Sequence[AgentState]) -> AsyncIterator[None]:
        yield
        # A paused child is no result: with the call left unanswered, a resume makes it again. And a CLI
        # that got an answer would call its model next, with no permit.
        terms = self._agent.terms
        calls_model = terms.converses and not terms.permits_each_call
        if (calls_model or any(child.status == "paused" for child in children)) and (held := self.held()):
            raise Halted(held.code, held.message)
