"""The coordinator's ear: what nodes report of their attempts, and what they are told in return."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fanfold.cluster.messages import News, Report, Standing, ToolCall, attempt_name, node_queue
from fanfold.cluster.temporal import Lost
from fanfold.cluster.wire import Wire, value_of
from fanfold.core import events
from fanfold.core.errors import UsageError
from fanfold.core.state import AgentState
from fanfold.core.values import Usage
from fanfold.executor.protocol import ExecutorContext, RunReporter

_FROM_NODES = {
    kind.__name__: kind
    for kind in (
        events.Placed,
        events.Called,
        events.CallRetried,
        events.Denied,
        events.Fetched,
        events.Noticed,
    )
}
_LOOK_SECONDS = 0.25


@dataclass(slots=True)
class Away:
    """An attempt that is on a node, or on its way there."""

    agent: AgentState
    number: int
    reporter: RunReporter
    stopping: bool = False
    told: object = None
    """The part of its standing that must not wait for its next report."""


class Hearing:
    def __init__(self, context: ExecutorContext, wire: Callable[[], Wire]) -> None:
        self._state = context.state
        self._emit = context.emit
        self._jobs = context.settings.jobs
        self._wire = wire
        self._away: dict[str, Away] = {}
        self._heard_out: set[str] = set()

    @contextmanager
    def listening(self, agent: str, number: int, reporter: RunReporter) -> Iterator[Away]:
        name = attempt_name(agent, number)
        self._away[name] = away = Away(self._state.history[agent], number, reporter)
        try:
            yield away
        finally:
            del self._away[name]
            self._heard_out.add(name)

    def standing(self, away: Away) -> Standing:
        """Its slice is a share of half of what is left, so that all slices together leave some over."""
        (usd, tokens), used = away.reporter.left(), away.agent.spend.get(away.number, Usage())
        mail, numbers = away.reporter.unread()
        away.told = self._urgent(away)
        return Standing(
            heard=away.agent.heard,
            verdict="stop" if away.stopping else "go",
            held=away.reporter.held(),
            usd=None if usd is None else (used.cost_usd or 0) + usd / (2 * self._jobs),
            tokens=None if tokens is None else used.tokens + tokens // (2 * self._jobs),
            mail=mail,
            numbers=tuple(numbers),
        )

    def hear(self, away: Away, news: Sequence[News]) -> None:
        """With no `await`, so that the news and the count of it are stored together."""
        reporter, fresh = away.reporter, [item for item in news if item.number > away.agent.heard]
        for item in fresh:
            match item.kind:
                case "event":
                    ours = {"agent": away.agent.id, "at": time.time()}
                    reporter.note(value_of(_FROM_NODES[item.body["kind"]], item.body | ours))
                case "log":
                    reporter.log(self._wire().redact(item.body).encode(errors="replace"))
                case "doing":
                    reporter.doing(item.body)
                case "spent":
                    reporter.spent(value_of(Usage, item.body))
                case "remember":
                    reporter.keep(item.body)
                case "took":
                    reporter.took(item.body)
        if fresh:
            self._emit(events.Heard(away.agent.id, fresh[-1].number, at=away.agent.active_at))

    def count(self, name: str, news: Sequence[News]) -> None:
        """Of an attempt that has been given up, only what it spent counts."""
        agent_id, _, number = name.partition("-")
        spent = [value_of(Usage, item.body) for item in news if item.kind == "spent"]
        agent = self._state.history.get(agent_id)
        if spent and agent and spent[-1].tokens > agent.spend.get(int(number), Usage()).tokens:
            self._emit(events.Spent(agent.id, int(number), spent[-1], at=agent.active_at))

    async def report(self, reports: dict[str, Report]) -> dict[str, Standing]:
        lines = []
        for name, report in reports.items():
            if away := self._away.get(name):
                self.hear(away, report.news)
                if (active := time.time() - report.quiet) > away.agent.active_at + 1:
                    self._emit(events.Heartbeat(away.agent.id, at=active))
                lines.append(away.reporter)
            else:
                self.count(name, report.news)
        standings = {name: self._standing_of(name) for name in reports}
        for reporter in lines:
            await reporter.flush()
        return standings

    async def call(self, call: ToolCall) -> Any:
        while not (away := self._away.get(call.attempt)):
            if self._standing_of(call.attempt).verdict == "stop":
                raise UsageError("link_closed", "This attempt has been given up.")
            await asyncio.sleep(_LOOK_SECONDS)
        return await (
            away.reporter.call(call.tool, call.arguments)
            if call.tool
            else away.reporter.run_tasks(**call.arguments)
        )

    async def keep_told(self) -> None:
        """Until cancelled. A node that has no news would not otherwise ask."""
        async with asyncio.TaskGroup() as nudges:
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                behind = [a for a in self._away.values() if a.agent.node and a.told != self._urgent(a)]
                for away in behind:
                    away.told = self._urgent(away)
                for node in {str(away.agent.node) for away in behind}:
                    nudges.create_task(self._nudge(node))

    async def _nudge(self, node: str) -> None:
        with suppress(Lost):
            await self._wire().temporal.ask(node_queue(node), "nudge", self._wire().header, "", 5)

    def _urgent(self, away: Away) -> object:
        return away.stopping, bool(away.reporter.held()), away.agent.mailed

    def _standing_of(self, name: str) -> Standing:
        if away := self._away.get(name):
            return self.standing(away)
        agent = self._state.history.get(name.partition("-")[0])
        latest = agent and agent.attempt and name == attempt_name(agent.id, agent.attempt.number)
        awaited = agent and latest and not (agent.answered or agent.end or name in self._heard_out)
        return Standing(verdict="later" if awaited else "stop")
