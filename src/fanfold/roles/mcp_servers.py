"""MCP servers as five ecosystems define them, in a role or in their own settings."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from fanfold.core.errors import UsageError
from fanfold.core.role import Server
from fanfold.roles.keys import Unreadable, boolean, canonical, mapping, names, text, texts, within_limit
from fanfold.roles.role_files import read_table

CODEX_CONNECTORS, CLAUDE_CONNECTORS = "codex_apps", "claude_ai_*"
_VARIABLE = re.compile(r"\$\{\{ *(?:secrets|vars?)\.(\w+) *\}\}|\$?\{env:(\w+)\}")
_BARE_VARIABLE = re.compile(r"(?<!\S)\$([A-Z_][A-Z0-9_]*)\b")


@dataclass(frozen=True, slots=True)
class ServerDefinition:
    server: Server
    only: Sequence[str] | None = None
    """The tools that the definition allows, or None for all."""
    never: Sequence[str] = ()


@dataclass
class ConfiguredServers:
    """The servers in `files`, which are read when a role first needs them. An earlier file wins."""

    files: Sequence[Path]
    project: Path
    problems: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    """The file that each of `definitions` is from."""

    @cached_property
    def definitions(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path in filter(os.path.isfile, self.files):
            try:
                table = read_table(path)
                own = mapping(mapping(table.get("projects")).get(str(self.project)))
                for key in ("mcpServers", "mcp_servers", "mcp", "servers"):
                    given = mapping(table.get(key)) | mapping(own.get(key))
                    found = {name: one for name, one in given.items() if isinstance(one, dict)} | found
                    self.sources = dict.fromkeys(found, str(path)) | self.sources
            except UsageError as error:
                self.problems.append(error.message)
            except Unreadable as problem:
                self.problems.append(f"{path} {problem}.")
        return found


def declared(value: Any) -> dict[str, dict[str, Any]]:
    """Each server's name, with as much of its definition as the role gives."""
    return within_limit(dict(_declared(value)))


def _declared(value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    for entry in value if isinstance(value, list) else [value]:
        if not isinstance(entry, dict):
            yield from ((name, {}) for name in names(entry))
        elif isinstance(entry.get("name"), str):
            yield entry["name"], {key: given for key, given in entry.items() if key != "name"}
        else:
            yield from ((name, mapping(given)) for name, given in entry.items())


def connector(name: str) -> ServerDefinition | None:
    """The account's connector of that name, if the name is of that kind."""
    known = any(fnmatchcase(name, pattern) for pattern in (CODEX_CONNECTORS, CLAUDE_CONNECTORS))
    return ServerDefinition(Server(name, source="your account")) if known else None


def is_complete(given: dict[str, Any]) -> bool:
    return any(canonical(key) in ("command", "url", "httpurl") for key in given)


def define(name: str, definition: dict[str, Any], source: str = "") -> ServerDefinition | None:
    """None if it is switched off. No error quotes a command, URL or variable, as any may hold a secret."""
    given = {canonical(key): value for key, value in definition.items()}
    if not boolean(given.get("enabled", "true")) or boolean(given.get("disable", "false")):
        return None
    url = text(given.get("httpurl") or given.get("url"))
    command = [*texts(given.get("command")), *texts(given.get("args"))] if given.get("command") else []
    kind = text(given.get("type") or given.get("transport")).lower()
    if not (command or url) or kind == "ws":
        raise Unreadable(f"should give the server {name!r:.60} a command, or a URL for HTTP")
    if command and given.get("cwd"):
        command = ["sh", "-c", 'cd "$0" && exec "$@"', text(given["cwd"]), *command]
    headers = _values(given.get("headers") or given.get("httpheaders"))
    headers |= {key: f"${{{text(to)}}}" for key, to in mapping(given.get("envhttpheaders")).items()}
    if token := text(given.get("bearertokenenvvar")):
        headers["Authorization"] = f"Bearer ${{{token}}}"
    env = {variable: f"${{{variable}:-}}" for variable in texts(given.get("envvars"))}
    server = Server(
        name,
        command=tuple(map(_with_variables, command)),
        env=env | _values(given.get("env") or given.get("environment")),
        url="" if command else _with_variables(url),
        headers=headers,
        sse=kind == "sse" or (kind in ("", "remote") and url.endswith("/sse")),
        source=source,
    )
    lists = [names(given[key]) for key in ("tools", "enabledtools", "includetools") if key in given]
    only = next((tools for tools in lists if "*" not in tools), None)
    return ServerDefinition(server, only, names(given.get("disabledtools") or given.get("disallowedtools")))


def _values(table: Any) -> dict[str, str]:
    return {
        key: _BARE_VARIABLE.sub(r"${\1}", _with_variables(text(to))) for key, to in mapping(table).items()
    }


def _with_variables(value: str) -> str:
    """Every dialect's way to name a variable, as `${NAME}`."""
    value = value.replace("${workspaceFolder}", ".")
    return _VARIABLE.sub(lambda match: f"${{{match[1] or match[2]}}}", value)
