"""A gateway in this process, and ways to talk to it."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager
from pathlib import Path

from fanfold.core.channel import Inbound, Peer
from fanfold.gateway.config import Config
from fanfold.gateway.gateway import open_gateway
from tests.running import NATIVE

_IDS = itertools.count()


def inbound(text="hi", peer="direct:u1", channel="slack", parent=None, **more):
    kind, name = peer.split(":", 1)
    keys = {"id": str(next(_IDS)), "sender": name, **more}
    parent = parent and Peer(*parent.split(":", 1))
    return Inbound(channel=channel, peer=Peer(kind, name), text=text, parent_peer=parent, **keys)


class Talk:
    def __init__(self, gateway):
        self.gateway = gateway

    async def send(self, *args, **keys):
        return await self.gateway.intake.accept(inbound(*args, **keys))

    async def answer(self, message):
        return await self.gateway.sessions.answer(message.key)

    async def ask(self, *args, **keys):
        return await self.answer(await self.send(*args, **keys))

    async def events(self, kind, count=0):
        """Those of one kind, once there are `count` of them."""
        store, found, seen = self.gateway.store, [], 0
        while True:
            new_event = store.new_event
            batch = await store.events(seen)
            found += [event for _, event in batch if event["type"] == kind]
            if batch:
                seen = batch[-1][0]
            elif len(found) >= count:
                return found
            else:
                await new_event.wait()


@asynccontextmanager
async def talking(options=None, **config):
    options = {"model": NATIVE} | (options or {})
    async with open_gateway(Path.cwd(), Config.parse(config), options) as gateway:
        yield Talk(gateway)


class Latch:
    """Holds a script's replies back. The script runs in another thread."""

    def __init__(self):
        self.reached = []
        self._open = threading.Event()

    async def hold(self, mark=None):
        self.reached.append(mark)
        while not self._open.is_set():
            await asyncio.sleep(0.01)

    def open(self):
        self._open.set()


def said_by_people(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "user"]
