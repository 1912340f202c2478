"""Combines a role's keys for tools and MCP servers into the rights that it is granted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from fanfold.core.rights import AGENT, CHANGING, MCP, WRITES, Rights, Rule, ToolList
from fanfold.core.role import Role, Server
from fanfold.core.text import listing
from fanfold.roles import mcp_servers, opencode_permissions
from fanfold.roles.keys import Keys, Unreadable, boolean, choice, mapping, names, text
from fanfold.roles.mcp_servers import ConfiguredServers, ServerDefinition
from fanfold.roles.role_files import Document
from fanfold.roles.tool_lists import EVERYTHING, allowing, denying, intersection, restricted_to, widest
from fanfold.roles.tool_names import ToolNames, mcp_rule

_MODES = ("default", "manual", "acceptEdits", "auto", "dontAsk", "delegate", "bypassPermissions", "plan")
_SANDBOXES = ("read-only", "workspace-write", "danger-full-access")


@dataclass(frozen=True, slots=True)
class Grant:
    rights: Rights
    read_only: bool
    servers: tuple[Server, ...]
    tool_names: ToolNames


def grant(document: Document, configured: ConfiguredServers) -> Grant:
    keys = document.keys
    own: dict[str, Any] = keys.read("mcpservers", mcp_servers.declared, {})
    tool_names = ToolNames(lambda: [*own, *configured.definitions], document.copilot)
    tools = keys.read("tools", partial(_tools, keys, tool_names), ToolList())
    if tools.allowed is not None and not (document.copilot or isinstance(keys.entries["tools"].value, dict)):
        # Outside Copilot, declaring a server gives its tools, unless `tools` picks some of them.
        whole = [mcp_rule(name) for name in own if not _reaches(tools.allowed, name)]
        tools = ToolList((*tools.allowed, *whole), tools.denied)
    tools = reduce(intersection, _other_limits(keys, tool_names), tools)
    defined = _servers(keys, own, tools, configured)
    tools = intersection(tools, _filters(defined))
    rights = Rights((tools,) if tools != ToolList() else ())
    harmless = not (
        any(map(rights.offers, CHANGING))
        or (rights.offers(AGENT) and any(tools.allowing(AGENT)))
        or any(each.server.command for each in defined)
    )
    return Grant(rights, _only_reads(keys) or harmless, tuple(each.server for each in defined), tool_names)


def usable_tools(role: Role) -> list[str] | None:
    """What `role` may call, with its patterns but not its exceptions. None if it is unrestricted."""
    if not (role.rights.limited or role.read_only):
        return None
    allowed = reduce(intersection, role.rights.lists, ToolList()).allowed
    rules = EVERYTHING if allowed is None else allowed
    own = [mcp_rule(server.name) for server in role.servers]
    return [
        str(rule)
        for given in rules
        for rule in (own if given.tool == f"{MCP}*" else [given])
        if role.rights.offers(widest(rule)) and not (role.read_only and rule.tool in WRITES)
    ]


def _tools(keys: Keys, tool_names: ToolNames, value: Any) -> ToolList:
    if value and isinstance(value, dict):
        return opencode_permissions.switches(value, tool_names)
    return allowing(value or None, tool_names, keys.warn)


def _other_limits(keys: Keys, tool_names: ToolNames) -> list[ToolList]:
    parsers = {
        "disallowedtools": lambda value: denying(value, tool_names, keys.warn),
        "permission": lambda value: opencode_permissions.permission(value, tool_names, keys.warn),
        "agents": _agents,
        "websearch": _web_search,
        "features": _features,
    }
    return [keys.read(key, parse, ToolList()) for key, parse in parsers.items() if key in keys]


def _agents(value: Any) -> ToolList:
    """Copilot's list of the roles that it may start. Codex's table of that name sizes its own sub-agents."""
    if isinstance(value, dict):
        return ToolList()
    roles = names(value)
    return ToolList() if "*" in roles else restricted_to(AGENT, (Rule(AGENT, role) for role in roles))


def _web_search(value: Any) -> ToolList:
    off = choice("disabled", "cached", "indexed", "live", "true", "false")(value) in ("disabled", "false")
    return ToolList(None, (Rule("WebSearch"),) if off else ())


def _features(value: Any) -> ToolList:
    """Codex's `features` table, which can turn tools off."""
    switches = {"shell_tool": "Bash", "multi_agent": AGENT, "web_search_request": "WebSearch"}
    given = mapping(value)
    return ToolList(
        None, tuple(Rule(tool) for key, tool in switches.items() if not boolean(given.get(key, "on")))
    )


