"""The run's end of an agent's link."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fanfold.attempt.watch import Watch
from fanfold.core.calling import CallingPlace, Say, Work
from fanfold.core.conversation import ToolSpec
from fanfold.core.errors import UsageError
from fanfold.core.events import Called, Denied, Fetched, Heartbeat, Progressed, Spent
from fanfold.core.protocols import Place, Sink, Terms
from fanfold.core.rights import AGENT, MCP
from fanfold.core.state import AgentState
from fanfold.core.text import OUTPUT_BYTES, one_line
from fanfold.core.values import Json, Reason, Usage
from fanfold.fleet import delegation, mail
from fanfold.fleet.family import Family
from fanfold.fleet.playing import Playing
from fanfold.scheduling.repeats import ROUNDS, Repeats
from fanfold.scheduling.throttle import Call

_ACTIVITY_SECONDS = 0.5
_AUDITED_CHARS = 4_000


class AgentLink:
    """Lasts for one attempt. However much a worker says, what is stored stays bounded."""

    def __init__(self, family: Family, terms: Terms, attempt: int, seconds: float) -> None:
        self._family = family
        self._run = run = family.run
        self._agent = family.parent
        self._terms = terms
        self._attempt = attempt
        self.watch = Watch(seconds, run.settings.stall, self._heartbeat)
        self.told: list[int] = []
        """Mail that a CLI has been handed. It counts as delivered once a model has answered since."""
        self._throttle = run.throttles[terms.provider]
        self._call: Call | None = None
        self.allowed = 0
        """Tool calls, less those that were refused."""
        self._repeats = Repeats()
        self.playing: Playing
        """Set before the worker starts."""
        self._answer_hook: Callable[[Json], Awaitable[Json]] | None = None
        self._room = OUTPUT_BYTES
        self._held = ""
        self._activity = ""
        self._timer: asyncio.TimerHandle | None = None

    def log(self, text: str) -> None:
        self.alive()
        if self._room > 0:
            safe, self._held = self._run.redact.split(self._held + text)
            self._write(safe)

    def doing(self, activity: str) -> None:
        self.watch.alive()
        self._activity = activity
        if not self._timer:
            self._say()

    def alive(self) -> None:
        self._agent.active_at = time.time()
        self.watch.alive()
        if self.watch.stage == "asked":
            self.watch.stage = "streaming"

    def spent(self, usage: Usage) -> None:
        self.confirm_told()
        self._run.emit(Spent(self._agent.id, self._attempt, usage))
        self._run.spending.review(self._agent, usage)

    async def remember(self, record: Json) -> None:
        self._family.memory.add(record)
        await self._family.memory.flush()

    @asynccontextmanager
    async def permit(self) -> AsyncIterator[None]:
        await self._halt_if_held()
        async with AsyncExitStack() as stack:
            if waits := self._throttle.would_wait:
                self.doing(f"waiting its turn at {self._terms.provider}")
            with self.watch.resting():
                await self._family.slot_regained()
                call = await stack.enter_async_context(self._throttle.permit())
            await self._halt_if_held()
            if waits:
                self.doing("thinking")
            self._call = call
            self.watch.stage = "asked" if self._terms.permits_each_call else "working"
            try:
                yield
            finally:
                self._call, self.watch.stage = None, "working"

    def refused(self, retry_after: float | None) -> None:
        (self._call or self._throttle).refused(retry_after)

    def calling(self, tool: str, arguments: str) -> None:
        cut = f"… [{len(arguments):,} characters]" if len(arguments) > _AUDITED_CHARS else ""
        said = self._run.redact(arguments[:_AUDITED_CHARS]) + cut
        self.allowed += 1
        self._run.emit(Called(self._agent.id, one_line(tool), said))

    def denied(self, tool: str, why: str) -> None:
        self.allowed -= 1
        self._run.emit(Denied(self._agent.id, one_line(tool), one_line(self._run.redact(why), 1_000)))

    def fetched(self, url: str) -> None:
        if (url := self._run.redact(url[:_AUDITED_CHARS])) not in self._agent.pages:
            self._run.emit(Fetched(self._agent.id, url))

    async def vet(self, tool: str, arguments: Json) -> str | None:
        self.alive()
        if why := await self.playing.gate.before(tool, arguments):
            self.denied(tool, why)
        return why

    async def follow(self, tool: str, arguments: Json, result: str) -> str | None:
        return await self.playing.gate.after(tool, arguments, result)

    def answer_hooks(self, answer: Callable[[Json], Awaitable[Json]]) -> None:
        self._answer_hook = answer

    async def hook(self, event: Json) -> Json | None:
        return await self._answer_hook(event) if self._answer_hook else None

    def called(self, tool: str, arguments: str, result: str) -> None:
        self.alive()
        if self._repeats.circling(tool, arguments, result):
            call = one_line(f"{tool} {arguments}", 120)
            self.watch.trip(
                Reason("repeating", f"made the same calls, with the same results, {ROUNDS} times: {call}")
            )
        elif not self._terms.permits_each_call and (held := self._run.spending.hold_on(self._agent)):
            self.watch.trip(held)

    def mail(self) -> str | None:
        text, numbers = mail.peek(self._agent, self._family.hearing, self.told)
        self.told += numbers
        if self._terms.permits_each_call:
            self.confirm_told()
        return text

    def confirm_told(self) -> None:
        told, self.told = self.told, []
        mail.strike(self._run, self._agent, told)

    @property
    def tools(self) -> Sequence[ToolSpec]:
        seat = self._family.seat
        own = delegation.specs(self._run, self._family.role.rights) if not seat or seat.delegates else []
        tools = [*own, *(seat.desk.specs if seat and seat.desk else ()), *self.playing.tools]
        return list({tool.name: tool for tool in tools}.values())  # A team has its own SendMessage.

    async def call(self, tool: str, arguments: Json) -> str:
        servers = self.playing.servers if tool.startswith(MCP) else None
        # The other delegation tools only reach agents that are already there.
        gated = servers or tool == AGENT
        if gated and (why := await self.vet(tool, arguments)):
            raise UsageError("denied", why)
        self.alive()
        with self._noting_refusal(tool):
            seat = self._family.seat
            desk = seat.desk if seat else None
            desk = desk if desk and any(spec.name == tool for spec in desk.specs) else None
            lender = servers or desk or delegation.Delegation(self._family, self._waiting)
            result = await lender.call(tool, arguments)
        said = await self.follow(tool, arguments, result) if gated else None
        return f"{result}\n\n{said}" if said else result

    async def run_tasks(self, tasks: list[Json], plan: Json | None) -> Json:
        for task in tasks[: self._run.settings.max_delegated + 1]:
            if why := await self.vet(
                AGENT, {"prompt": task.get("prompt"), "subagent_type": task.get("role")}
            ):
                raise UsageError("denied", why)
        with self._noting_refusal(AGENT):
            return await delegation.Delegation(self._family, self._waiting).run_tasks(tasks, plan)

    def place(self, place: Place, env: Mapping[str, str]) -> Place:
        return _LinkedPlace(place, env, self.watch)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._write(self._held)
        self._held = ""

    @contextmanager
    def _noting_refusal(self, tool: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if error.code in ("spawn_refused", "role_unenforced"):
                self.denied(tool, error.message)
            raise

    @asynccontextmanager
    async def _waiting(self, children: Sequence[AgentState]) -> AsyncIterator[None]:
        with self.watch.resting():
            yield
        # A paused child is no result: with the call left unanswered, a resume makes it again. And a CLI
        # that got an answer would call its model next, with no permit.
        calls_model = self._terms.converses and not self._terms.permits_each_call
        if calls_model or any(child.status == "paused" for child in children):
            await self._halt_if_held()

    async def _halt_if_held(self) -> None:
        if held := self._run.spending.hold_on(self._agent):
            self.watch.trip(held)
            await asyncio.Future()  # Until the trip cancels the attempt.

    def _heartbeat(self) -> None:
        """Tells other processes, which see only the journal, when the agent was last active."""
        self._run.emit(Heartbeat(self._agent.id, at=self._agent.active_at))

    def _say(self) -> None:
        """Record the latest activity, and hold any next one back for a moment."""
        self._timer = None
        if self._activity and self._agent.phase == "working":
            self._run.emit(Progressed(self._agent.id, "working", one_line(self._run.redact(self._activity))))
            self._timer = asyncio.get_running_loop().call_later(_ACTIVITY_SECONDS, self._say)
        self._activity = ""

    def _write(self, text: str) -> None:
        if text and self._room > 0:
            data = text.encode(errors="replace")[: self._room]
            self._room -= len(data)
            if not self._room:
                data += f"\n[cut here: an attempt's log is limited to {OUTPUT_BYTES:,} bytes]\n".encode()
            self._run.recorder.log(self._agent.id, data)


@dataclass(frozen=True, slots=True)
class _LinkedPlace:
    """Its commands can reach the link, and their output is a sign of life."""

    inner: Place
    env: Mapping[str, str]
    watch: Watch

    @property
    def folder(self) -> Path:
        return self.inner.folder

    @property
    def root(self) -> Path:
        return self.inner.root

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdout: Sink,
        stderr: Sink | None = None,
        stdin: bytes | AsyncIterable[bytes] = b"",
        env: Mapping[str, str | None] | None = None,
        own: bool = False,
    ) -> int:
        return await self.inner.run(
            argv,
            stdout=partial(self._heard, stdout),
            stderr=partial(self._heard, stderr) if stderr else None,
            stdin=stdin,
            env={**self.env, **(env or {})},
            own=own,
        )

    async def call(self, work: Work, *, hear: Say, output: Sink, env: Mapping[str, str] | None = None) -> int:
        assert isinstance(self.inner, CallingPlace), "the preflight refuses a function at any other level"
        return await self.inner.call(work, hear=hear, output=output, env={**self.env, **(env or {})})

    @property
    def writable(self) -> Sequence[Path] | None:
        """What a sandbox has granted besides the root, for a worker with a sandbox of its own."""
        return getattr(self.inner, "writable", None)

    def may_read(self, path: Path) -> bool:
        return self.inner.may_read(path)

    def _heard(self, sink: Sink, data: bytes) -> None:
        self.watch.alive()
        sink(data)
