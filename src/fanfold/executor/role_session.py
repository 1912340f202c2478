"""What a role adds to an attempt: its tool guard, which also runs its hooks, and its MCP servers."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fanfold.core.model import ToolSpec
from fanfold.core.protocols import Link, Place
from fanfold.core.role import Role
from fanfold.tools.guard import ToolGuard

if TYPE_CHECKING:
    from fanfold.tools.mcp_servers import Connected


@dataclass(frozen=True, slots=True)
class RoleSession:
    guard: ToolGuard
    servers: "Connected | None" = None
    tools: Sequence[ToolSpec] = ()
    """Those of the servers' tools that the role may use."""


def runs_commands(role: Role) -> bool:
    return bool(role.hooks or any(server.command for server in role.servers))


@asynccontextmanager
async def open_role_session(role: Role, place: Place, agent: str, link: Link) -> AsyncIterator[RoleSession]:
    guard = ToolGuard(role, place, agent, link.log)
    if not role.servers:
        yield RoleSession(guard)
        return
    from fanfold.tools.mcp_servers import connect

    link.doing("starting its MCP servers")
    async with connect(role.servers, place, link.log) as servers:
        yield RoleSession(guard, servers, [spec for spec in servers.specs if role.rights.offers(spec.name)])
