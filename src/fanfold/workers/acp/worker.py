"""Finding an ACP agent's program, and preparing its environment and sandbox needs."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.gc_tuning import bulk_import
from fanfold.core.protocols import Assignment, Link, Needs, Outcome, Place, Terms, WorkerOptions
from fanfold.core.role import Enforcement, Role
from fanfold.core.secrets import MODEL_KEYS
from fanfold.core.text import one_line
from fanfold.workers.agent_cli.hooks import SERVERS_ENFORCEMENT
from fanfold.workers.agent_cli.login import Variables, with_login
from fanfold.workers.agent_cli.model_access import OTHER_PROVIDERS, secrets_named
from fanfold.workers.agent_cli.staged_worker import merged
from fanfold.workers.agent_cli.trial import require_saving
from fanfold.workers.agent_cli.worker import CliWorker, drop_keys_except
from fanfold.workers.claude.worker import ClaudeWorker
from fanfold.workers.codex.login import CodexLogin
from fanfold.workers.codex.mount_points import keep_mount_points
from fanfold.workers.codex.worker import CodexWorker
from fanfold.workers.opencode.worker import OpenCodeWorker

# Maps the name of a program or its package to the worker whose folders it needs.
_KNOWN = {
    "claude-agent-acp": "claude",
    "claude-code-acp": "claude",
    "codex-acp": "codex",
    "gemini": "gemini",
    "gemini-cli": "gemini",
    "opencode": "opencode",
    "opencode-ai": "opencode",
}
# The workers that keep a login, and the arguments with which an adapter runs its own copy of their CLI.
_LOGINS: dict[str, tuple[type[CliWorker], Sequence[str]]] = {
    "claude": (ClaudeWorker, ["--cli"]),
    "codex": (CodexWorker, ["cli"]),
    "opencode": (OpenCodeWorker, []),
}
_WITHOUT_CONNECTORS = str(Path(__file__).with_name("codex-without-connectors"))
_NEVER_ASK = ("codex", "opencode")
_PROVIDERS = {"claude": "anthropic", "codex": "openai", "gemini": "google"}
# Gemini CLI replaces projects.json in its home, which must stay read-only. So it gets a home of links.
_GEMINI_HOME = """
home=$(mktemp -d) && mkdir "$home/.gemini" || exit
for each in "$0"/* "$0"/.env; do
    case $each in
        */projects.json*) ;;
        */oauth_creds.json) cp -p "$each" "$home/.gemini" ;;
        *) [ ! -e "$each" ] || ln -s "$each" "$home/.gemini" ;;
    esac
