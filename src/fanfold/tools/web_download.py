"""One bounded GET, to an address that has been checked."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from fanfold.core.text import one_line
from fanfold.tools.tool import Refusal, ToolError

BODY_BYTES = 5 * 2**20

_HEADERS = {"User-Agent": "fanfold", "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8"}


@dataclass(frozen=True, slots=True)
class Download:
    status: int
    kind: str
    charset: str | None
    location: str | None
    body: bytes


async def get(url: URL, may_connect: Callable[[str], bool]) -> Download:
    """It follows no redirect and uses no proxy: either would connect somewhere unchecked."""
    refused: list[str] = []
    opened: list[str] = []

    def open_socket(target: tuple[Any, ...]) -> socket.socket:
        # This is the address actually connected to, so DNS rebinding cannot evade the check.
        family, kind, protocol, _, (address, *_) = target
        if not may_connect(address):
            refused.append(address)
            raise PermissionError
        opened.append(address)
        return socket.socket(family, kind, protocol)

    try:
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(socket_factory=open_socket)) as session,
            session.get(url, headers=_HEADERS, allow_redirects=False) as response,
        ):
            body = bytearray()
            async for chunk in response.content.iter_chunked(2**16):
                body += chunk
                if max(len(body), response.content_length or 0) > BODY_BYTES:
                    raise ToolError(f"The page is over the limit of {BODY_BYTES // 2**20} MiB.")
            location = response.headers.get("Location")
            return Download(response.status, response.content_type, response.charset, location, bytes(body))
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        if refused and not opened:
            raise Refusal(
                f"{url.host} is at {refused[0]}, which is not a public address. "
                f"The user can allow it with --allow-fetch {url.host}"
            ) from None
        words = str(getattr(error, "message", "") or error).replace(str(url), "") or type(error).__name__
        raise ToolError(f"{url.host} could not be reached: {one_line(words)}") from None
