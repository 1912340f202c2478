"""Slack, over Socket Mode."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fanfold.core.channel import Address, ChannelOptions, Deliver, SendLater
from fanfold.gateway.channels.requirements import load_sdk, take_tokens
from fanfold.gateway.channels.slack_events import escape
from fanfold.gateway.channels.splitting import split

if TYPE_CHECKING:
    from fanfold.gateway.channels.slack_client import SlackClient

LIMIT = 4_000


def _import_client() -> "type[SlackClient]":
    from fanfold.gateway.channels.slack_client import SlackClient

    return SlackClient


class SlackChannel:
    def __init__(self, options: ChannelOptions) -> None:
        self._options = options
        self._client: SlackClient | None = None

    async def prepare(self) -> None:
        bot_token, app_token = take_tokens("SLACK_BOT_TOKEN", "SLACK_APP_TOKEN")
        self._client = (await load_sdk("slack", _import_client))(self._options, bot_token, app_token)
        await self._client.sign_in()

    async def listen(self, deliver: Deliver) -> None:
        assert self._client, "prepare comes first"
        await self._client.listen(deliver)

    def split(self, text: str) -> Sequence[str]:
        return split(text, LIMIT, escape)

    async def send(self, to: Address, part: str, key: str) -> None:
        """Slack documents no way to drop a repeat, so `key` is not used."""
        if not self._client:
            raise SendLater("Slack is not signed in to yet.")
        await self._client.send(to, escape(part))

    async def aclose(self) -> None:
        if self._client:
            await self._client.aclose()
