"""`CliWorker`, the base class that finds an agent CLI, runs it and resumes its session."""

import asyncio
import hashlib
import re
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.codes import PAUSES_RUN, PROVIDER_BUSY
from fanfold.core.errors import UsageError
from fanfold.core.protocols import Assignment, Link, Outcome, Place, Terms, WorkerOptions
from fanfold.core.secrets import MODEL_KEYS
from fanfold.core.text import inert
from fanfold.core.values import Json
from fanfold.isolation.process import ProcessIsolation
from fanfold.models import prices
from fanfold.workers.agent_cli.events import JsonLines, Reader
from fanfold.workers.agent_cli.login import Login, LoginKeeper, Variables, with_login
from fanfold.workers.agent_cli.model_access import shared_secrets
from fanfold.workers.agent_cli.trial import Printed, ask, cannot_start, login_hidden, try_helper
from fanfold.workers.program import Stream

ASK_SECONDS = 8.0
NOT_LOGGED_IN = "not logged in"
LINK_VARIABLE = "FANFOLD_LINK"  # For the link's MCP server. It holds a secret, so it is passed by name.
# A child may work for days, and the run has its own limits. JavaScript timers overflow at 24.8 days.
LINK_CALL_SECONDS = 24 * 86_400
LINK_START_SECONDS = 300
_POLL_SECONDS = 0.2
_LOGGED_OUT = re.compile(r'"loggedIn": *false|Not logged in|keyring', re.IGNORECASE)
_BRIEFING_BYTES = 50_000  # It is passed as one argument, which is limited to 128 KiB after quoting.


