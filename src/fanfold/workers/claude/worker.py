"""Claude Code's command line, environment, billing and sandbox needs."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.path_view import seen_root
from fanfold.core.protocols import Assignment, Needs, Terms
from fanfold.core.role import Enforcement, Role
from fanfold.core.text import one_line
from fanfold.core.values import Json
from fanfold.workers.agent_cli.events import MCP_SERVER
from fanfold.workers.agent_cli.hooks import AFTER, AFTER_FAILURE, SERVERS_ENFORCEMENT, hook_settings
from fanfold.workers.agent_cli.model_access import AWS, AZURE, GOOGLE_CLOUD, hide_from_commands, secrets_named
from fanfold.workers.agent_cli.worker import (
    LINK_CALL_SECONDS,
    LINK_START_SECONDS,
    LINK_VARIABLE,
    NOT_LOGGED_IN,
    CliWorker,
    drop_keys_except,
)
from fanfold.workers.claude.events import (
    LINK_TOOLS,
    WEB,
    WRITING,
    ClaudeReader,
    is_offered,
    needs_hook,
    priced_model,
)
from fanfold.workers.claude.login import LOGIN_TOKEN, ClaudeLogin, claude_home

_BILLED_KEYS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY")
_SUBSCRIPTION = "subscription login"
# Tools are allow-listed, so that one added by a later version, say for starting agents, stays off.
_READING = ("Read", "Glob", "Grep")
_INSTRUCTIONS = ("CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md")
_ALIASES = ("default", "best", "haiku", "sonnet", "opus", "opusplan", "fable")
_OFFLINE_SHELL = str(Path(__file__).with_name("offline-shell"))
_CLOUDS = {"BEDROCK": AWS, "MANTLE": AWS, "ANTHROPIC_AWS": AWS, "VERTEX": GOOGLE_CLOUD, "FOUNDRY": AZURE}
_OFFLINE_NOTICE = (
    "With --no-network, claude runs without the project's .claude settings, "
    "and each of its commands has a loopback of its own."
)


class ClaudeWorker(CliWorker):
    program = "claude"
    package = "@anthropic-ai/claude-code"
    reader = ClaudeReader
    billed_keys = _BILLED_KEYS
    status = ("auth", "status")
    _bwrap: str | None = None
    _access: Mapping[str, str] = {}

    async def terms(self) -> Terms:
        self._access = await in_thread(model_access)
        if offline := self.options.no_network:
            self._bwrap = await in_thread(shutil.which, "bwrap")
            if not self._bwrap:
                raise UsageError(
                    "isolation_missing",
                    "The claude worker needs bubblewrap to keep its commands off the network. "
                    "Install it, or leave out --no-network.",
                )
        keeper = await self.keep_login(ClaudeLogin(self.command))
        terms, by_subscription = await self._billing()
        keeper.pays = by_subscription and not os.environ.get(LOGIN_TOKEN)
        notices = [*terms.notices, *([_OFFLINE_NOTICE] if offline else [])]
        priced = await in_thread(_is_priced, self.options.model)
        reads = () if offline else _INSTRUCTIONS
        return replace(terms, priced=priced, needs=needs(offline), reads=reads, notices=tuple(notices))

    def enforcement(self, role: Role) -> Sequence[Enforcement]:
        return (
            Enforcement("tools", "only the role's tools are offered"),
            Enforcement("patterns", "claude's hook asks fanfold before each call"),
            Enforcement("read-only", "tools that could change a file are withheld"),
            Enforcement("hooks", "fanfold runs them when claude's hook reports a call"),
            SERVERS_ENFORCEMENT,
            Enforcement("max turns", "claude's --max-turns"),
            Enforcement("effort", "claude's --effort"),
        )

    async def _billing(self) -> tuple[Terms, bool]:
        """Who pays, and whether that is a subscription login."""
        # Ask without the keys, to learn which login it would use instead.
        said = (await self.ask_status(self.environment() | drop_keys_except(LOGIN_TOKEN))).stdout
        try:
            status = dict(json.loads(said))
        except (ValueError, TypeError):
            status = {}
        if (provider := status.get("apiProvider", "firstParty")) != "firstParty":
            name = one_line(str(provider), 40)
            return Terms(billing=f"provider {name}", provider=name), False
        keys = () if self.options.withhold_key else _BILLED_KEYS
        key, login = next(filter(os.environ.get, keys), None), _login(status)
        terms = self.billed(key, login, os.environ.get("ANTHROPIC_BASE_URL"))
        return replace(terms, provider="anthropic"), not key and login == _SUBSCRIPTION

    def arguments(self, assignment: Assignment, briefing: str, session: str | None) -> list[str]:
        role, settings = assignment.role, Json()
        known = [*_READING, *(() if self.options.no_network else WEB), *WRITING, "Bash"]
        tools = [tool for tool in known if is_offered(assignment, tool)]
        if assignment.read_only:
            # Hooks are shell commands, and would run in the user's own folder.
            settings = {"disableAllHooks": True}
            limits = ["--permission-mode", "dontAsk"]
        else:
            # Allowing the file tools by name would let them write outside the tree.
            limits = ["--permission-mode", "acceptEdits"]
        # Where there is a hook, only the hook approves these.
        unasked = [] if needs_hook(role) else [tool for tool in tools if tool in (*WEB, "Bash")]
        if self.options.no_network:
            # These override the user's settings. The tree's are ignored: an agent could put a program there.
            env = {"CLAUDE_CODE_SHELL_PREFIX": _OFFLINE_SHELL, "FANFOLD_BWRAP": self._bwrap}
            settings = {"disableAllHooks": True, "env": env}
            limits += ["--setting-sources", "user"]
        if needs_hook(role):
            hooks = hook_settings(assignment.hook_command, AFTER, AFTER_FAILURE)
            # The guard resolves relative paths from the agent's folder, so every command must start there.
            env = settings.get("env", {}) | {"CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1"}
            settings = {"disableAllHooks": False, "hooks": hooks, "env": env}
        if role.effort:
            limits += ["--effort", "low" if role.effort == "minimal" else role.effort]
        if settings:
            limits += ["--settings", json.dumps(settings)]
        if assignment.mcp_server:
            unasked.append(f"{LINK_TOOLS}*")
            limits += ["--mcp-config", _mcp_config(assignment.mcp_server)]
        return [
            *("-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"),
            *("--tools", ",".join(tools), "--allowedTools", ",".join(unasked), *limits),
            *("--add-dir", str(seen_root(assignment.place)), "--max-turns", str(assignment.max_turns)),
            *("--strict-mcp-config", "--disable-slash-commands"),
            *(["--model", self.options.model] if self.options.model else []),
            *(["--append-system-prompt", briefing] if briefing else []),
            *(["--resume", session] if session else []),
        ]

    def environment(self) -> dict[str, str | None]:
        return drop_keys_except(LOGIN_TOKEN, *(() if self.options.withhold_key else _BILLED_KEYS)) | {
            **self._access,
            **hide_from_commands(self.hidden, "CLAUDE_ENV_FILE"),
            "CLAUDECODE": None,  # Set when fanfold itself runs under Claude Code.
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
            # Its memory is kept by folder, and a pooled tree serves one agent after another.
            "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
            "MCP_TIMEOUT": str(LINK_START_SECONDS * 1000),
        }


def _mcp_config(command: Sequence[str]) -> str:
    server = {
        "command": command[0],
        "args": command[1:],
        "env": {LINK_VARIABLE: f"${{{LINK_VARIABLE}}}"},  # Claude Code fills it in.
        "timeout": LINK_CALL_SECONDS * 1000,  # This also lifts the limit on a silent call.
        "alwaysLoad": True,  # Otherwise the tools are deferred behind a search tool that is not offered.
    }
    return json.dumps({"mcpServers": {MCP_SERVER: server}})


def model_access() -> dict[str, str]:
    """Blocking. A cloud's credentials are given only if the model is reached through that cloud."""
    env, helper = dict(os.environ), ""
    with suppress(OSError, ValueError, TypeError):
        settings = dict(json.loads((claude_home() / "settings.json").read_bytes()))
        helper = str(settings.get("apiKeyHelper"))
        env |= settings.get("env", {})
    clouds = (
        names
        for cloud, names in _CLOUDS.items()
        if str(env.get(f"CLAUDE_CODE_USE_{cloud}", "")).lower() not in ("", "0", "false")
    )
    own = r"ANTHROPIC_(?!ADMIN)\w+|CLAUDE_CODE_\w+|OTEL_\w+_HEADERS"
    return secrets_named(own, *clouds, *re.findall(r"\$\{?(\w+)", helper))


