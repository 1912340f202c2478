"""Discord, as a bot."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fanfold.core.channel import Address, ChannelOptions, Deliver, SendLater
from fanfold.gateway.channels.requirements import load_sdk, take_tokens
from fanfold.gateway.channels.splitting import split

if TYPE_CHECKING:
    from fanfold.gateway.channels.discord_client import DiscordClient

LIMIT = 2_000
_NONCE_CHARS = 25


def _import_client() -> "type[DiscordClient]":
    from fanfold.gateway.channels.discord_client import DiscordClient

    return DiscordClient


class DiscordChannel:
    def __init__(self, options: ChannelOptions) -> None:
        self._options = options
        self._client: DiscordClient | None = None

    async def prepare(self) -> None:
        (token,) = take_tokens("DISCORD_BOT_TOKEN")
        self._client = (await load_sdk("discord", _import_client))(self._options)
        await self._client.sign_in(token)

    async def listen(self, deliver: Deliver) -> None:
        assert self._client, "prepare comes first"
        await self._client.listen(deliver)

    def split(self, text: str) -> Sequence[str]:
        return split(text, LIMIT)

    async def send(self, to: Address, part: str, key: str) -> None:
        if not self._client:
            raise SendLater("Discord is not signed in to yet.")
        await self._client.send(to, part, hashlib.sha256(key.encode()).hexdigest()[:_NONCE_CHARS])

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()
