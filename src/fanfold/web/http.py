"""What every route shares: JSON responses, the body limit, and the checks of Host, Origin and token."""

import hmac
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fanfold.core.errors import UsageError
from fanfold.core.text import one_line
from fanfold.core.values import Json
from fanfold.store.mailboxes import MESSAGE_BYTES
from fanfold.web.page import page, policy

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?")


def json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(status: int, code: str, message: str) -> Response:
    return json_response({"error": {"code": code, "message": message}}, status)


@contextmanager
def as_bad_request() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        where = fault["loc"][-1] if fault["loc"] else "order"
        raise UsageError("bad_request", one_line(f"{where}: {fault['msg']}.")) from None


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MESSAGE_BYTES:
                raise UsageError("too_large", "A message is limited to 1 MiB.")
    except ClientDisconnect:
        raise UsageError("bad_request", "The body was cut short.") from None
    return bytes(body)


class SameOrigin:
    """Rejects requests from other sites. That includes other ports of this host, where agents run servers."""

    def __init__(self, app: ASGIApp, names: Collection[str]) -> None:
        self._app = app
        self._names = {*_LOOPBACK, *(name.lower() for name in names)}
        self._headers = {
            "content-security-policy": f"{policy(served=True)}; frame-ancestors 'none'",
            "referrer-policy": "no-referrer",
            "x-content-type-options": "nosniff",
            "cross-origin-opener-policy": "same-origin",
            "cross-origin-resource-policy": "same-origin",
            "cache-control": "no-store",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        refused = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refused or self._app)(scope, receive, with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # Any port is allowed, for tunnels. Checking the name is enough to stop DNS rebinding.
        parts, reached = _HOST.fullmatch(host), scope["server"][0]
        if not parts or (parts[1] or parts[2]) not in (*self._names, reached):
            return error_response(403, "foreign_host", "Use the address that `fanfold serve` printed.")
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return error_response(403, "foreign_origin", "Requests from other sites are refused.")
        return None


class BearerAuth:
    """The token comes only in a header: a cookie would go to every port of the host, a query into logs."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()
        self._page = page()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token):
            return await self._app(scope, receive, send)
        # Navigation cannot send the header. The browser gets the page without data, whose script can.
        if scope["path"] == "/":
            refused = Response(self._page, 401, media_type="text/html")
        else:
            refused = error_response(401, "no_token", "Send the token as `Authorization: Bearer TOKEN`.")
        refused.headers["www-authenticate"] = "Bearer"
        return await refused(scope, receive, send)