class CliWorker(ABC):
    """One vendor's CLI, run headless with the prompt on stdin and JSON lines on stdout."""

    program: ClassVar[str]
    package: ClassVar[str]
    reader: ClassVar[type[Reader]]
    billed_keys: Sequence[str] = ()
    status: ClassVar[Sequence[str]] = ("--version",)
    """Arguments that call no model. With them it exits 1 if it knows that it is not logged in."""

    def __init__(self, options: WorkerOptions) -> None:
        self.options = options
        self._path = self.program
        self.command: Sequence[str] = ()
        """What starts the CLI for anything but an attempt. An ACP adapter may stand in for it."""
        self._shared: dict[str, bool] = {}
        self.keeper: LoginKeeper | None = None
        self.key_helper: str | None = None
        """A shell command in the user's settings that gives the CLI a key."""
        self.helper_variables: dict[str, str] = {}
        """What the CLI adds to that command's environment."""
        self._login_secrets: list[str] = []
        self._unnamed_login_pays = False
        """No key pays, and the CLI did not say in time what does."""

    @abstractmethod
    async def terms(self) -> Terms: ...

    @abstractmethod
    def arguments(self, assignment: Assignment, briefing: str, session: str | None) -> list[str]: ...

    @abstractmethod
    def environment(self) -> dict[str, str | None]: ...

    async def command_line(self, assignment: Assignment, briefing: str, session: str | None) -> list[str]:
        """`arguments`, for a worker that needs I/O to compute them."""
        return self.arguments(assignment, briefing, session)

    @property
    def hidden(self) -> list[str]:
        """The secrets that are for the CLI alone, and not for its commands."""
        return [name for name, shared in self._shared.items() if not shared] + self._login_secrets

    async def keep_login(self, login: Login) -> LoginKeeper:
        """From here on, no run of the CLI but the keeper's can renew `login`."""
        self.keeper = LoginKeeper(login)
        self._login_secrets = [name for name in await self.keeper.variables() if name == login.secret]
        return self.keeper

    @property
    def launcher(self) -> Sequence[str]:
        return self.keeper.login.launcher if self.keeper else ()

    async def login_variables(self) -> Variables:
        return await self.keeper.variables() if self.keeper else {}

    async def find_hidden(self, place: Place) -> None:
        """Find out which secrets to hide. This is done once, as it is the same in every place of a run."""
        self._shared = self._shared or await shared_secrets(place, self.environment())

    def _launch_environment(self) -> dict[str, str | None]:
        env = self.environment()
        if not self.options.withhold_key:
            return env
        # A key that --env passed cannot be removed, and the CLI would bill it.
        return env | {name: "" for name in self.billed_keys if self._shared.get(name)}

    async def prepare(self) -> Terms:
        found = await in_thread(shutil.which, self.program)
        if not found:
            raise UsageError(
                "missing_program",
                f"The {self.program} worker needs the program `{self.program}`, which is not on PATH. "
                f"Install it with `npm install -g {self.package}`, or choose another --worker.",
            )
        self._path = str(Path(found).absolute())
        self.command = [self._path]
        loading = asyncio.create_task(in_thread(prices.load))
        try:
            return await self.agree_terms()
        finally:
            await finish(loading)

    async def agree_terms(self) -> Terms:
        terms = await self.terms()
        if self.keeper and self._unnamed_login_pays:
            self.keeper.pays = await in_thread(self.keeper.login.saved) is not None
        return replace(terms, subscription=bool(self.keeper and self.keeper.pays))

    async def run(self, assignment: Assignment, link: Link) -> Outcome:
        await self.find_hidden(assignment.place)
        launch = partial(self._resume_or_start, assignment, link)
        return await with_login(self.keeper, assignment, link, launch)

    def adapter_terms(self, adapter: Terms, own: Terms) -> Terms:
        """The terms of an ACP adapter that runs this CLI, from its own and the CLI's."""
        return replace(adapter, subscription=own.subscription)

    async def for_adapter(self, assignment: Assignment, env: Variables) -> tuple[Json, Variables]:
        """The `_meta` of such an adapter's session, and the variables that it gets in place of `env`."""
        return {}, env

    async def _resume_or_start(
        self, assignment: Assignment, link: Link, login: Variables
    ) -> tuple[Outcome, bool]:
        if (resumed := last_record(assignment, self.program)) and not resumed.get("unanswered"):
            reader, code = await self._launch(assignment, link, resumed, login)
            if reader.record or reader.answer or code <= 0:
                return reader.outcome(code), reader.replied
            link.log(f"{self.program} could not resume its session, so it starts afresh.\n")
        reader, code = await self._launch(assignment, link, None, login)
        return reader.outcome(code), reader.replied

    async def aclose(self) -> None:
        """Nothing is kept between attempts."""
        return

    async def ask_status(self, env: Variables) -> Printed:
        """Run the CLI with `status`, outside the sandbox and in no project."""
        env = {**env, **await self.login_variables()}
        scratch = await in_thread(tempfile.TemporaryDirectory, prefix="fanfold-", ignore_cleanup_errors=True)
        folder = Path(scratch.name)
        try:
            async with ProcessIsolation().open(folder, folder) as place:
                return await ask(place, [*self.command, *self.status], env, ASK_SECONDS)
        finally:
            await in_thread(scratch.cleanup)

    async def try_in(self, place: Place) -> None:
        """Refuse the run if the CLI does worse inside `place` than outside it."""
        env = self._launch_environment() | dict(await self.login_variables())
        inside = await ask(place, [*self.command, *self.status], env, ASK_SECONDS)
        if inside.code and inside.code != (await self.ask_status(env)).code:
            if not _LOGGED_OUT.search(inside.stdout + inside.stderr):
                raise cannot_start(self.program, inside)
            if self.keeper and self.keeper.pays:
                raise login_hidden(self.program, inside)
        if self.key_helper:
            await try_helper(self.program, self.key_helper, place, env | self.helper_variables)

    def billed(self, key: str | None, login: str | None, url: str | None, *notices: str) -> Terms:
        """Billing terms. An exported `key` takes precedence over the CLI's `login`, None if unknown."""
        billing = (
            f"API key in {key}" if key else login or f"{self.program}'s own login, which it did not name"
        )
        self._unnamed_login_pays = not (key or login)
        if key and login != NOT_LOGGED_IN:
            unused = f"its {login}" if login else "any login"
            advice = f"{self.program} bills {key} instead of {unused}. To use the login, pass --withhold-key."
            notices = (advice, *notices)
        if logged_out := billing == NOT_LOGGED_IN:
            advice = f"{self.program} is not logged in. Start it once and log in, or choose another --worker."
            if sys.platform == "darwin":
                advice += " If its login is in a locked Keychain, as over SSH: security unlock-keychain"
            notices = (advice, *notices)
        with suppress(ValueError):
            if url:  # Only the host: the rest of an address may hold a password.
                billing += f", through {urlsplit(url).netloc.rpartition('@')[2] or 'a custom base URL'}"
        return Terms(billing=billing, logged_in=not logged_out, notices=notices)

    async def _launch(
        self, assignment: Assignment, link: Link, resumed: Json | None, login: Variables
    ) -> tuple[Reader, int]:
        briefing = inert(assignment.briefing)
        digest = hashlib.sha256(briefing.encode()).hexdigest()
        fits = len(briefing.encode()) <= _BRIEFING_BYTES
        # A resumed session keeps its original system prompt, so a changed briefing goes in the prompt.
        said = resumed.get("briefing") != digest if resumed else not fits
        asked = (
            [assignment.follow_up or assignment.prompt]
            if resumed
            else [assignment.prompt, assignment.follow_up]
        )
        prompt = "\n\n".join(filter(None, [briefing if said else None, *asked]))
        arguments = await self.command_line(
            assignment, briefing if fits else "", resumed["session"] if resumed else None
        )
        reader = self.reader(self.program, self.options.model, assignment, link, resumed)
        label = {"worker": self.program, "briefing": digest}
        # A CLI makes its own model calls, so only its start can be throttled.
        async with AsyncExitStack() as permit:
            await permit.enter_async_context(link.permit())
            link.doing(f"Starting {self.program}")
            code = await self._follow(reader, arguments, prompt, label, permit, login)
        failure = None if resumed or reader.replied else reader.outcome(code).failure
        if reader.record and failure and failure.code in PAUSES_RUN | PROVIDER_BUSY:
            # There is nothing to go on from, and a CLI would fill the gap with a reply of its own.
            await link.remember(label | reader.record | {"unanswered": True})
        return reader, code

    async def _follow(
        self,
        reader: Reader,
        arguments: Sequence[str],
        prompt: str,
        label: Json,
        permit: AsyncExitStack,
        login: Variables,
    ) -> int:
        """Run the CLI until it exits or `reader` stops it."""
        lines = JsonLines(reader.read, reader.stray_output)
        stored: Json = {}

        def stdout(data: bytes) -> None:
            reader.link.alive()
            lines.write(data)

        async def catch_up() -> None:
            nonlocal stored
            if reader.record != stored:
                stored = reader.record
                await reader.link.remember(label | stored)
            await reader.catch_up()

        async def end() -> None:
            process.cancel()
            await asyncio.wait([process])
            lines.flush()
            await catch_up()

        await catch_up()
        process = asyncio.create_task(
            reader.assignment.place.run(
                [*self.launcher, self._path, *arguments],
                # After a space, a leading slash is text and not one of the CLI's own commands.
                stdin=(f" {prompt}" if prompt.startswith("/") else prompt).encode(errors="replace"),
                stdout=stdout,
                stderr=Stream(reader.stray_output).write,
                # Otherwise even `git status` rewrites the index of a folder that is only being read.
                env=self._launch_environment()
                | dict(login)
                | ({"GIT_OPTIONAL_LOCKS": "0"} if reader.assignment.read_only else {}),
            )
        )
        try:
            await follow(reader, process, permit, catch_up)
        finally:
            await finish(end())
        return 0 if process.cancelled() else process.result()


async def follow(
    reader: Reader, work: asyncio.Task[Any], permit: AsyncExitStack, catch_up: Callable[[], Awaitable[None]]
) -> None:
    """Call `catch_up` whenever `reader` has news, until `work` ends or `reader` stops it."""
    work.add_done_callback(lambda _: reader.wakeup.set())
    while not (work.done() or reader.stopped):
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS if reader.file else None):
                await reader.wakeup.wait()
        reader.wakeup.clear()
        if reader.replied:
            await permit.aclose()
        await finish(catch_up())


def last_record(assignment: Assignment, worker: str) -> Json:
    """The latest record that `worker` stored for this agent, or an empty one."""
    return next((record for record in reversed(assignment.memory) if record.get("worker") == worker), {})


def drop_keys_except(*kept: str | None) -> dict[str, str | None]:
    """The change to the environment that removes every model key but these."""
    return {name: None for name in MODEL_KEYS if name not in kept}
