"""A role's MCP servers during one attempt: their configuration, their connections and their tools."""

import asyncio
import hashlib
import importlib
import json
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.model import ToolSpec
from fanfold.core.protocols import Place
from fanfold.core.rights import MCP
from fanfold.core.role import Server
from fanfold.core.secrets import MODEL_KEYS
from fanfold.core.text import one_line
from fanfold.core.values import Json

_NAME_CHARS = 64
_SERVER_CHARS = 40
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}", re.ASCII)
_SECRET_NAME = re.compile(r"key|token|secret|passw|authorization|credential|cookie|(^|_)pat$", re.IGNORECASE)
_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@|[?&][^=&\s]*(?:key|token|secret|sig)[^=&\s]*=([^&\s]+)", re.I)
_SHORTEST_SECRET = 8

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
    if not (servers := [server for server in servers if not server.is_connector]):
        yield Connected()
        return
    ready = [expand_variables(server, os.environ) for server in servers]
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


def expand_variables(server: Server, environ: Mapping[str, str]) -> tuple[Server, list[str]]:
    """`server` with its variables filled in, and the secrets that it then holds, longest first."""
    named: list[tuple[str, str]] = []

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name in MODEL_KEYS:
            problem = "a model key, which no server is given. Put its key in a variable of another name"
        elif name not in environ and default is None:
            problem = f"which is not set. Export it, or write ${{{name}:-DEFAULT}}"
        else:
            named.append((name, environ.get(name) or default or ""))
            return named[-1][1]
        raise FanfoldError("server_failed", f"The MCP server {server.name} uses ${{{name}}}, {problem}.")

    fill = partial(_VARIABLE.sub, value)
    server = replace(
        server,
        command=tuple(map(fill, server.command)),
        env={name: fill(text) for name, text in server.env.items()},
        url=fill(server.url),
        headers={name: fill(text) for name, text in server.headers.items()},
    )
    named += [*server.env.items(), *server.headers.items()]
    secrets = {text.removeprefix("Bearer ").strip() for name, text in named if _SECRET_NAME.search(name)}
    for text in (server.url, *server.command, *server.env.values()):
        secrets.update(password or parameter for password, parameter in _IN_URL.findall(text))
    kept = (secret for secret in secrets if len(secret) >= _SHORTEST_SECRET and not secret.startswith("/"))
    return server, sorted(kept, key=len, reverse=True)


def tool_name(server: str, tool: str, taken: Container[str]) -> str:
    """`mcp__SERVER__TOOL` in a form that every model API accepts. If long or taken, it ends in a digest."""
    safe = partial(re.sub, r"[^A-Za-z0-9_-]", "_")
    name = plain = f"{MCP}{safe(server)}__{safe(tool)}"
    if len(plain) > _NAME_CHARS:
        plain = f"{MCP}{safe(server)[:_SERVER_CHARS]}__{safe(tool)}"
    digest = hashlib.sha256(json.dumps([server, tool]).encode())
    while len(name) > _NAME_CHARS or name in taken:
        name = f"{plain[: _NAME_CHARS - 7]}_{digest.hexdigest()[:6]}"
        digest.update(b"again")
    return name


def parameters(schema: Json) -> Json:
    """Model APIs want a plain object at the top. The server still checks calls against its own schema."""
    top = {key: part for key, part in schema.items() if key not in ("anyOf", "oneOf", "allOf", "$schema")}
    properties: Json = {}
    for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()), schema):
        if isinstance(branch, dict) and isinstance(branch.get("properties"), dict):
            properties |= branch["properties"]
    return top | {"type": "object", "properties": properties}