def _only_reads(keys: Keys) -> bool:
    if keys.read("sandboxworkspacewrite", mapping, dict[str, Any]()).get("network_access") == "false":
        keys.warn("network_access is not applied. To cut off the network, run with --no-network.")
    profile = keys.read("defaultpermissions", text, "").removeprefix(":")
    if profile not in ("", "read-only", "workspace", "danger-full-access"):
        raise keys.fault(keys.entries["defaultpermissions"], "names a profile, which cannot be applied here")
    modes = [
        keys.read("permissionmode", choice(*_MODES), ""),
        keys.read("sandboxmode", choice(*_SANDBOXES), ""),
    ]
    for mode in modes:
        if mode in ("bypassPermissions", "danger-full-access"):
            keys.warn(f"{mode} lifts nothing: its tools and the run's isolation still bind it.")
    return keys.read("readonly", boolean, False) or "plan" in modes or "read-only" in (*modes, profile)


def _reaches(rules: Sequence[Rule], server: str) -> bool:
    """Whether a rule names that server. The wildcard `mcp__*` does not count."""
    return any(f"{rule.tool}__".startswith(mcp_rule(server, "").tool) for rule in rules)


def _servers(
    keys: Keys, own: dict[str, Any], tools: ToolList, configured: ConfiguredServers
) -> list[ServerDefinition]:
    """The servers that the role declares, and the configured ones whose tools it lists."""
    named = [rule for rule in tools.allowed or () if rule.tool.startswith(MCP) and rule.tool != f"{MCP}*"]
    wanted = {name: {} for name in configured.definitions if _reaches(named, name)} | own if named else own
    asked = (rule.tool.split("__")[1] for rule in named)
    wanted = {name: {} for name in asked if mcp_servers.connector(name)} | wanted
    missing = [
        rule.tool.split("__")[1] for rule in named if not any(_reaches([rule], name) for name in wanted)
    ]
    defined: list[ServerDefinition | None] = []
    for name, given in wanted.items():
        every = mcp_rule(name).tool
        if None in tools.denying(every) or not (_reaches(named, name) or tools.allowing(every)):
            continue
        complete = mcp_servers.is_complete(given)
        if not complete and name not in configured.definitions:
            defined.append(mcp_servers.connector(name))
            missing += [] if defined[-1] else [name]
            continue
        try:
            if complete:
                defined.append(mcp_servers.define(name, given))
            else:
                shared = configured.definitions[name] | given
                defined.append(mcp_servers.define(name, shared, configured.sources[name]))
        except Unreadable as problem:
            if given:
                raise keys.fault(keys.entries["mcpservers"], str(problem)) from None
            keys.warn(f"The MCP server {name} is left out: its settings file {problem}.")
    if missing:
        unknown = listing(list(dict.fromkeys(missing)), 8)
        keys.warn(" ".join([f"No MCP server is defined for: {unknown}.", *configured.problems]))
    return list(filter(None, defined))


def _filters(defined: Sequence[ServerDefinition]) -> ToolList:
    """The limits that servers' own definitions set."""
    denied = tuple(mcp_rule(each.server.name, tool) for each in defined for tool in each.never)
    if all(each.only is None for each in defined):
        return ToolList(None, denied)
    allowed = (
        mcp_rule(each.server.name, tool)
        for each in defined
        for tool in (["*"] if each.only is None else each.only)
    )
    return ToolList(restricted_to(f"{MCP}*", allowed).allowed, denied)
