"""A link's tools as an MCP server. The SDK is slow to import: import this module in a thread."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from fanfold.core.cancellation import finish
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Link
from fanfold.executor.link.client import MESSAGE_BYTES, check_size

# Claude Code runs a turn's calls in parallel only if they are marked read-only. That is safe here: a child
# has at most its parent's rights, and the run serialises its changes.
_PARALLEL = types.ToolAnnotations(read_only_hint=True)


class _Lines:
    """A connection, in the shape of the text files that the SDK's stdio transport takes."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, scope: anyio.CancelScope
    ) -> None:
        self._reader, self._writer, self._scope = reader, writer, scope

    async def __aiter__(self) -> AsyncIterator[str]:
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            while True:
                yield (await self._reader.readuntil()).decode(errors="replace")
        self._scope.cancel()

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        with suppress(ConnectionError):  # The reading side sees it too, and ends the calls.
            await self._writer.drain()


async def serve(link: Link, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Serve one client until it hangs up, which cancels its calls."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.parameters,
                annotations=_PARALLEL,
            )
            for tool in link.tools
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        # In a task of its own: the SDK cancels again at every await, which cuts the link's cleanup short.
        work = asyncio.create_task(run_call(call))
        try:
            return await asyncio.shield(work)
        finally:
            work.cancel()
            with anyio.CancelScope(shield=True):
                await finish(asyncio.wait([work]))

    async def run_call(call: types.CallToolRequestParams) -> types.CallToolResult:
        arguments, failed = call.arguments or {}, False
        try:
            check_size(len(json.dumps(arguments, ensure_ascii=False).encode()), MESSAGE_BYTES)
            text = await link.call(call.name, arguments)
        except FanfoldError as error:
            text, failed = error.message, True
        if mail := link.mail():  # A CLI has no other way to get mail during an attempt.
            text += f"\n\n{mail}"
        content = types.TextContent(text=text.encode(errors="replace").decode())
        return types.CallToolResult(content=[content], is_error=failed)

    server = Server("fanfold", on_list_tools=list_tools, on_call_tool=call_tool)
    with anyio.CancelScope() as scope:
        lines = cast(Any, _Lines(reader, writer, scope))
        async with stdio_server(lines, lines) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