def needs(offline: bool = False) -> Needs:
    """Only its sessions are writable: even a new file in its home could be executed later."""
    return Needs(
        program="claude",
        state=(claude_home() / "projects",),
        conversations=(claude_home() / "projects",),
        credentials=(claude_home(), Path.home() / ".claude.json", Path.home() / "Library/Keychains"),
        own_sandbox=offline,
    )


def _is_priced(chosen: str | None) -> bool:
    """Blocking."""
    model = chosen or os.environ.get("ANTHROPIC_MODEL")
    if not model:
        with suppress(OSError, ValueError, LookupError, TypeError):
            model = str(json.loads((claude_home() / "settings.json").read_bytes())["model"] or "")
    model = re.sub(r"\[\w+\]$", "", model or "default")  # A suffix such as [1m] sets the context's size.
    model = os.environ.get(f"ANTHROPIC_DEFAULT_{model.upper()}_MODEL") or model
    return model.lower() in _ALIASES or ("claude" in model and priced_model(model) is not None)


def _login(status: Json) -> str | None:
    if status.get("loggedIn") is False:
        return NOT_LOGGED_IN
    if source := status.get("apiKeySource"):
        return f"API key from {one_line(str(source), 40)}"
    return _SUBSCRIPTION if status.get("authMethod") in ("claude.ai", "oauth_token") else None
