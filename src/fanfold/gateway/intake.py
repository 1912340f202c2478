"""Taking a message: who is heard, how often, and in which session."""

import asyncio
import json
import logging

from fanfold.core.channel import Inbound
from fanfold.core.errors import UsageError
from fanfold.core.text import one_line
from fanfold.core.values import Reason
from fanfold.gateway.commands import Commands, command_in
from fanfold.gateway.config import Config
from fanfold.gateway.limits import DailyBudget, LimitError, Rate
from fanfold.gateway.outbox import Outbox, described
from fanfold.gateway.records import Answer, Message, Session, Thread
from fanfold.gateway.routing import route
from fanfold.gateway.sessions import Sessions
from fanfold.gateway.turns import Services

_log = logging.getLogger(__name__)


class Intake:
    def __init__(
        self,
        config: Config,
        services: Services,
        sessions: Sessions,
        outbox: Outbox,
        daily_budget: DailyBudget,
    ) -> None:
        self._config = config
        self._services = services
        self._store = services.store
        self._sessions = sessions
        self._outbox = outbox
        self._daily_budget = daily_budget
        self._commands = Commands(services, sessions)
        self._rate = Rate(config.rate_limit)
        self._complaints = Rate(1)
        self._in_order = asyncio.Lock()

    async def hear(self, inbound: Inbound) -> None:
        """From a chat service."""
        thread, sender = Thread(inbound.address, chat=True), (inbound.channel, inbound.sender)
        if not (inbound.addressed or self._follows(inbound, thread)) or not inbound.text.strip():
            return
        if not self._config.channels[inbound.channel].hears(inbound.sender):
            if not self._complaints.wait(sender):
                _log.warning("Ignored %s on %s, who is not in allow_from.", one_line(sender[1]), sender[0])
            return
        try:
            await self.accept(inbound, chat=True)
        except LimitError as error:
            if not self._complaints.wait(sender):  # Or a flood would be answered with a flood.
                self._outbox.post("refusal", None, thread, f"Not taken: {error} Send it again later.")

    async def accept(self, inbound: Inbound, *, chat: bool = False) -> Message:
        """Returns once it is stored. One that has come before gives what was stored then."""
        where = [chat, inbound.channel, inbound.account, inbound.peer.kind, inbound.peer.id]
        key = json.dumps([*where, inbound.id])
        async with self._in_order:
            known = await self._store.find(key)
            message = known[0] if known else self._take(inbound, key, Thread(inbound.address, chat))
        await self._store.flush()
        return message

    def _follows(self, inbound: Inbound, thread: Thread) -> bool:
        """In a thread that an agent is part of already, nobody has to name it again."""
        routed = route(self._config, inbound)
        talking = self._sessions.get(routed.session, routed.agent)
        in_thread = bool(inbound.thread or inbound.parent_peer)
        return bool(
            self._bound(thread, talking) or (in_thread and (talking.first or self._sessions.busy(talking)))
        )

    def _bound(self, thread: Thread, home: Session) -> Session | None:
        """Someone whom the bindings route to another role does not get this one's rights."""
        agents = self._sessions.subagents.values()
        return next((each for each in agents if each.bound == thread and each.parent == home.key), None)

    def _take(self, inbound: Inbound, key: str, thread: Thread) -> Message:
        routed = route(self._config, inbound)
        home = self._sessions.get(routed.session, routed.agent)
        here, command = self._bound(thread, home) or home, command_in(inbound.text)
        # Counted apart, so that whoever has sent too much can still say stop.
        if wait := self._rate.wait((inbound.channel, inbound.sender.lower(), bool(command))):
            most = self._config.rate_limit
            raise LimitError("rate_limited", f"Each sender may send {most:,} messages a minute.", wait)
        named = inbound.peer.kind != "direct" and (inbound.sender_name or inbound.sender)
        message = Message(
            key=key,
            id=inbound.id,
            session=here.key,
            agent=here.agent,
            thread=thread,
            text=self._services.redact(inbound.text),
            speaker=one_line(named, 80) if named and named != inbound.peer.id else None,
            mode=here.mode or self._config.queue_mode,
        )
        if not command:
            self._daily_budget.vet()
            self._sessions.submit(here, message)
        self._store.tell("message", here.key, id=message.id, agent=here.agent, to=described(thread.address))
        if command:
            try:
                answer = Answer(self._commands.obey(*command, message, home, here))
            except UsageError as error:
                answer = Answer(error.message, "failed", Reason(error.code, error.message))
            self._store.add(message)
            self._store.answer(key, answer)
            self._outbox.post("reply", here.key, thread, answer.text, messages=[message.id], **answer.facts)
        return message
