"""The tools of a role's MCP servers, for one attempt."""

import asyncio
import importlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.model import ToolSpec
from fanfold.core.protocols import Place
from fanfold.core.role import Server
from fanfold.core.text import one_line
from fanfold.core.values import Json
from fanfold.tools.mcp_text import filled, parameters, tool_name

_DESCRIPTION_CHARS = 4_000
_SECONDS_TO_CLOSE = 3.0


@dataclass(frozen=True, slots=True)
class Connected:
    specs: Sequence[ToolSpec] = ()
    _calls: dict[str, Callable[[Json], Awaitable[str]]] = field(default_factory=dict)

    async def call(self, name: str, arguments: Json) -> str:
        """Bounded text. A tool's error, a dead server or a timeout raises `FanfoldError`."""
        if name not in self._calls:
            raise FanfoldError("unknown_tool", f"No MCP server has a tool named {one_line(name)!r}.")
        return await self._calls[name](arguments)


@asynccontextmanager
async def connect(
    servers: Sequence[Server], place: Place, log: Callable[[str], None]
) -> AsyncIterator[Connected]:
    """Start all of `servers` at once, commands in `place`. Raises `server_failed` if one does not start."""
    if not servers:
        yield Connected()
        return
    ready = [filled(server, os.environ) for server in servers]
    await in_thread(importlib.import_module, "fanfold.tools.mcp_client")
    from fanfold.tools.mcp_client import Connection

    connections = [Connection(server, secrets, place, log) for server, secrets in ready]
    tasks = [asyncio.create_task(connection.serve()) for connection in connections]

    async def close() -> None:
        if all([connection.close() for connection in connections]):  # noqa: C419 (each must be asked)
            await asyncio.wait(tasks, timeout=_SECONDS_TO_CLOSE)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    try:
        specs, calls = [], dict[str, Callable[[Json], Awaitable[str]]]()
        for connection in connections:
            for tool in await connection.tools():
                name = tool_name(connection.name, tool.name, calls)
                calls[name] = partial(connection.call, tool.name)
                description = (tool.description or tool.title or tool.name)[:_DESCRIPTION_CHARS]
                specs.append(ToolSpec(name, description, parameters(tool.input_schema)))
        yield Connected(specs, calls)
    finally:
        await finish(close())
