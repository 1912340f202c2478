"""One connection to one MCP server, through the official SDK. Importing this is slow."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
import httpx2
import mcp_types as types
from mcp import Client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from mcp.shared.message import SessionMessage

from fanfold.core import awake
from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Place
from fanfold.core.role import Server
from fanfold.core.secrets import WITHOUT_MODEL_KEYS
from fanfold.core.text import Capture, ending, inert, one_line
from fanfold.core.values import Json
from fanfold.isolation.stdio import LINE_BYTES, StdioProcess, open_stdio
from fanfold.tools.tool import RESULT_CHARS

START_SECONDS = 120.0
CALL_SECONDS = 600.0
_MAX_TOOLS = 1_000
_QUOTED_CHARS = 1_000
_NO_HANDSHAKE = (types.UNSUPPORTED_PROTOCOL_VERSION, types.METHOD_NOT_FOUND)

# With no handler, Python would print the SDK's tracebacks, and the addresses in them, on the terminal.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("client").addHandler(logging.NullHandler())


class Connection:
    """`serve` holds it open in a task of its own, so that the SDK's failures cancel nothing else."""

    def __init__(
        self, server: Server, secrets: Sequence[str], place: Place, log: Callable[[str], None]
    ) -> None:
        self.name = server.name
        self._server = server
        self._secrets = secrets
        self._place = place
        self._log = log
        self._client: Client | None = None
        self._process: StdioProcess | None = None
        self._output = Capture(8 * _QUOTED_CHARS)
        self._settled = asyncio.Event()
        self._closing = asyncio.Event()
        self._tools: list[types.Tool] | None = None
        self._error = ""
        self._status = ""

    async def serve(self) -> None:
        try:
            async with awake.timeout(START_SECONDS) as lift_timeout, AsyncExitStack() as stack:
                # The handshake first: some servers exit at the probe with which "auto" begins.
                try:
                    client = await stack.enter_async_context(self._open("legacy"))
                except Exception as error:
                    if getattr(_first(error), "code", None) not in _NO_HANDSHAKE:
                        raise
                    client = await stack.enter_async_context(self._open("auto"))
                self._tools = await _listed(client)
                lift_timeout()
                self._client = client
                self._settled.set()
                await self._closing.wait()
        except TimeoutError:
            self._error = f"it gave no answer in {START_SECONDS:g} s"
        except Exception as error:
            self._error = self._described(error)
        finally:
            self._client = None
            self._settled.set()

    def close(self) -> bool:
        """Ask `serve` to end. Returns False if it is still starting, and so will not notice."""
        self._closing.set()
        return self._settled.is_set()

    async def tools(self) -> list[types.Tool]:
        await self._settled.wait()
        if self._tools is None:
            raise self._failure("did not start", self._error)
        return self._tools

    async def call(self, tool: str, arguments: Json) -> str:
        if not self._client:
            raise self._failure("has stopped", self._error)
        self._status = ""
        try:
            async with awake.timeout(CALL_SECONDS):
                result = await self._client.call_tool(tool, arguments)
        except TimeoutError:
            raise self._failure(f"did not finish {tool}", f"no answer in {CALL_SECONDS:g} s") from None
        except Exception as error:  # Whatever a server sends, it is only this call that fails.
            raise self._failure(f"could not run {tool}", self._described(error)) from None
        text = Capture(RESULT_CHARS)
        wire = result.model_dump(by_alias=True, exclude_none=True)
        text.write(self._redact(_result_text(wire)).encode(errors="replace"))
        if result.is_error:
            raise FanfoldError("tool_error", text.text() or f"{tool} failed, and did not say why.")
        return text.text()

    def _open(self, mode: str) -> Client:
        transport = self._stdio() if self._server.command else self._http()
        return Client(transport, mode=mode, cache=None, validate_tool_results=False)

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async def note_status(response: httpx2.Response) -> None:
            if response.is_error and response.request.method == "POST":  # The SDK's errors leave it out.
                self._status = f"HTTP {response.status_code}: "

        http = await in_thread(  # It reads the certificates.
            httpx2.AsyncClient,
            headers=dict(self._server.headers),
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [note_status]},
        )
        url = self._server.url
        async with AsyncExitStack() as stack:
            if self._server.sse:
                transport = sse_client(
                    url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=LINE_BYTES
                )
            else:
                await stack.enter_async_context(http)
                transport = streamable_http_client(
                    url, http_client=http, max_sse_event_size=LINE_BYTES, keep_open_on_network_error=True
                )
            yield await stack.enter_async_context(transport)

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        """Replaces the SDK's transport, which would start the server outside the place."""
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage](0)
        outgoing, to_send = anyio.create_memory_object_stream[SessionMessage](0)
        asked: set[types.RequestId] = set()

        async def write(stdio: StdioProcess) -> None:
            async for each in to_send:
                if isinstance(each.message, types.JSONRPCRequest):
                    asked.add(each.message.id)
                stdio.send(each.message.model_dump_json(by_alias=True, exclude_unset=True))

        async def read(stdio: StdioProcess) -> None:
            with deliver:
                while line := await stdio.receive():
                    for message in self._messages(line, asked):
                        await deliver.send(SessionMessage(message))

        env = {**WITHOUT_MODEL_KEYS, **self._server.env}
        with deliver, incoming, outgoing, to_send:
            async with open_stdio(self._place, self._server.command, env, self._stray_output) as stdio:
                self._process = stdio
                pumps = asyncio.gather(write(stdio), read(stdio), return_exceptions=True)
                try:
                    yield incoming, outgoing
                finally:
                    pumps.cancel()
                    await asyncio.wait([pumps])
                    pumps.exception()

    def _messages(self, line: bytes, asked: set[types.RequestId]) -> list[types.JSONRPCMessage]:
        if len(line) > LINE_BYTES:  # The request that it answers is unknown, so fail them all.
            error = types.ErrorData(
                code=types.PARSE_ERROR, message=f"its answer is over {LINE_BYTES:,} bytes"
            )
            return [types.JSONRPCError(jsonrpc="2.0", id=asked.pop(), error=error) for _ in range(len(asked))]
        text = line.decode("utf-8-sig", errors="replace")
        try:
            message = types.jsonrpc_message_adapter.validate_json(text, by_name=False)
        except ValueError:
            self._stray_output(text)
            return []
        if isinstance(message, types.JSONRPCResponse | types.JSONRPCError) and message.id is not None:
            asked.discard(message.id)
        return [message]

    def _stray_output(self, line: str) -> None:
        line = ending(inert(self._redact(line)), _QUOTED_CHARS)
        self._output.write(f"{line}\n".encode())
        self._log(f"[{self.name}] {line}\n")

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text

    def _described(self, error: BaseException) -> str:
        if self._process and self._process.code is not None:
            return f"it exited with code {self._process.code}"
        error = _first(error)
        if isinstance(error, httpx2.HTTPStatusError):  # Its message has the URL, which may hold a secret.
            return f"HTTP {error.response.status_code}"
        words = str(error.__cause__ or error) if isinstance(error, MCPError) else str(error)
        return self._status + one_line(self._redact(words) or type(error).__name__, _QUOTED_CHARS)

    def _failure(self, what: str, why: str) -> FanfoldError:
        said = ending(self._output.text(), _QUOTED_CHARS)
        ended = not self._client or (self._process and self._process.code is not None)
        words = f" Its last words: {said}" if said and ended else ""
        return FanfoldError("server_failed", f"The MCP server {self.name} {what}: {why.rstrip('.')}.{words}")


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _listed(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    while client.server_capabilities.tools is not None:
        page = await client.list_tools(cursor=cursors[-1])
        tools |= {tool.name: tool for tool in page.tools}
        if max(len(tools), len(cursors)) > _MAX_TOOLS:
            raise ValueError(f"it lists more than {_MAX_TOOLS:,} tools")
        if not page.next_cursor or page.next_cursor in cursors:
            break
        cursors.append(page.next_cursor)
    return list(tools.values())


def _result_text(result: Json) -> str:
    """The text of a tool's JSON result. Other kinds of content are only named."""
    parts = [_block_text(block) for block in result.get("content", ())]
    if "structuredContent" in result and not any(parts):
        return json.dumps(result["structuredContent"], ensure_ascii=False)
    return "\n".join(parts)


def _block_text(block: Json) -> str:
    inner = block.get("resource", block)
    if "text" in inner:
        return str(inner["text"])
    about = ", ".join(str(inner[key]) for key in ("name", "uri", "mimeType") if key in inner)
    return f"[link: {about}]" if block["type"] == "resource_link" else f"[{block['type']} not shown: {about}]"
