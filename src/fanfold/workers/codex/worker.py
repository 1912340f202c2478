"""Codex's command line, configuration overrides, billing and sandbox needs."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.path_view import seen_folder, seen_root, view_of
from fanfold.core.protocols import Assignment, Link, Needs, Outcome, Terms, WorkerOptions
from fanfold.core.rights import CHANGING
from fanfold.core.role import Enforcement, Role
from fanfold.core.text import one_line
from fanfold.formats.settings_file import read_toml
from fanfold.formats.textfile import read_text
from fanfold.models.prices import has_price
from fanfold.workers.agent_cli.events import MCP_SERVER
from fanfold.workers.agent_cli.hooks import (
    AFTER,
    SERVERS_ENFORCEMENT,
    has_hooks,
    hook_not_run,
    hook_settings,
    needs_guard,
)
from fanfold.workers.agent_cli.model_access import AWS, exact_patterns, secrets_named
from fanfold.workers.agent_cli.worker import (
    LINK_CALL_SECONDS,
    LINK_START_SECONDS,
    LINK_VARIABLE,
    NOT_LOGGED_IN,
    CliWorker,
    drop_keys_except,
)
from fanfold.workers.codex.events import CodexReader, codex_home
from fanfold.workers.codex.hooks import READING, hook_states, listed_hooks, reads_by_shell
from fanfold.workers.codex.login import CodexLogin
from fanfold.workers.codex.mount_points import keep_mount_points

_BILLED_KEY = "CODEX_API_KEY"  # With its own provider, Codex ignores OPENAI_API_KEY.
_LOGINS = {
    "Not logged in": NOT_LOGGED_IN,
    "ChatGPT": "subscription login",
    "Bedrock": "provider Amazon Bedrock",
    "API key": "API key stored by `codex login`",
}
_SETTINGS: dict[str, Any] = {
    "approval_policy": "never",  # What the sandbox denies stays denied.
    "agents.enabled": False,
    "features.multi_agent": False,
    "features.multi_agent_v2": False,
    "features.goals": False,
    "features.unbounded_connection_retries": False,
}
# By default its databases lie beside its settings, in a folder that must stay read-only.
_DATABASES = "fanfold-databases"
_STATE = ("sessions", "thread-writer-locks", "tmp", "installation_id", _DATABASES)
_OFFLINE = {"sandbox_workspace_write.network_access": False, "web_search": "disabled", "features.apps": False}
_UNNAMED_FEATURES = ("apps", "browser_use", "computer_use", "image_generation")
_INSTRUCTIONS = ("AGENTS.override.md", "AGENTS.md")
_TURNS = "codex has no turn limit of its own. fanfold stops it at --max-turns, perhaps a few calls late."
_NO_NETWORK = "codex's own sandbox gives its commands no network, not even loopback."


class _Provider(BaseModel):
    base_url: str | None = None
    env_key: str | None = None
    env_http_headers: dict[str, str] = {}
    requires_openai_auth: bool = False


class _Sandbox(BaseModel):
    network_access: bool = False
    writable_roots: list[str] = []
    exclude_slash_tmp: bool = False


class _ShellPolicy(BaseModel):
    exclude: list[str] = []
    filters: dict[str, str] = {}


class _Config(BaseModel):
    """The keys of the user's config.toml that matter here."""

    model: str | None = None
    model_provider: str = "openai"
    model_providers: dict[str, _Provider] = {}
    openai_base_url: str | None = None
    developer_instructions: str = ""
    mcp_servers: dict[str, Any] = {}
    sandbox_workspace_write: _Sandbox = _Sandbox()
    shell_environment_policy: _ShellPolicy = _ShellPolicy()

    @property
    def provider(self) -> _Provider:
        own = _Provider(base_url=self.openai_base_url, requires_openai_auth=True)
        return self.model_providers.get(
            self.model_provider, own if self.model_provider == "openai" else _Provider()
        )

    def model_access(self) -> dict[str, str]:
        named = exact_patterns([self.provider.env_key, *self.provider.env_http_headers.values()])
        return secrets_named(
            "CODEX_ACCESS_TOKEN", *named, *([AWS] if "bedrock" in self.model_provider else [])
        )


