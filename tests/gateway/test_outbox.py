import asyncio

import pytest

from fanfold.core.channel import Address, Peer, SendLater, Undeliverable
from fanfold.core.secrets import Redactor
from fanfold.gateway.outbox import Outbox
from fanfold.gateway.records import Thread
from fanfold.gateway.store import Store


class Flaky:
    def __init__(self, *faults):
        self.faults, self.sent, self.keys = list(faults), asyncio.Queue(), []

    def split(self, text):
        return text.split()

    async def send(self, to, part, key):
        self.keys.append(key)
        if fault := self.faults and self.faults.pop(0):
            raise fault
        self.sent.put_nowait(part)


async def test_the_outbox_keeps_order_and_repeats_no_part(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "a-secret-of-some-length")
    store, thread = Store(tmp_path / "db"), Thread(Address(channel="c", peer=Peer("direct", "u")), chat=True)
    before = Flaky(None, SendLater("busy", 0), None, SendLater("busy", 600))
    with pytest.raises(ExceptionGroup):
        async with asyncio.TaskGroup() as tasks:
            outbox = Outbox(store, {"c": before}, Redactor(), tasks)
            for text in ("a b c", "refused", "\x1b[2Ja-secret-of-some-length"):
                outbox.send("reply", None, thread, text)
            assert [await before.sent.get() for _ in "ab"] == ["a", "b"]
            while before.faults:
                await store.flush()
            raise EOFError
    after = Flaky(None, Undeliverable("no such channel"))
    async with asyncio.TaskGroup() as tasks:
        await Outbox(store, {"c": after}, Redactor(), tasks).load()
    assert [after.sent.get_nowait() for _ in range(after.sent.qsize())] == ["c", "[redacted:SOME_TOKEN]"]
    assert before.keys[1] == before.keys[2] != before.keys[3] == after.keys[0]
    assert (await store.events(3))[0][1]["why"] == "no such channel"
    await store.aclose()
