"""Each session's queue: one turn at a time, in order, from a message's arrival to its answer."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from fanfold.core.cancellation import finish
from fanfold.core.errors import FanfoldError
from fanfold.core.values import Reason
from fanfold.gateway import replies
from fanfold.gateway.config import Config
from fanfold.gateway.limits import LimitError
from fanfold.gateway.outbox import Outbox
from fanfold.gateway.records import Answer, Message, Session, Turn
from fanfold.gateway.turns import ActiveTurn, Services
from fanfold.tools.toolset import ToolSet

MOST_WAITING = 20
QUIET_SECONDS = 0.5
"""How long `collect` waits for more."""
MOST_UNANSWERED = 10_000
_MOST_NOTES = 32
_STOPPED = Answer("✗ stopped on request", "stopped", Reason("stopped", "stopped on request"))
_log = logging.getLogger(__name__)

ToolsOf = Callable[[Session, Message], ToolSet | None]


def next_turn(waiting: Sequence[Message]) -> list[Message]:
    """Always the first. Others join it only in order, and only if one answer can serve them all."""
    first = waiting[0]
    alike = list(takewhile(lambda other: together(first, other), waiting))
    joins = [other.mode != "followup" for other in alike[1:]]
    # An interruption takes along all that it has overtaken.
    overtaken = max((at for at, other in enumerate(alike) if other.mode == "interrupt"), default=0)
    return alike[: 1 + overtaken + len(list(takewhile(bool, joins[overtaken:])))]


def together(one: Message, other: Message) -> bool:
    return one is other or (one.thread == other.thread and not (one.quiet or other.quiet))


@dataclass(slots=True)
class _Queue:
    messages: list[Message] = field(default_factory=list)
    """All that are unanswered, those of the turn included."""
    arrived_at: float = 0
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    active_turn: ActiveTurn | None = None
    task: asyncio.Task[Answer] | None = None


class Sessions:
    def __init__(
        self, config: Config, services: Services, outbox: Outbox, tasks: asyncio.TaskGroup, tools_of: ToolsOf
    ) -> None:
        self._config = config
        self._services = services
        self._store = services.store
        self._outbox = outbox
        self._tasks = tasks
        self._tools_of = tools_of
        self._lanes = asyncio.Semaphore(config.conversations), asyncio.Semaphore(config.subagents)
        self._queues: dict[str, _Queue] = {}
        self._answers: dict[str, asyncio.Future[Answer]] = {}
        self._all: dict[str, Session] = {}
        self.subagents: dict[str, Session] = {}

    @property
    def subagent_lane(self) -> asyncio.Semaphore:
        return self._lanes[True]

    async def load(self) -> None:
        self._all = await self._store.all("session", Session)
        self.subagents = {key: session for key, session in self._all.items() if session.name}
        for message in await self._store.unanswered():
            self._enqueue(message)
        for session in self.subagents.values():
            self.wake(session)

    def forget(self, session: Session) -> None:
        session.first, session.notes, session.turns = None, [], 0
        self._store.forget(session.key)
        self.save(session)

    def expire(self, before: float) -> None:
        """Remove the conversations that have been idle since then."""
        kept = {each.parent for each in self.subagents.values()}
        for session in [each for each in self._all.values() if each.idle_since < before and not each.name]:
            if session.key not in kept and session.key not in self._queues:
                self._remove(session)

    def _remove(self, session: Session) -> None:
        del self._all[session.key]
        self.subagents.pop(session.key, None)
        self._store.drop("session", session.key)
        self._store.forget(session.key)

    def get(self, key: str, agent: str) -> Session:
        return self._all.get(key) or Session(key=key, agent=agent, idle_since=time.time())

    def save(self, session: Session) -> None:
        self._all[session.key] = session
        if session.name:
            self.subagents[session.key] = session
        self._store.put("session", session.key, session)

    def busy(self, session: Session) -> bool:
        return bool((queue := self._queues.get(session.key)) and queue.messages)

    def submit(self, session: Session, message: Message) -> None:
        """Raises `LimitError`, having stored nothing, if there is no room for it."""
        if len(self._waiting(session)) >= MOST_WAITING:
            raise LimitError("queue_full", f"{MOST_WAITING} messages are waiting here already.", 10)
        if len(self._answers) >= MOST_UNANSWERED:
            raise LimitError("queue_full", f"The gateway has {MOST_UNANSWERED:,} messages to answer.", 60)
        if session.key not in self._all:
            self.save(session)
        self._store.add(message)
        queue = self._enqueue(message)
        if queue.active_turn and queue.task and all(together(message, each) for each in queue.messages):
            if message.mode == "steer" and all(each.mode == "steer" for each in self._waiting(session)):
                queue.active_turn.steer(message)
            elif message.mode == "interrupt" and not queue.active_turn.answered:
                queue.task.cancel()

    async def answer(self, key: str) -> Answer:
        """Of a message that has been taken. It returns once the answer is stored."""
        if coming := self._answers.get(key):
            await asyncio.shield(coming)
        found = await self._store.find(key)
        assert found and found[1]
        return found[1]

    def stop(self, session: Session) -> bool:
        """End its turn and drop what waits. Returns whether there was anything to stop."""
        if not (queue := self._queues.get(session.key)) or not queue.messages:
            return False
        ending = (
            queue.active_turn and queue.active_turn.answered
        )  # It has been paid for, so it is let through.
        if queue.task and not ending:
            queue.task.cancel()
        if dropped := self._waiting(session) if ending else list(queue.messages):
            if session.turn and not ending:
                session.turn, session.notes = None, [*session.notes, replies.prompt("stopped")]
            self._conclude(session, dropped, _STOPPED)
        return True

    def wake(self, session: Session) -> _Queue:
        if session.key not in self._queues:
            self._queues[session.key] = _Queue()
            self._tasks.create_task(self._serve(session, self._queues[session.key]))
        self._queues[session.key].woken.set()
        return self._queues[session.key]

    def _enqueue(self, message: Message) -> _Queue:
        queue = self.wake(self._all[message.session])
        queue.messages.append(message)
        queue.arrived_at = time.monotonic()
        self._answers[message.key] = asyncio.get_running_loop().create_future()
        return queue

    def _waiting(self, session: Session) -> list[Message]:
        queue, turn = self._queues.get(session.key), session.turn
        taken = turn.asked + turn.steered if turn else ()
        return [message for message in queue.messages if message.key not in taken] if queue else []

    async def _serve(self, session: Session, queue: _Queue) -> None:
        while queue.messages or await self._idle(session, queue):
            while (
                queue.messages
                and queue.messages[-1].mode == "collect"
                and (left := queue.arrived_at + QUIET_SECONDS - time.monotonic()) > 0
            ):
                await asyncio.sleep(left)
            async with self._lanes[bool(session.name)]:
                if queue.messages:
                    await self._take_turn(session, queue)
        del self._queues[session.key]

    async def _idle(self, session: Session, queue: _Queue) -> bool:
        """Whether to look at its queue again. An idle sub-agent is archived in the end."""
        if not session.name or session.bound:
            return False
        left = (
            0 if session.delete_after_run else session.idle_since + self._config.archive_after - time.time()
        )
        if left > 0:
            queue.woken.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await queue.woken.wait()
            return True
        self._remove(session)
        self._store.tell("archived", session.parent, subagent=session.key, run=session.run)
        return False

    async def _take_turn(self, session: Session, queue: _Queue) -> None:
        if not session.turn:
            session.turn = Turn([message.key for message in next_turn(queue.messages)], session.notes)
            session.notes, session.status = [], "running"
            self.save(session)
        turn = session.turn
        asked = [message for message in queue.messages if message.key in turn.asked]
        queue.active_turn = ActiveTurn(
            self._services, session, asked, lambda: self._tools_of(session, asked[-1])
        )
        task = queue.task = asyncio.create_task(self._guarded(queue.active_turn))
        try:
            await asyncio.wait([task])
        finally:  # The gateway is ending. The turn stays stored, and is taken up at the next start.
            task.cancel()
            await finish(asyncio.wait([task]))
            queue.task = queue.active_turn = None
        if session.turn is not turn:
            return  # It was stopped.
        session.turn = None
        if task.cancelled():  # It was interrupted. The next turn answers its messages too.
            session.notes = turn.notes + session.notes
            session.first = None if turn.first and not turn.begun else session.first
            self.save(session)
            return
        served = [message for message in queue.messages if message.key in turn.asked + turn.steered]
        self._conclude(session, served, task.result())

    async def _guarded(self, active_turn: ActiveTurn) -> Answer:
        await self._store.flush()  # Nothing is spent on a turn that a stop could take back.
        try:
            return await active_turn.take()
        except FanfoldError as error:
            return replies.failure(Reason(error.code, self._services.redact(error.message)))
        except Exception as error:
            _log.exception("A turn crashed")
            return replies.failure(Reason("error", f"fanfold crashed with {type(error).__name__}"))

    def _conclude(self, session: Session, served: Sequence[Message], answer: Answer) -> None:
        """With no `await`, so that the turn's end and its reply are stored together."""
        queue = self._queues[session.key]
        for message in served:
            queue.messages.remove(message)
            self._store.answer(message.key, answer)
            self._answers.pop(message.key).set_result(answer)
        session.status, session.idle_since, session.turns = answer.status, time.time(), session.turns + 1
        self.save(session)
        facts = answer.facts
        announced = session.name and not session.bound
        for thread in dict.fromkeys(message.thread for message in served if not message.quiet):
            if announced:
                text = replies.announcement(session, answer)
                self._outbox.post("result", session.parent, thread, text, subagent=session.key, **facts)
            else:
                ids = [message.id for message in served if message.thread == thread]
                self._outbox.post("reply", session.key, thread, answer.text, messages=ids, **facts)
        if announced and (parent := self._all.get(session.parent or "")):
            parent.notes = [*parent.notes, replies.note(session, answer)][-_MOST_NOTES:]
            self.save(parent)