class CodexWorker(CliWorker):
    program = "codex"
    package = "@openai/codex"
    reader = CodexReader
    billed_keys = (_BILLED_KEY,)
    status = ("login", "status")

    def __init__(self, options: WorkerOptions) -> None:
        super().__init__(options)
        self._config = _Config()

    async def terms(self) -> Terms:
        self._config = await in_thread(_read_config)
        provider, needed = self._config.model_provider, await in_thread(needs)
        keeper = await self.keep_login(CodexLogin(self.command))
        terms, keeper.pays = await self._billing()
        terms = replace(terms, provider=provider, needs=needed, reads=_INSTRUCTIONS)
        if not (model := self.options.model or self._config.model):
            return terms
        return replace(terms, priced=await in_thread(has_price, model, "openai"))

    def enforcement(self, role: Role) -> Sequence[Enforcement]:
        tools = "codex's hook asks fanfold before each call"
        if reads_by_shell(role, role.read_only):
            tools += "; it reads only through its shell, so any command may run, in its read-only sandbox"
        elif any(map(role.rights.offers, READING)) and not role.rights.frees("Bash"):
            tools += "; a plain cat, sed -n, ls or rg counts as Read, Glob or Grep"
        return (
            Enforcement("tools", tools),
            Enforcement("patterns", "codex's hook asks fanfold before each command and patch"),
            Enforcement("read-only", "codex's read-only sandbox"),
            Enforcement("hooks", "fanfold runs them when codex's hook reports a call"),
            SERVERS_ENFORCEMENT,
            Enforcement("max turns", "fanfold counts model calls and stops codex; one more may have begun"),
            Enforcement("effort", "codex's model_reasoning_effort"),
        )

    async def run(self, assignment: Assignment, link: Link) -> Outcome:
        own, shared = self._config.sandbox_workspace_write, getattr(assignment.place, "writable", None)
        if shared is None:
            shared = own.writable_roots if own.exclude_slash_tmp else [*own.writable_roots, "/tmp"]
        view = view_of(assignment.place)
        roots = [root for root in map(Path, shared) if not view.is_mounted(root)]
        async with keep_mount_points([] if assignment.read_only else roots):
            return await super().run(assignment, link)

    async def command_line(self, assignment: Assignment, briefing: str, session: str | None) -> list[str]:
        command, *arguments = self.arguments(assignment, briefing, session)
        if not needs_guard(assignment.role):
            return [command, *arguments]
        events = [AFTER] if has_hooks(assignment.role) else []
        hooks = hook_settings(assignment.hook_command, *events)
        given = _overrides({"features.hooks": True} | {f"hooks.{event}": hooks[event] for event in hooks})
        asking = [self._path, "app-server", *given, *_overrides(_databases())]
        found = await listed_hooks(assignment.place, asking, self.environment() | dict(CodexLogin.env))
        alone = assignment.read_only or self.options.no_network
        if not (states := hook_states(found, ours=len(hooks), alone=alone)):
            reason = hook_not_run(self.program, assignment.role)
            raise FanfoldError(reason.code, reason.message)
        return [command, *given, *_overrides({"hooks.state": states}), *arguments]

    async def _billing(self) -> tuple[Terms, bool]:
        """Who pays, and whether that is a subscription login."""
        config, provider = self._config, self._config.provider
        online = config.sandbox_workspace_write.network_access and not self.options.no_network
        notices = [_TURNS] if online else [_TURNS, _NO_NETWORK]
        if provider.env_key or not provider.requires_openai_auth:
            key = provider.env_key
            paid = f", API key in {key}{'' if self._passes(key) else ' (missing)'}" if key else ""
            billing = one_line(f"provider {config.model_provider}{paid}")
            return self.billed(None, billing, provider.base_url, *notices), False
        printed = await self.ask_status(self.environment() | drop_keys_except())
        said = printed.stdout + printed.stderr
        login = next((login for sign, login in _LOGINS.items() if sign in said), None)
        key = _BILLED_KEY if self._passes(_BILLED_KEY) else None
        return self.billed(key, login, provider.base_url, *notices), not key and login == _LOGINS["ChatGPT"]

    def arguments(self, assignment: Assignment, briefing: str, session: str | None) -> list[str]:
        config, place = self._config, assignment.place
        settings: dict[str, Any] = _SETTINGS | _databases() | _role_settings(assignment)
        # MCP servers run outside the sandbox, and may start agents of their own.
        settings["mcp_servers"] = {name: {"enabled": False} for name in config.mcp_servers}
        if assignment.mcp_server:
            settings["mcp_servers"][MCP_SERVER] = _link_server(assignment.mcp_server)
        if self.hidden:
            settings |= _exclude_variables(self.hidden, config.shell_environment_policy)
        if briefing:
            settings["developer_instructions"] = f"{config.developer_instructions}\n\n{briefing}".strip()
        if assignment.read_only:
            limits = ["--sandbox", "read-only"]
        else:
            limits = ["--sandbox", "workspace-write"]
            roots = config.sandbox_workspace_write.writable_roots
            if (granted := getattr(place, "writable", None)) is not None:
                # Nested in fanfold's sandbox, Codex's fails to start if a writable root is read-only.
                roots = [*map(str, granted)]
                settings["sandbox_workspace_write.exclude_slash_tmp"] = True
                settings["sandbox_workspace_write.exclude_tmpdir_env_var"] = True
            # Not --add-dir, which stays writable after a resume, when that tree may be another agent's.
            settings["sandbox_workspace_write.writable_roots"] = [*roots, str(seen_root(place))]
        if assignment.read_only or self.options.no_network:
            # A hook, and a command that one of the user's rules allows, run outside the sandbox too.
            limits.append("--ignore-rules")
            settings |= {"features.hooks": needs_guard(assignment.role), "notify": []}
        if self.options.no_network:
            settings |= _OFFLINE
        return [
            # Without --cd, a resumed session works in the folder where it began.
            *("exec", "--json", "--skip-git-repo-check", "--cd", str(seen_folder(place)), *limits),
            *_overrides(settings),
            *(["--model", self.options.model] if self.options.model else []),
            *(["resume", session] if session else []),
            "-",
        ]

    def environment(self) -> dict[str, str | None]:
        provider = self._config.provider
        kept = (_BILLED_KEY, "OPENAI_API_KEY", provider.env_key, *provider.env_http_headers.values())
        return drop_keys_except(*(() if self.options.withhold_key else kept)) | self._config.model_access()

    def _passes(self, key: str) -> bool:
        return bool(self.environment().get(key, os.environ.get(key)))


