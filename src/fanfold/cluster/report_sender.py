"""A node's end of its attempts' lines. They go on working while the coordinator is away."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from fanfold.cluster.messages import News, Report, Standing, ToolCall
from fanfold.cluster.temporal import DEAD_SECONDS, Lost
from fanfold.cluster.wire import Wire, plain
from fanfold.core.cancellation import finish
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Event, Snapshotted
from fanfold.core.values import Json, Reason, Usage
from fanfold.executor.protocol import AttemptResult, Halted

GATHER_SECONDS = 1.0
"""News that nobody waits for is held this long, since each report is a record in Temporal."""
IDLE_SECONDS = 15
ALONE_SECONDS = 600
"""How long an attempt that needs its coordinator waits for it."""
_REPORT_SECONDS = 5
_ALONE = Reason("unavailable", "its node could not reach the run's coordinator")


class Relay:
    """Reports all of one run's attempts on this node together."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.reachable = True
        self._lines: dict[str, NodeReporter] = {}
        self._news = asyncio.Event()
        self._urgent = asyncio.Event()
        self._next = asyncio.Event()
        """Set when a report that has yet to start has ended."""

    @contextmanager
    def carrying(self, reporter: "NodeReporter") -> Iterator[None]:
        self._lines[reporter.name] = reporter
        try:
            yield
        finally:
            del self._lines[reporter.name]

    def soon(self) -> None:
        self._news.set()

    def now(self) -> None:
        self._news.set()
        self._urgent.set()

    async def sync(self) -> None:
        self.now()
        await self._next.wait()

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            for event, seconds in ((self._news, IDLE_SECONDS), (self._urgent, GATHER_SECONDS)):
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await event.wait()
            self._news.clear()
            self._urgent.clear()
            ended, self._next = self._next, asyncio.Event()
            if lines := list(self._lines.values()):
                await self._report(lines)
            ended.set()

    async def _report(self, lines: list["NodeReporter"]) -> None:
        reports = {reporter.name: reporter.report() for reporter in lines}
        try:
            standings = await self.wire.ask(
                self.wire.card.queue, "report", reports, dict[str, Standing], _REPORT_SECONDS
            )
        except FanfoldError:
            self.reachable = False
            return self.soon()
        self.reachable = True
        for reporter in lines:
            reporter.told(standings[reporter.name])
        return None


class NodeReporter:
    def __init__(
        self,
        name: str,
        standing: Standing,
        relay: Relay,
        stop: Callable[[], object],
        lend_slot: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.name = name
        self.ending: AttemptResult | None = None
        self.news: list[News] = []
        self._standing = standing
        self._relay = relay
        self._stop = stop
        self._lend_slot = lend_slot
        self._count = self._sent = 0
        self._taken: set[int] = set()
        self._used = Usage()
        self._active = time.monotonic()
        self._taken_up = True
        self._asks_first = False
        """Its worker waits for a permit before each model call, so its slice need not cut it off."""

    def report(self) -> Report:
        self._sent = self._count
        return Report(list(self.news), time.monotonic() - self._active)

    def told(self, standing: Standing) -> None:
        self._taken_up = standing.verdict == "go"
        if standing.verdict == "stop":
            self._stop()
        if standing.heard or self._taken_up:
            self._standing = standing
            self.news = [item for item in self.news if item.number > standing.heard]

    def note(self, event: Event) -> None:
        if not isinstance(event, Snapshotted):  # The coordinator reads that from the commit.
            self._add("event", {"kind": type(event).__name__, **plain(event)})

    def log(self, data: bytes) -> None:
        text, last = data.decode(errors="replace"), self.news[-1] if self.news else None
        if last and last.kind == "log" and last.number > self._sent and len(last.body) < 2**16:
            last.body += text
        else:
            self._add("log", text)

    def doing(self, activity: str) -> None:
        self._add("doing", activity)

    def alive(self) -> None:
        self._active = time.monotonic()

    def heartbeat(self) -> None:
        """Every report says when it was last active."""

    def spent(self, usage: Usage) -> None:
        self._used = usage
        self._add("spent", plain(usage))
        if self._limited:
            self._relay.now()

    async def remember(self, record: Json) -> None:
        self._add("remember", record)

    def mail(self) -> str | None:
        standing, self._asks_first = self._standing, True
        if not standing.numbers or self._taken.intersection(standing.numbers):
            return None
        self._taken.update(standing.numbers)
        self._add("took", standing.numbers)
        return standing.mail

    def held(self) -> Reason | None:
        cut_off = not (self._asks_first or self._in_touch or self._within_slice)
        return self._standing.held or (_ALONE if cut_off else None)

    async def ready(self) -> None:
        """Under a limit, the coordinator is asked before each call. While it is away, the slice decides."""
        deadline = time.monotonic() + ALONE_SECONDS
        while self._limited and (self._in_touch or not self._within_slice):
            await self._relay.sync()
            if self._in_touch:
                return
            if time.monotonic() > deadline:
                self._standing = replace(self._standing, held=_ALONE)
                return
            await asyncio.sleep(GATHER_SECONDS)

    async def call(self, tool: str, arguments: Json) -> str:
        return str(await self._call(ToolCall(self.name, tool, arguments)))

    async def run_tasks(self, tasks: list[Json], plan: Json | None) -> Json:
        return dict(await self._call(ToolCall(self.name, None, {"tasks": tasks, "plan": plan})))

    async def answer(self, ending: AttemptResult) -> None:
        self.ending = ending

    async def _call(self, call: ToolCall) -> Any:
        """These calls may be made again, so one that is lost simply is."""
        wire, deadline = self._relay.wire, None
        with self._lend_slot():
            while not deadline or time.monotonic() < deadline:
                await self._relay.sync()  # What led to the call is recorded before it.
                if not self._in_touch:
                    deadline = deadline or time.monotonic() + ALONE_SECONDS
                    await asyncio.sleep(GATHER_SECONDS)
                    continue
                name, request, deadline = secrets.token_hex(12), await wire.write(call), None
                try:
                    await wire.temporal.begin(
                        name, wire.card.queue, "call", wire.header, request, DEAD_SECONDS
                    )
                    answer = await wire.read(await wire.temporal.result(name), object)
                except Lost:
                    continue
                except asyncio.CancelledError:
                    await finish(wire.temporal.call_off(name))
                    raise
                await self._relay.sync()  # Or it would be handed mail about what it has just been told.
                return answer
        raise Halted(_ALONE.code, _ALONE.message)

    @property
    def _in_touch(self) -> bool:
        return self._relay.reachable and self._taken_up

    @property
    def _limited(self) -> bool:
        return (self._standing.usd, self._standing.tokens) != (None, None)

    @property
    def _within_slice(self) -> bool:
        usd, tokens = self._standing.usd, self._standing.tokens
        return (usd is None or (self._used.cost_usd or 0) < usd) and (
            tokens is None or self._used.tokens < tokens
        )

    def _add(self, kind: Any, body: object) -> None:
        self._count += 1
        self.news.append(News(self._count, kind, body))
        self._relay.soon()
