"""Getting what the gateway says to the thread that it is for."""

import asyncio
import logging
import random
import secrets
import time
from collections import deque
from collections.abc import Mapping

from fanfold.core.cancellation import in_thread
from fanfold.core.channel import Address, Channel, SendLater, Undeliverable
from fanfold.core.secrets import Redactor
from fanfold.core.text import inert
from fanfold.core.values import Json
from fanfold.gateway.records import Letter, Thread
from fanfold.gateway.store import Store

CHAT_CHARS = 24_000
"""More would flood a thread."""
GIVE_UP_SECONDS = 86_400
_LONGEST_WAIT = 300
_log = logging.getLogger(__name__)


class Outbox:
    """Each thread's letters go in order. One thread that cannot be reached holds up no other."""

    def __init__(
        self, store: Store, channels: Mapping[str, Channel], redact: Redactor, tasks: asyncio.TaskGroup
    ) -> None:
        self._store = store
        self._channels = channels
        self._redact = redact
        self._tasks = tasks
        self._queues: dict[Address, deque[Letter]] = {}

    async def load(self) -> None:
        for letter in (await self._store.all("letter", Letter)).values():
            self._queue(letter)

    def post(self, kind: str, session: str | None, thread: Thread, text: str, **facts: object) -> None:
        """It is stored with whatever else the caller writes before its next `await`."""
        text = inert(self._redact(text))
        self._store.tell(kind, session, **facts, to=described(thread.address), text=text)
        if thread.chat:
            cut = f"\n\n[Cut: {len(text):,} characters in all.]" if len(text) > CHAT_CHARS else ""
            letter = Letter(secrets.token_hex(8), thread.address, text[:CHAT_CHARS] + cut, time.time())
            self._store.put("letter", letter.key, letter)
            self._queue(letter)

    def _queue(self, letter: Letter) -> None:
        if letter.to.channel not in self._channels:
            return  # It stays stored, for when the channel is configured again.
        if letter.to not in self._queues:
            self._queues[letter.to] = deque()
            self._tasks.create_task(self._drain(letter.to))
        self._queues[letter.to].append(letter)

    async def _drain(self, to: Address) -> None:
        queue, channel = self._queues[to], self._channels[to.channel]
        while queue:
            letter = queue.popleft()
            try:
                for part in (await in_thread(channel.split, letter.text))[letter.sent :]:
                    await self._store.flush()  # Nothing is said that a stop could take back.
                    await self._send(channel, letter, part)
                    letter.sent += 1
                    self._store.put("letter", letter.key, letter)
            except Undeliverable as error:
                _log.warning("A reply to %s %s was not delivered: %s", to.channel, to.peer.id, error)
                self._store.tell("undelivered", None, to=described(to), text=letter.text, why=error.message)
            self._store.drop("letter", letter.key)
        del self._queues[to]

    async def _send(self, channel: Channel, letter: Letter, part: str) -> None:
        backoff = 1
        while True:
            try:
                return await channel.send(letter.to, part, f"{letter.key}-{letter.sent}")
            except SendLater as error:
                if time.time() - letter.at > GIVE_UP_SECONDS:
                    raise Undeliverable(f"Given up after a day. {error}") from None
                wait = backoff if error.retry_after is None else error.retry_after
            await asyncio.sleep(min(wait, GIVE_UP_SECONDS) * random.uniform(1, 1.2))
            backoff = min(backoff * 2, _LONGEST_WAIT)


def described(address: Address) -> Json:
    """In the keys of a posted message."""
    peer = {"kind": address.peer.kind, "id": address.peer.id}
    return {
        "channel": address.channel,
        "accountId": address.account,
        "peer": peer,
        "threadId": address.thread,
    }
