"""What every `Channel` must do, as tests. It needs pytest and pytest-asyncio."""

import asyncio
import logging
import os
import traceback
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pytest
import pytest_asyncio

from fanfold.core.channel import Address, Channel, ChannelOptions, Inbound, Peer, SendLater, Undeliverable
from fanfold.core.errors import UsageError

__all__ = ["ChannelConformance", "ChatService", "Inbox", "Post"]

_TIMEOUT = 20

Build = Callable[[ChannelOptions], Channel]


@dataclass(frozen=True, slots=True)
class Post:
    """A message that the service accepted from the bot."""

    place: str
    text: str
    """As people would read it."""

    pings: bool = False
    unfurls: bool = False


class ChatService(Protocol):
    """A stand-in for a chat service. It refuses a post that is too long."""

    api_url: str
    env: Mapping[str, str]
    """The tokens that it accepts."""

    person: str
    """The id of the user who speaks in `say`."""

    pings: str
    """Text with every kind of mention that the service knows."""

    posts: Sequence[Post]

    async def connected(self) -> None:
        """Wait until the bot is listening."""

    async def say(self, text: str, *, direct: bool = False, mention: bool = True, bot: bool = False) -> str:
        """Someone writes in a channel, or directly. Returns the `Post.place` of a proper answer."""

    def refuse(self, status: int, retry_after: float | None = None) -> None:
        """Fail the next post: 429, 5xx, 403 for a lasting refusal, or 0 to hang up without an answer."""

    async def drop(self) -> None:
        """Break the bot's connection without warning."""

    async def ask_to_reconnect(self) -> None:
        """Tell the bot to move to a new connection, and send no more on this one."""

    async def revoke(self) -> None:
        """Accept the tokens no longer, and end the bot's connection."""

    async def stop(self) -> None:
        """Answer nothing from now on."""


@dataclass
class Inbox:
    """Stands for the gateway: `deliver` keeps what it is given, after failing `failures` times."""

    failures: int = 0
    failed: asyncio.Event = field(default_factory=asyncio.Event)
    overlapped: bool = False
    _busy: bool = False
    _known: dict[str, Inbound] = field(default_factory=dict)
    _fresh: asyncio.Queue[Inbound] = field(default_factory=asyncio.Queue)

    async def deliver(self, message: Inbound) -> None:
        if self.failures:
            self.failures -= 1
            self.failed.set()
            raise OSError("The disk is full.")
        self.overlapped |= self._busy
        self._busy = True
        await asyncio.sleep(0)
        self._busy = False
        if self._known.get(message.id) != message:
            self._known[message.id] = message
            self._fresh.put_nowait(message)

    async def next(self) -> Inbound:
        """The next message that is not an exact repeat."""
        return await asyncio.wait_for(self._fresh.get(), _TIMEOUT)


