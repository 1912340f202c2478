"""`StagedWorker`, the base class for CLIs that read settings from files, written anew for each attempt."""

import os
import secrets
import shutil
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.path_view import WrappedPlace
from fanfold.core.protocols import Assignment, Link, Outcome, Sink, WorkerOptions
from fanfold.core.rights import CHANGING
from fanfold.core.role import Enforcement, Role
from fanfold.core.text import Capture
from fanfold.core.values import Json, Reason
from fanfold.formats.settings_file import read_jsonc
from fanfold.formats.textfile import read_text
from fanfold.workers.agent_cli.hooks import SERVERS_ENFORCEMENT, hook_not_run, needs_guard
from fanfold.workers.agent_cli.worker import CliWorker, last_record
from fanfold.workers.program import with_output

OFFLINE_BASH = Path(__file__).with_name("offline") / "bash"
SESSIONS = "fanfold-sessions"
_WEB = ("WebFetch", "WebSearch")
_PROBE = 'mktemp -d "${TMPDIR:-/tmp}/fanfold-XXXXXX" && printf %s "$PATH"'


class StagingError(Exception):
    """The attempt cannot start, for the reason given."""

    def __init__(self, code: str, message: str) -> None:
        self.reason = Reason(code, message)


@dataclass(frozen=True, slots=True)
class Stage(WrappedPlace):
    """A `Place` with the temporary files and variables for one attempt's CLI."""

    files: Path
    """The attempt's own folder for settings, inside its temp folder."""
    path: str
    """The PATH that its commands would have."""
    sessions: Path
    """The agent's folder for sessions, which outlives the attempt."""
    env: dict[str, str | None] = field(default_factory=dict)

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdout: Sink,
        stderr: Sink | None = None,
        stdin: bytes | AsyncIterable[bytes] = b"",
        env: Mapping[str, str | None] | None = None,
        own: bool = False,
    ) -> int:
        env = {**(env or {}), **self.env}
        return await self.inner.run(argv, stdout=stdout, stderr=stderr, stdin=stdin, env=env, own=own)

    def folders(self) -> list[Path]:
        """Where a CLI looks for a project's settings."""
        return [folder for folder in (self.folder, *self.folder.parents) if folder.is_relative_to(self.root)]

    def unenforceable(self, statement: str, file: Path) -> StagingError:
        """The error for a file in the tree that could lift the limits, and that the CLI always loads."""
        return StagingError(
            "role_unenforced",
            f"{statement} {file.relative_to(self.root)}, which could lift this task's limits. "
            "Move that to your own settings, or use another --worker.",
        )


class StagedWorker(CliWorker):
    def __init__(self, options: WorkerOptions) -> None:
        super().__init__(options)
        self._offline: dict[str, str] = {}

    @abstractmethod
    def sessions(self) -> Path:
        """The folder that holds one folder for each agent."""

    @abstractmethod
    async def stage(self, assignment: Assignment, stage: Stage) -> Assignment:
        """Fill `stage`, and return the assignment as the CLI should get it. Raises `StagingError`."""

    async def run(self, assignment: Assignment, link: Link) -> Outcome:
        if needs_guard(assignment.role) and not assignment.hook_command:
            return Outcome(failure=hook_not_run(self.program, assignment.role))
        await self.find_hidden(assignment.place)
        try:
            async with self._staging(assignment) as stage:
                stage.env.update(self._offline)
                staged = await self.stage(assignment, stage)
                return await super().run(replace(staged, place=stage, briefing=""), link)
        except StagingError as error:
            return Outcome(failure=error.reason)

    async def find_offline_shell(self) -> None:
        """Raises `UsageError` if `--no-network` is given and cannot be enforced."""
        if not self.options.no_network:
            return
        bwrap, bash = await in_thread(shutil.which, "bwrap"), await in_thread(shutil.which, "bash")
        if not (bwrap and bash):
            raise UsageError(
                "isolation_missing",
                f"The {self.program} worker needs bubblewrap and bash to keep its commands off the network. "
                "Install them, or leave out --no-network.",
            )
        self._offline = {"FANFOLD_BWRAP": bwrap, "FANFOLD_BASH": bash}

    def offers(self, assignment: Assignment, tool: str) -> bool:
        """Whether the CLI's equivalents of the native `tool` are on offer."""
        changing = set(CHANGING) - ({"Bash"} if assignment.may_run else set())
        withheld = (*(changing if assignment.read_only else ()), *(_WEB if self.options.no_network else ()))
        return tool not in withheld and assignment.role.rights.offers(tool)

    @asynccontextmanager
    async def _staging(self, assignment: Assignment) -> AsyncIterator[Stage]:
        # Only the place knows its temp folder, which no other agent can write.
        said, errors = Capture(2**17), Capture(2**12)
        if await assignment.place.run(["sh", "-c", _PROBE], stdout=said.write, stderr=errors.write):
            problem = f"No folder could be made for {self.program}'s settings"
            raise StagingError("crashed", with_output(problem, errors.text()))
        files, _, path = said.text().partition("\n")
        try:
            sessions = self.sessions() / (
                last_record(assignment, self.program).get("sessions") or secrets.token_hex(8)
            )
            await in_thread(sessions.mkdir, mode=0o700, parents=True, exist_ok=True)
            yield Stage(assignment.place, Path(files), path, sessions)
        finally:
            await in_thread(shutil.rmtree, files, ignore_errors=True)


def hook_enforcement(role: Role, by: str) -> list[Enforcement]:
    """The enforcement for a CLI in which `by` asks fanfold before each call."""
    patterns = Enforcement("patterns", f"{by} has fanfold check each call's arguments")
    if role.rights.offers("WebFetch") and not role.rights.frees("WebFetch"):
        why = "its web tool follows redirects unasked, so WebFetch cannot be kept to a domain"
        patterns = Enforcement("patterns", why, False)
    return [
        Enforcement("tools", f"only the role's tools are offered, and {by} refuses any other call"),
        patterns,
        Enforcement("read-only", "tools that could change a file are withheld"),
        Enforcement("hooks", f"{by} has fanfold run them around each call"),
        SERVERS_ENFORCEMENT,
    ]


def read_settings(path: Path) -> Json:
    """A JSON file that may hold comments and trailing commas, or nothing if it is missing. Blocking."""
    return read_jsonc(read_text(str(path))) if os.path.exists(path) else {}  # noqa: PTH110


def merged(base: Json, *others: Json) -> Json:
    """Merge objects recursively. Any other value is replaced."""
    whole = dict(base)
    for key, value in (item for other in others for item in other.items()):
        joins = isinstance(value, dict) and isinstance(whole.get(key), dict)
        whole[key] = merged(whole[key], value) if joins else value
    return whole


def setting(settings: Json, path: str, *keys: str) -> object:
    """The value at a dotted `path`, and then at `keys`, which may hold dots. None if there is none."""
    value: object = settings
    for key in (*path.split("."), *keys):
        value = value.get(key) if isinstance(value, dict) else None
    return value
