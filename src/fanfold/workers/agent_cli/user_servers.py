"""Which of the MCP servers in a user's own CLI settings an agent gets. The CLI starts them itself."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from fanfold.core.protocols import Assignment
from fanfold.core.rights import MCP, Rule
from fanfold.core.values import Json
from fanfold.roles.tool_names import mcp_rule
from fanfold.workers.agent_cli.checkout import named
from fanfold.workers.agent_cli.events import MCP_SERVER


def granted(names: Sequence[str], assignment: Assignment) -> dict[str, list[str]]:
    """The servers that the agent gets, each with the tools that its role denies.

    Nothing tells which tools only read, so a read-only agent gets none. Those that the role names itself
    come over the link.
    """
    role, given = assignment.role, {}
    taken = {MCP_SERVER, *(server.name for server in role.servers)}
    for name in () if assignment.read_only else (name for name in names if name not in taken):
        prefix = mcp_rule(name, "").tool
        rules = [rule for each in role.rights.lists for rule in each.denied if _may_name(rule, prefix)]
        denied = [rule.tool.removeprefix(prefix) for rule in rules]
        if role.rights.offers(f"{prefix}*") and not any("*" in tool for tool in denied):
            given[name] = denied
    return given


def _may_name(rule: Rule, prefix: str) -> bool:
    start, star, _ = rule.tool.partition("*")
    return start.startswith(prefix) or (bool(star) and prefix.startswith(start))


def connectors(assignment: Assignment, pattern: str) -> list[str]:
    """The account's connectors that the role asks for, among the server names that fit `pattern`."""
    return [
        each.name for each in assignment.role.servers if each.is_connector and fnmatchcase(each.name, pattern)
    ]


def logs_in(server: Json, logins: Path) -> bool:
    """Whether the CLI may hold an OAuth login for `server`.

    Renewing one spends its refresh token, and a sandboxed CLI cannot save the next.
    """
    url = str(server.get("url", ""))
    given = (server.get(key) for key in ("headers", "http_headers", "env_http_headers"))
    headers = [name.lower() for each in given if isinstance(each, dict) for name in each if each[name]]
    if not url or "authorization" in headers or server.get("bearer_token_env_var"):
        return False
    if sys.platform == "darwin":  # The Keychain has them.
        return url.startswith("https:")
    with suppress(OSError):
        return f'"{url}"' in logins.read_text(errors="replace")
    return False


def limits_on(servers: Mapping[str, object], offline: bool) -> str | None:
    """The part of the first notice that says who goes without `servers`."""
    why = "--no-network" if offline else f"for read-only agents, and roles without {MCP}NAME"
    return named("MCP server", servers, why)