done
GEMINI_CLI_HOME=$home exec "$@"
"""
_NOTICE = (
    "An ACP agent reports its usage late or not at all, and may start agents of its own, which are not "
    "counted. fanfold tells its turns from its tool calls, so it may pass --max-turns."
)
_ASKING = (
    "fanfold answers its permission requests from the role. A forbidden call that it makes without asking "
    "cannot be stopped, but fails the task"
)


class AcpWorker:
    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._argv: list[str] = []
        names = (
            Path(word).name.partition("@")[0] for word in re.split(r"""[\s'"]""", options.argument or "")
        )
        self._name = next((name for name in names if name in _KNOWN), "")
        self._vendor = _KNOWN.get(self._name)
        self._cli: CliWorker | None = None
        self._own_folders: Sequence[Path] = ()
        """Those of an agent that is not known."""
        self._env: dict[str, str | None] = {"CLAUDECODE": None}  # Set when fanfold runs under Claude Code.

    async def prepare(self) -> Terms:
        words = _split(self._options.argument or "")
        if self._options.no_network:
            raise UsageError(
                "bad_option",
                "An ACP agent needs the network for its model, and fanfold cannot keep its commands off it. "
                "Leave out --no-network, or choose another --worker.",
            )
        terms = await in_thread(self._prepare, words)
        if self._vendor in _LOGINS:
            self._cli, own = await self._cli_of(self._vendor)
            terms = self._cli.adapter_terms(terms, own)
        return terms

    async def _cli_of(self, vendor: str) -> tuple[CliWorker, Terms]:
        """The worker of the CLI whose login the agent uses. It makes no attempt."""
        cli = _LOGINS[vendor][0](
            replace(self._options, model=self._options.model if vendor == "opencode" else None)
        )
        found = await in_thread(shutil.which, vendor)
        cli.command = [str(Path(found).absolute())] if found else self._own_cli(vendor)
        return cli, await cli.agree_terms()

    def _own_cli(self, vendor: str) -> list[str]:
        named = max((n for n, word in enumerate(self._argv) if self._name in word), default=0)
        return [*self._argv[: named + 1], *_LOGINS[vendor][1]]

    async def try_in(self, place: Place) -> None:
        if self._cli:
            await self._cli.try_in(place)
        await require_saving(self._name, self._own_folders, place)

    def _prepare(self, words: list[str]) -> Terms:
        if not (found := shutil.which(Path(words[0]).expanduser())):
            raise UsageError(
                "missing_program",
                f"The acp worker needs the program `{one_line(words[0])}`, which is not on PATH. "
                "Install it, or give its full path.",
            )
        self._argv = [str(Path(found).absolute()), *words[1:]]
        self._name = self._name or Path(words[0]).name
        named = [Path(word) for word in self._argv if word.startswith("/") and os.path.exists(word)]  # noqa: PTH110
        with bulk_import():
            import_module("fanfold.workers.acp.session")
        return Terms(
            billing=f"{self._name}'s own login{'' if self._options.withhold_key else ', or an exported key'}",
            provider=_PROVIDERS.get(self._vendor or "", f"acp:{self._name}"),
            enforces_read_only=False,
            needs=replace(self._known_agent_needs(), program=self._name, programs=tuple(named)),
            notices=(_NOTICE,),
        )

    def _known_agent_needs(self) -> Needs:
        """Let a known agent write only what its dedicated worker would allow."""
        if not self._vendor:
            self._env |= secrets_named() if self._options.withhold_key else secrets_named(OTHER_PROVIDERS)
            self._env |= CodexLogin.env  # It may run Codex, and could not save a renewed login.
            homes = (".{}", ".config/{}", ".local/share/{}", "Library/Application Support/{}")
            own = (
                Path.home() / form.format(re.sub(r"[-_]?(acp|cli)$", "", self._name) or self._name)
                for form in homes
            )
            self._own_folders = [folder for folder in own if folder.is_dir()]
            keychains = filter(Path.is_dir, [Path.home() / "Library/Keychains"])
            return Needs(credentials=(*self._own_folders, *keychains))
        worker = import_module(f"fanfold.workers.{self._vendor}.worker")
        self._env |= worker.model_access()
        if self._vendor == "codex":
            self._env["CODEX_SQLITE_HOME"] = str(worker.database_folder())
            codex = [path] if (path := os.environ.get("CODEX_PATH")) else self._own_cli("codex")
            self._env |= {"CODEX_PATH": _WITHOUT_CONNECTORS, "FANFOLD_CODEX": shlex.join(codex)}
            self._env["CODEX_CONFIG"] = _codex_config()
        elif self._vendor == "claude":
            self._env["CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION"] = "false"  # Each is a model call.
            self._env["ENABLE_CLAUDEAI_MCP_SERVERS"] = "false"
        elif self._vendor == "gemini":
            self._argv[:0] = ["sh", "-c", _GEMINI_HOME, str(worker.gemini_home())]
        needs: Needs = worker.needs()
        return needs

    def enforcement(self, role: Role) -> Sequence[Enforcement]:
        how = _ASKING
        if self._vendor in _NEVER_ASK:
            how = f"{self._name} runs commands without asking; the {self._vendor} worker can limit them"
        elif not role.rights.frees("Read"):
            how = "ACP agents read files without asking, so Read cannot be limited"
        return (
            Enforcement("tools", how, how == _ASKING),
            Enforcement("patterns", how, how == _ASKING),
            Enforcement("hooks", "an ACP agent asks about only some calls, and is told no reasons", False),
            SERVERS_ENFORCEMENT,
            Enforcement("max turns", "fanfold counts rounds of tool calls; one more turn may have begun"),
            Enforcement("effort", "the session's thought level, if the agent has that level"),
        )

    async def run(self, assignment: Assignment, link: Link) -> Outcome:
        from fanfold.workers.acp.session import Agent, attempt

        keys = drop_keys_except(*(("CLAUDE_CODE_OAUTH_TOKEN",) if self._options.withhold_key else MODEL_KEYS))
        meta, env = await self._cli.for_adapter(assignment, keys) if self._cli else ({}, keys)

        async def launch(login: Variables) -> tuple[Outcome, bool]:
            agent = Agent(
                name=self._name,
                argv=[*(self._cli.launcher if self._cli else ()), *self._argv],
                env={**env, **self._env, **login},
                model=self._options.model,
                meta=meta,
                vendor=self._vendor,
            )
            return await attempt(agent, assignment, link)

        # Codex's sandbox mounts folders in /tmp, and cannot make them inside fanfold's.
        async with keep_mount_points([Path("/tmp")] if self._vendor == "codex" else []):
            return await with_login(self._cli.keeper if self._cli else None, assignment, link, launch)

    async def aclose(self) -> None:
        """Nothing is kept between attempts."""
        return


def _codex_config() -> str:
    """The user's overrides for codex-acp's sessions, whose `features` replace those on its command line."""
    own = {}
    with suppress(ValueError, TypeError):
        own = dict(json.loads(os.environ.get("CODEX_CONFIG", "")))
    return json.dumps(merged(own, {"features": {"apps": False, "plugins": False}}))


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError("bad_option", f"The command after acp: cannot be split: {error}.") from None
    if not (words and words[0]):
        raise UsageError("bad_option", "The acp worker needs a command, as in --worker 'acp:gemini --acp'.")
    return words
