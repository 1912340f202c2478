"""Codex's command line, billing and sandbox needs."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fanfold.core.cancellation import in_thread
from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError
from fanfold.core.path_view import seen_folder, seen_root, view_of
from fanfold.core.protocols import Assignment, Link, Needs, Outcome, Place, Terms, WorkerOptions
from fanfold.core.role import Enforcement, Role
from fanfold.core.text import one_line
from fanfold.core.values import Json, Reason
from fanfold.isolation.process import ProcessIsolation
from fanfold.models.prices import has_price
from fanfold.roles.instructions import project_instructions
from fanfold.roles.mcp_servers import CODEX_CONNECTORS
from fanfold.workers.agent_cli.checkout import extended, left_out
from fanfold.workers.agent_cli.command_files import with_hook_folders
from fanfold.workers.agent_cli.events import MCP_SERVER
from fanfold.workers.agent_cli.hooks import (
    AFTER,
    SERVERS_ENFORCEMENT,
    has_hooks,
    hook_not_run,
    hook_settings,
    needs_guard,
)
from fanfold.workers.agent_cli.model_access import (
    programs_in,
    with_clouds,
)
from fanfold.workers.agent_cli.nesting import can_nest, is_sandboxed
from fanfold.workers.agent_cli.trial import ask
from fanfold.workers.agent_cli.user_servers import altered_notice, connectors, granted
from fanfold.workers.agent_cli.worker import (
    ASK_SECONDS,
    NOT_LOGGED_IN,
    CliWorker,
    drop_keys_except,
)
from fanfold.workers.codex.config import Config, UserConfig
from fanfold.workers.codex.events import CodexReader, codex_home
from fanfold.workers.codex.hooks import READING, hook_states, listed_hooks, reads_by_shell
from fanfold.workers.codex.launch import Launch
from fanfold.workers.codex.login import CodexLogin
from fanfold.workers.codex.mount_points import keep_mount_points
from fanfold.workers.codex.overrides import (
    SETTINGS,
    exclude_variables,
    link_server,
    overrides,
    proxy_settings,
    role_settings,
)

_BILLED_KEY = "CODEX_API_KEY"  # With its own provider, Codex ignores OPENAI_API_KEY.
_LOGINS = {
    "Not logged in": NOT_LOGGED_IN,
    "ChatGPT": "subscription login",
    "Bedrock": "provider Amazon Bedrock",
    "API key": "API key stored by `codex login`",
}
# By default its databases lie beside its settings, in a folder that must stay read-only.
_DATABASES = "fanfold-databases"
_STATE = ("sessions", "thread-writer-locks", "tmp", "installation_id", _DATABASES)
_READ_ONLY_BY_DEFAULT = (".codex", ".agents", ".aws")
_INSTRUCTIONS = ("AGENTS.override.md", "AGENTS.md")
_TURNS = "codex has no turn limit of its own. fanfold stops it at --max-turns, perhaps a few calls late."
_OWN_LOOPBACK = "Each of codex's commands has a loopback of its own, and no other network."
_NO_NETWORK = "codex's own sandbox gives its commands no network, not even loopback."
_UNNESTED = (
    "Without bubblewrap, codex's own sandbox is off wherever fanfold's is on: commands have the network."
)
_RULES_ALTERED = (
    "This tree's .codex differs from your checkout's, so codex may not load it, and the project's rules "
    "would not hold. Bring that change into your checkout and resume, or use another --worker."
)


class CodexWorker(CliWorker):
    program = "codex"
    package = "@openai/codex"
    reader = CodexReader
    billed_keys = (_BILLED_KEY,)
    status = ("login", "status")

    def __init__(self, options: WorkerOptions) -> None:
        super().__init__(options)
        self._user: UserConfig
        self._config = Config()
        self._nests = True
        self._private_loopback = False

    @property
    def _online(self) -> bool:
        return self._config.sandbox_workspace_write.network_access and not self.options.no_network

    @property
    def _secrets(self) -> dict[str, str]:
        return {} if self.options.no_network else self._user.secrets

    @property
    def hidden(self) -> list[str]:
        unshared = (name for name in self._secrets if not self._shared.get(name))
        return list(dict.fromkeys((*super().hidden, *unshared)))

    async def terms(self) -> Terms:
        self._user = user = await in_thread(UserConfig, self.options.folder)
        self._config, offline = user.values, self.options.no_network
        # Only its own sandbox can keep its commands off the network while it reaches the model.
        self._nests = offline or await can_nest(self.program)
        needed = await in_thread(_needs, user.values, [] if offline else user.words())
        keeper = await self.keep_login(CodexLogin(self.command))
        terms, keeper.pays = await self._billing()
        notices = [*terms.notices, _TURNS]
        if not self._nests:
            notices.append(_UNNESTED)
        elif not self._online:
            self._private_loopback = not user.configures_proxy and await self._has_proxy()
            notices.append(_OWN_LOOPBACK if self._private_loopback else _NO_NETWORK)
        terms = replace(
            terms,
            provider=self._config.model_provider,
            needs=replace(needed, own_sandbox=self._nests),
            reads=_INSTRUCTIONS,
            notices=(*notices, *left_out(self.program, user.omissions(offline))),
        )
        if not (model := self.options.model or self._config.model):
            return terms
        return replace(terms, priced=await in_thread(has_price, model, "openai"))

    async def _has_proxy(self) -> bool:
        """A Codex that ignored the setting for its proxy would leave the network open."""
        argv = [*self.command, "features", "list", *overrides(proxy_settings(sockets=False))]
        async with ProcessIsolation().open(Path("/"), Path("/")) as place:
            said = (await ask(place, argv, self.environment() | dict(CodexLogin.env), ASK_SECONDS)).stdout
        return bool(re.search(r"^network_proxy\s(?!.*removed).*\strue$", said, re.MULTILINE))

    def enforcement(self, role: Role) -> Sequence[Enforcement]:
        tools = "codex's hook asks fanfold before each call"
        if reads_by_shell(role, role.read_only and self._nests):
            tools += "; it reads only through its shell, so any command may run, in its read-only sandbox"
        elif any(map(role.rights.offers, READING)) and not role.rights.frees("Bash"):
            tools += "; a plain cat, sed -n, ls or rg counts as Read, Glob or Grep"
        return (
            Enforcement("tools", tools),
            Enforcement("patterns", "codex's hook asks fanfold before each command and patch"),
            Enforcement("read-only", "codex's read-only sandbox, or fanfold's where that cannot start"),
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
        launch = await in_thread(self._plan, assignment)
        if launch.altered and self._user.has_rules and not (assignment.read_only or self.options.no_network):
            return Outcome(failure=Reason(Code.ROLE_UNENFORCED, _RULES_ALTERED))
        for notice in altered_notice(self.program, launch.altered_servers):
            link.log(f"{notice}\n")
        async with keep_mount_points(roots if launch.own_sandbox and not assignment.read_only else []):
            return await super().run(launch, link)

    def _plan(self, assignment: Assignment) -> Launch:
        """Blocking."""
        place, checkout = assignment.place, self._user.checkout
        altered = self._user.trusted and checkout.is_altered_in(place)
        # Codex does not read the instructions of a project that it is told not to trust.
        instructions = project_instructions(checkout.folders[-1], _INSTRUCTIONS) if altered else ""
        folders = (
            top / name for top in dict.fromkeys((place.root, place.folder)) for name in _READ_ONLY_BY_DEFAULT
        )
        servers = self._user.code.altered_in(place)
        notices = altered_notice(self.program, servers)
        return extended(
            assignment,
            Launch,
            briefing="\n\n".join(filter(None, [instructions, *notices, assignment.briefing])),
            own_sandbox=self._nests or not is_sandboxed(place),
            altered=altered,
            altered_servers=servers,
            opened=[
                view_of(place).inside(each)
                for each in folders
                if each.is_dir()
                and not each.is_symlink()
                and each != codex_home()
                and each.parent != Path.home()
            ],
        )

    async def command_line(self, assignment: Assignment, briefing: str, session: str | None) -> list[str]:
        command, *arguments = self.arguments(assignment, briefing, session)
        if not needs_guard(assignment.role):
            return [command, *arguments]
        events = [AFTER] if has_hooks(assignment.role) else []
        hooks = hook_settings(assignment.hook_command, *events)
        given = overrides({"features.hooks": True} | {f"hooks.{event}": hooks[event] for event in hooks})
        asking = [
            self._path,
            "app-server",
            *given,
            *overrides(SETTINGS | _databases() | self._trust(assignment)),
        ]
        found = await listed_hooks(assignment.place, asking, self.environment() | dict(CodexLogin.env))
        alone = assignment.read_only or self.options.no_network
        if not (states := hook_states(found, ours=len(hooks), alone=alone)):
            reason = hook_not_run(self.program, assignment.role)
            raise FanfoldError(reason.code, reason.message)
        if not (alone or assignment.role.rights.frees("Bash")):
            assert isinstance(assignment, Launch)
            assignment.scripts[:] = await in_thread(self._scripts, found, assignment.place)
        return [command, *given, *overrides({"hooks.state": states}), *arguments]

    def _scripts(self, hooks: Sequence[Json], place: Place) -> list[Path]:
        """What the user's hooks and `notify` run in the tree. Blocking."""
        checkout = self._user.checkout
        theirs = (str(hook.get("command")) for hook in hooks if hook.get("source") != "sessionFlags")
        files = checkout.files_run_by([*theirs, shlex.join(self._config.notify)])
        return [checkout.seen(path, place) for path in with_hook_folders(files)]

    async def _billing(self) -> tuple[Terms, bool]:
        """Who pays, and whether that is a subscription login."""
        config, provider = self._config, self._config.provider
        if provider.env_key or not provider.requires_openai_auth:
            key = provider.env_key
            paid = f", API key in {key}{'' if self._passes(key) else ' (missing)'}" if key else ""
            billing = one_line(f"provider {config.model_provider}{paid}")
            return self.billed(None, billing, provider.base_url), False
        printed = await self.ask_status(self.environment() | drop_keys_except())
        said = printed.stdout + printed.stderr
        login = next((login for sign, login in _LOGINS.items() if sign in said), None)
        key = _BILLED_KEY if self._passes(_BILLED_KEY) else None
        return self.billed(key, login, provider.base_url), not key and login == _LOGINS["ChatGPT"]

    def arguments(self, assignment: Assignment, briefing: str, session: str | None) -> list[str]:
        assert isinstance(assignment, Launch)
        config, place = self._config, assignment.place
        settings = self._user.carried | SETTINGS | _databases() | role_settings(assignment)
        settings |= self._trust(assignment) | {"mcp_servers": self._servers(assignment)}
        if self.hidden:
            settings |= exclude_variables(self.hidden, config.shell_environment_policy)
        if briefing:
            settings["developer_instructions"] = f"{config.developer_instructions}\n\n{briefing}".strip()
        if not assignment.own_sandbox:
            limits = ["--sandbox", "danger-full-access"]  # The place is in fanfold's.
        elif assignment.read_only:
            limits = ["--sandbox", "read-only"]
        else:
            limits = ["--sandbox", "workspace-write"]
            settings |= self._workspace(assignment)
        if assignment.read_only or self.options.no_network:
            # A hook, and a command that one of the user's rules allows, run outside the sandbox too.
            limits.append("--ignore-rules")
            settings |= {"features.hooks": needs_guard(assignment.role), "notify": []}
        if self.options.no_network:
            settings["web_search"] = "disabled"
        elif connectors(assignment, CODEX_CONNECTORS):
            settings["features.apps"] = True
        return [
            # Without --cd, a resumed session works in the folder where it began.
            *("exec", "--json", "--skip-git-repo-check", "--cd", str(seen_folder(place)), *limits),
            *overrides(settings),
            *(["--model", self.options.model] if self.options.model else []),
            *(["resume", session] if session else []),
            "-",
        ]

    def _workspace(self, launch: Launch) -> dict[str, Any]:
        """Where a writing agent's commands may write and connect."""
        place, roots = launch.place, self._config.sandbox_workspace_write.writable_roots
        own: dict[str, Any] = {"network_access": self._online or self._private_loopback}
        if (shared := getattr(place, "writable", None)) is not None:
            # Nested in fanfold's sandbox, Codex's fails to start if a writable root is read-only.
            roots = [*map(str, shared)]
            own |= {"exclude_slash_tmp": True, "exclude_tmpdir_env_var": True}
        # Not --add-dir, which stays writable after a resume, when that tree may be another agent's.
        own["writable_roots"] = [*roots, str(seen_root(place)), *map(str, launch.opened)]
        settings = {f"sandbox_workspace_write.{key}": value for key, value in own.items()}
        return settings | (proxy_settings(sockets=is_sandboxed(place)) if self._private_loopback else {})

    def _trust(self, assignment: Assignment) -> dict[str, Any]:
        """The tree is trusted as the checkout is, wherever it lies, unless its `.codex` has been altered."""
        assert isinstance(assignment, Launch)
        checkout = self._user.checkout
        level = {"trust_level": "untrusted" if assignment.altered else "trusted"}
        folders = (str(checkout.seen(folder, assignment.place)) for folder in checkout.folders)
        return {"projects": dict.fromkeys(folders, level)} if self._user.trusted else {}

    def _servers(self, launch: Launch) -> dict[str, Any]:
        """MCP servers run outside Codex's sandbox."""
        user, checkout = self._user, self._user.checkout
        intact = [name for name in user.servers if name not in launch.altered_servers]
        given = {} if self.options.no_network else granted(intact, launch)
        servers: dict[str, Any] = {}
        for name, server in self._config.mcp_servers.items():
            servers[name] = user.carried.get("mcp_servers", {}).get(name, {}) | {"enabled": name in given}
            if name in given:
                # With nobody to ask, its default would refuse every tool that is not marked read-only.
                mode = server.default_tools_approval_mode.replace("auto", "approve")
                servers[name] |= {
                    "default_tools_approval_mode": mode,
                    "disabled_tools": server.disabled_tools + given[name],
                }
                words = [server.command, *server.args]
                if (moved := checkout.moved(words, launch.place)) != words:
                    servers[name] |= {"command": moved[0], "args": moved[1:]}
        return servers | ({MCP_SERVER: link_server(launch.mcp_server)} if launch.mcp_server else {})

    def environment(self) -> dict[str, str | None]:
        provider = self._config.provider
        kept = (_BILLED_KEY, "OPENAI_API_KEY", provider.env_key, *provider.env_http_headers.values())
        keys = drop_keys_except(*(() if self.options.withhold_key else kept))
        return keys | self._config.model_access() | self._secrets

    def _passes(self, key: str) -> bool:
        return bool(self.environment().get(key, os.environ.get(key)))


def model_access() -> dict[str, str]:
    """Blocking."""
    return UserConfig().values.model_access()


def needs() -> Needs:
    """Blocking."""
    return _needs(UserConfig().values)


def _needs(config: Config, words: Sequence[str] = ()) -> Needs:
    home, daemon = codex_home(), Path(f"/tmp/codex-daemon-{os.getuid()}")
    with suppress(OSError):
        daemon.mkdir(mode=0o700, exist_ok=True)  # Codex's sandbox creates this folder to hide it.
        home.mkdir(exist_ok=True)
        # It opens this file for writing at every start, and fills it if it is empty.
        (home / "installation_id").open("a").close()
    skills = filter(os.path.isdir, (home / "skills", Path.home() / ".agents/skills"))
    own = Needs(
        program="codex",
        state=tuple(home / name for name in _STATE),
        programs=programs_in(words),
        credentials=(home, daemon, *skills),
        own_sandbox=True,
    )
    return with_clouds(own, config.clouds, os.environ)


def database_folder() -> Path:
    return codex_home() / _DATABASES


def _databases() -> dict[str, Any]:
    return {"sqlite_home": str(database_folder())}