@pytest.mark.asyncio
class ChannelConformance:
    """Subclass it as `TestSomething`, with fixtures `service`, a `ChatService`, and `build`, the class."""

    @pytest_asyncio.fixture
    async def unprepared(
        self, build: Build, service: ChatService, monkeypatch: pytest.MonkeyPatch
    ) -> AsyncIterator[Channel]:
        for name, token in service.env.items():
            monkeypatch.setenv(name, token)
        channel = build(ChannelOptions(account="work", api_url=service.api_url))
        yield channel
        await channel.aclose()

    @pytest_asyncio.fixture
    async def channel(self, unprepared: Channel) -> Channel:
        await unprepared.prepare()
        return unprepared

    @pytest_asyncio.fixture
    async def inbox(self, channel: Channel, service: ChatService) -> AsyncIterator[Inbox]:
        inbox = Inbox()
        listening = asyncio.create_task(channel.listen(inbox.deliver))
        try:
            await service.connected()
            yield inbox
        finally:
            listening.cancel()
            with pytest.raises(asyncio.CancelledError):
                await listening

    @pytest_asyncio.fixture
    async def address(self, inbox: Inbox, service: ChatService) -> Address:
        await service.say("hello")
        return (await inbox.next()).address

    @pytest.mark.parametrize("direct", [True, False])
    async def test_a_message_is_heard_and_answered_where_it_was_said(
        self, channel: Channel, service: ChatService, inbox: Inbox, direct: bool
    ) -> None:
        text = "안녕, is a < b && c &gt; d?"
        place = await service.say(text, direct=direct, mention=not direct)
        heard = await inbox.next()
        assert (heard.text, heard.sender, heard.account) == (text, service.person, "work")
        assert heard.addressed
        assert (heard.peer == Peer("direct", service.person)) == direct
        await channel.send(Address.from_json(heard.address.to_json()), text, "key")
        assert list(service.posts) == [Post(place, text)]

    async def test_talk_among_people_is_not_addressed_and_bots_are_not_heard(
        self, channel: Channel, service: ChatService, inbox: Inbox, address: Address
    ) -> None:
        await channel.send(address, "its own words", "key")
        await service.say("another bot's words", bot=True)
        await service.say("lunch?", mention=False)
        heard = await inbox.next()
        assert (heard.text, heard.addressed) == ("lunch?", False)

    async def test_messages_come_one_at_a_time_and_in_order(self, service: ChatService, inbox: Inbox) -> None:
        texts = [str(number) for number in range(30)]
        for text in texts:
            await service.say(text)
        assert [(await inbox.next()).text for _ in texts] == texts
        assert not inbox.overlapped

    @pytest.mark.parametrize("how", ["drop", "ask_to_reconnect"])
    async def test_nothing_is_missed_across_a_reconnect(
        self, service: ChatService, inbox: Inbox, how: str
    ) -> None:
        await service.say("before")
        assert (await inbox.next()).text == "before"
        await getattr(service, how)()
        await service.say("meanwhile")
        await service.connected()
        await service.say("after")
        assert [(await inbox.next()).text for _ in range(2)] == ["meanwhile", "after"]

    async def test_a_message_that_could_not_be_stored_comes_again(
        self, service: ChatService, inbox: Inbox
    ) -> None:
        inbox.failures = 1
        await service.say("keep this", direct=True)
        await asyncio.wait_for(inbox.failed.wait(), _TIMEOUT)
        await service.ask_to_reconnect()
        assert (await inbox.next()).text == "keep this"

    async def test_a_long_reply_arrives_whole_and_pings_nobody(
        self, channel: Channel, service: ChatService, address: Address
    ) -> None:
        text = f"{service.pings} https://example.com/ <&> 😀\n" * 150
        parts = channel.split(text)
        for number, part in enumerate(parts):
            await channel.send(address, part, f"a key that is longer than some services take/{number}")
        assert " ".join(post.text for post in service.posts).split() == text.split()
        assert not any(post.pings or post.unfurls for post in service.posts)
        assert channel.split(text) == parts and not channel.split(" \n\t")

    async def test_a_failed_post_is_classified_and_not_retried(
        self, channel: Channel, service: ChatService, address: Address
    ) -> None:
        for status, wait in [(429, 7), (500, None), (503, None), (0, None)]:
            service.refuse(status, wait)
            with pytest.raises(SendLater) as raised:
                await channel.send(address, "hello", "key")
            assert raised.value.retry_after == wait
        service.refuse(403)
        with pytest.raises(Undeliverable):
            await channel.send(address, "hello", "key")
        assert not service.posts
        await channel.send(address, "hello", "key")
        assert [post.text for post in service.posts] == ["hello"]

    async def test_its_tokens_leave_the_environment_before_anything_else_runs(
        self, unprepared: Channel, service: ChatService
    ) -> None:
        left: list[str] = []
        asyncio.get_running_loop().call_soon(lambda: left.extend(service.env.keys() & os.environ.keys()))
        await unprepared.prepare()
        assert not left

    async def test_a_missing_token_is_named(self, unprepared: Channel, service: ChatService) -> None:
        name = next(iter(service.env))
        del os.environ[name]
        with pytest.raises(UsageError, match=name):
            await unprepared.prepare()
        assert not service.env.keys() & os.environ.keys()

    @pytest.mark.parametrize("how", ["revoke", "stop"])
    async def test_a_failed_sign_in_is_a_usage_error_that_shows_no_token(
        self, unprepared: Channel, service: ChatService, caplog: pytest.LogCaptureFixture, how: str
    ) -> None:
        caplog.set_level(logging.DEBUG)
        await getattr(service, how)()
        with pytest.raises(UsageError) as raised:
            await unprepared.prepare()
        shown = caplog.text + "".join(traceback.format_exception(raised.value))
        assert not any(token in shown for token in service.env.values())

    async def test_listening_ends_when_the_tokens_are_revoked_and_logs_none(
        self, unprepared: Channel, service: ChatService, caplog: pytest.LogCaptureFixture
    ) -> None:
        caplog.set_level(logging.DEBUG)
        await unprepared.prepare()
        listening = asyncio.create_task(unprepared.listen(Inbox().deliver))
        await service.connected()
        await service.revoke()
        with pytest.raises(UsageError) as raised:
            await asyncio.wait_for(listening, _TIMEOUT)
        shown = caplog.text + "".join(traceback.format_exception(raised.value))
        assert not any(token in shown for token in service.env.values())
