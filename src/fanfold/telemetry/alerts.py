"""Calling the user: --alert when attempts keep failing, and --notify when a run ends or needs a person."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path

from fanfold.core import awake
from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Emit, Noticed
from fanfold.core.report import report
from fanfold.core.secrets import Redactor
from fanfold.core.state import RunState
from fanfold.core.text import Capture, one_line
from fanfold.core.values import Json, Reason
from fanfold.core.waiting_for_user import BlockedTasks
from fanfold.isolation.process import ProcessIsolation
from fanfold.store import journal
from fanfold.store.runs import RunFolder

FAILURES_IN_A_ROW = 3
_COMMAND_SECONDS = 30
_POLL_SECONDS = 0.2


class Alerts:
    """Alerts once for each streak of failures, whichever agents they belong to. Notifies of blocked tasks."""

    def __init__(self, run: str, folder: Path, command: str | None, emit: Emit) -> None:
        self._run = run
        self._folder = folder
        self._command = command
        self._emit = emit
        self._redact = Redactor()
        self._streak: list[dict[str, str]] = []
        self._sending: list[asyncio.Task[None]] = []
        self._closing = asyncio.Event()
        self.blocked = BlockedTasks()
        self.notifies_of_end = True
        """False if whoever holds the run open has more to do first, and will call `notify_of_end`."""

    def succeeded(self) -> None:
        self._streak = []

    def failed(self, name: str, reason: Reason) -> None:
        if len(self._streak) == FAILURES_IN_A_ROW:
            return
        self._streak.append({"task": name, "code": reason.code, "message": self._redact(reason.message)})
        if len(self._streak) == FAILURES_IN_A_ROW:
            latest = one_line(self._streak[-1]["message"].partition("\n")[0])
            text = (
                f"Alert: {FAILURES_IN_A_ROW} attempts in a row have failed in {self._run}. {name}: {latest}"
            )
            self._emit(Noticed(text))
            if self._command:
                alert = {"run": self._run, "text": text, "failures": self._streak}
                sending = self._send("alert", self._command, alert, {"FANFOLD_ALERT": text})
                self._sending.append(asyncio.create_task(sending))

    def watch(self, state: RunState, flush: Callable[[], Awaitable[None]]) -> None:
        """Until `sent`, notify of tasks that are blocked while others work. One command runs at a time."""

        async def watching(command: str) -> None:
            while not self._closing.is_set():
                if self.blocked.any_new(state):
                    now = report(state)
                    with suppress(FanfoldError):  # The run reports its own store's failure.
                        await flush()  # The command may read the run.
                    await self._send("notify", command, now)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), _POLL_SECONDS)

        if command := state.opened.settings.get("notify"):
            self._sending.append(asyncio.create_task(watching(command)))

    async def sent(self) -> None:
        self._closing.set()
        await asyncio.gather(*self._sending)

    async def _send(
        self, option: str, command: str, given: Json, env: Mapping[str, str] | None = None
    ) -> None:
        if notice := await run_command(option, command, self._folder, given, env):
            self._emit(notice)


async def notify_of_end(state: RunState) -> Noticed | None:
    """Run --notify once the run's locks are free, so that it may apply or resume the run.

    If the command fails, the notice of that is added to `state` and to the journal, and returned.
    """
    command = state.opened.settings.get("notify")
    if not command or (state.is_gateways and state.status != "paused"):  # A chat gets its own replies.
        return None
    if state.status == "running":  # It failed before it could record its end.
        state.abandon()
    if notice := await run_command("notify", command, Path(state.opened.folder), report(state)):
        state.apply(notice)
        await in_thread(_record, RunFolder.of(state.run), notice)
    return notice


def _record(store: RunFolder, notice: Noticed) -> None:
    with suppress(FanfoldError, OSError), store.lock():  # It may have been resumed or cleaned meanwhile.
        journal.append(store.journal, notice)


async def run_command(
    option: str, command: str, folder: Path, given: Json, env: Mapping[str, str] | None = None
) -> Noticed | None:
    """Run a command of the user's on the host, with `given` on its stdin. Returns a notice if it fails."""
    output = Capture(2_000)
    try:
        async with ProcessIsolation().open(folder, folder) as place, awake.timeout(_COMMAND_SECONDS):
            argv, stdin = ["/bin/sh", "-c", command], f"{json.dumps(given)}\n".encode()
            code = await place.run(argv, stdout=output.write, stdin=stdin, env=env)
        problem = code and f"exited {code}"
    except TimeoutError:
        problem = f"was stopped after {_COMMAND_SECONDS} s"
    if not problem:
        return None
    return Noticed(f"The {option} command {problem}. {one_line(Redactor()(output.text()))}".strip())