def model_access() -> dict[str, str]:
    """Blocking."""
    return _read_config().model_access()


def _exclude_variables(names: Sequence[str], own: _ShellPolicy) -> dict[str, Any]:
    """Codex has two ways to list variables, and does not take both at once."""
    if own.filters:
        return {"shell_environment_policy.filters": own.filters | dict.fromkeys(names, "exclude")}
    return {"shell_environment_policy.exclude": [*own.exclude, *names]}


def needs() -> Needs:
    """Blocking."""
    home, daemon = codex_home(), Path(f"/tmp/codex-daemon-{os.getuid()}")
    with suppress(OSError):
        daemon.mkdir(mode=0o700, exist_ok=True)  # Codex's sandbox creates this folder to hide it.
        home.mkdir(exist_ok=True)
        # It opens this file for writing at every start, and fills it if it is empty.
        (home / "installation_id").open("a").close()
    return Needs(
        program="codex",
        state=tuple(home / name for name in _STATE),
        credentials=(home, daemon),
        own_sandbox=True,
    )


def database_folder() -> Path:
    return codex_home() / _DATABASES


def _databases() -> dict[str, Any]:
    return {"sqlite_home": str(database_folder())}


def _role_settings(assignment: Assignment) -> dict[str, Any]:
    """Settings that disable what the role does not grant, and what no hook would see."""
    role, rights = assignment.role, assignment.role.rights
    settings: dict[str, Any] = {"model_reasoning_effort": role.effort} if role.effort else {}
    if not needs_guard(role):
        return settings
    settings |= {f"features.{name}": False for name in _UNNAMED_FEATURES}
    if has_hooks(role) or not (rights.frees("WebSearch") and rights.frees("WebFetch")):
        settings["web_search"] = "disabled"  # It runs at the provider, and can open pages.
    if has_hooks(role) or not rights.frees("Bash"):
        settings["features.unified_exec_tty"] = False  # With no terminal, a command's stdin is closed.
    if not any(map(rights.offers, (*CHANGING, *READING))):
        settings["features.shell_tool"] = False
    if not rights.offers("Read"):
        settings["features.view_image"] = False
    return settings


def _overrides(settings: dict[str, Any]) -> list[str]:
    return [word for key, value in settings.items() for word in ("-c", f"{key}={_toml(value)}")]


def _link_server(command: Sequence[str]) -> dict[str, Any]:
    return {
        "command": command[0],
        "args": command[1:],
        "env_vars": [LINK_VARIABLE],
        "enabled": True,
        "required": True,
        "default_tools_approval_mode": "approve",
        # Offered directly. A call from a script would have to be polled, at the price of a turn each time.
        "omit_tools_from": ["code_mode", "deferred"],
        "supports_parallel_tool_calls": True,
        "startup_timeout_sec": LINK_START_SECONDS,
        "tool_timeout_sec": LINK_CALL_SECONDS,
    }


def _toml(value: object) -> str:
    """JSON is TOML but for the sign between a key and its value, and for escaped surrogates."""
    return json.dumps(value, ensure_ascii=False, separators=(",", "="))


def _read_config() -> _Config:
    try:
        return _Config.model_validate(read_toml(read_text(str(codex_home() / "config.toml"))))
    except (FanfoldError, ValueError):
        return _Config()  # Codex itself reports a broken file best.
