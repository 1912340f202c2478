"""`RunClient`: how the CLI, the dashboard and MCP act on a run from another process."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.secrets import Redactor
from fanfold.core.state import RunState
from fanfold.core.values import Json
from fanfold.core.waiting_for_user import awaits_reply
from fanfold.runs.background import launch
from fanfold.runs.background.launch import OnPreflight
from fanfold.store import control
from fanfold.store.home import replace_file
from fanfold.store.journal import append
from fanfold.store.mailboxes import USER, Mailboxes, vet_message
from fanfold.store.monitor import RunMonitor
from fanfold.store.runs import RunFolder

if TYPE_CHECKING:
    from fanfold.flows.source import Source

Approval = Literal["started", "deferred", "resumed"]
"""The approved task has started; or it starts at the next resume; or the run was resumed for it."""

_PATIENCE_SECONDS = 120
_RETRY_SECONDS = 0.05
_POLL_SECONDS = 0.1


class NotGoing(FanfoldError):
    """The command needs a live run."""

    def __init__(self, run: str) -> None:
        super().__init__("not_going", f"Run {run} is not going.")


class RunClient:
    """An `agent` is an agent's id. Methods block, except `wait_async`.

    Commands may come from any thread. `state`, `going` and the waits share one monitor, so they may not.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._monitor = RunMonitor(folder)

    @classmethod
    def start(
        cls,
        source: "Source",
        cwd: Path,
        *,
        piped: bytes | None = None,
        on_preflight: OnPreflight | None = None,
    ) -> Self:
        """Start a run in the background, and return after its preflight. `piped` replaces standard input."""
        return cls(launch.start(source, cwd, piped, on_preflight))

    def resume(
        self,
        flags: dict[str, Any] | None = None,
        approve: Sequence[str] = (),
        *,
        pr: str | None = None,
        on_preflight: OnPreflight | None = None,
    ) -> None:
        """Resume in the background, and return after the preflight. `approve` holds names of tasks."""
        self.folder.await_release()
        launch.resume(self.folder, flags or {}, approve, pr, on_preflight)

    def stop(self, agent: str | None = None) -> None:
        """Tell the run, or one agent and its children, to stop. Raises `NotGoing`."""
        if agent is None:
            self._halt("stop")
        else:
            self._request({"command": "stop", "agent": agent})

    def pause(self) -> None:
        """Raises `NotGoing`."""
        self._halt("pause")

    def send(self, agent: str, text: str, sender: str | None = None) -> bool:
        """Send a message, by default from the user, to an agent at work or one that its answer has blocked.

        False if it is read only after a resume. Raises `NotGoing`.
        """
        request = {"command": "send", "agent": agent, "text": text}
        try:
            return bool(self._request(request | {"from": sender} if sender else request).get("started", True))
        except NotGoing:
            from fanfold.fleet import letter

            found = self.folder.read().agents.get(agent)
            if not (found and awaits_reply(found)):
                raise
        with self.folder.lock():
            append(self.folder.journal, letter(self.folder.read().history[agent], Redactor()(text), sender))
        return False

    def send_to_teammate(self, name: str, text: str) -> bool:
        """Post to a teammate's mailbox, or with `*` to the whole team's. False if there is no such teammate.

        A mailbox is a folder, so this also works between turns and while the run is paused.
        """
        state = self.folder.read()
        for team, board in reversed(state.teams.items()):
            if (name in board.members or name == "*") and state.status != "done":
                vet_message(text)
                mailboxes, redacted = Mailboxes(self.folder.mail(team), board.members), Redactor()(text)
                for reader in board.members if name == "*" else [name]:
                    mailboxes.post(USER, reader, redacted)
                return True
        return False

    def approve(self, agent: str) -> Approval:
        """Let a blocked task run. If the run is not going, resume it in the background."""
        try:
            return (
                "started" if self._request({"command": "approve", "agent": agent})["started"] else "deferred"
            )
        except NotGoing:
            found = self.folder.read().history.get(agent)
        if not found:
            raise UsageError("no_task", f"Run {self.folder.run} has no such agent.")
        self.resume(approve=[found.name])
        return "resumed"

    @property
    def state(self) -> RunState:
        """As of the latest `refresh` or wait."""
        return self._monitor.state

    @property
    def going(self) -> bool:
        """As of the latest `refresh` or wait."""
        return self._monitor.going

    def refresh(self) -> RunState:
        self._monitor.refresh()
        return self.state

    def wait(self, seconds: float, agent: str | None = None) -> bool:
        """Wait for the end of the run or of `agent`. False if `seconds` pass first."""
        deadline = time.monotonic() + seconds
        while not (ended := self._has_ended(agent)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return ended

    async def wait_async(self, seconds: float, agent: str | None = None) -> bool:
        """As `wait`, but it can be cancelled, and holds no thread between polls."""
        deadline = time.monotonic() + seconds
        while not (ended := await in_thread(self._has_ended, agent)) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return ended

    def wait_for_exit(self, seconds: float) -> bool:
        """As `wait` for the whole run, but it reads no journal, so a damaged one does not matter."""
        deadline = time.monotonic() + seconds
        while (live := self.folder.is_live()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return not live

    def wait_until_stopped(self, agent: str | None = None) -> None:
        """After `stop`. Raises if the run or agent is still going after two minutes."""
        if not (self.wait(_PATIENCE_SECONDS, agent) if agent else self.wait_for_exit(_PATIENCE_SECONDS)):
            raise FanfoldError(
                "no_answer", "It has not stopped yet. Killing the run's process loses no work."
            )

    def _has_ended(self, agent: str | None) -> bool:
        state = self.refresh()
        return not self.going or bool(agent and state.history[agent].end)

    def _halt(self, command: Literal["stop", "pause"]) -> None:
        # The file makes the command hold even if the coordinator is dead, or dies before it has obeyed.
        recorded = self.folder.is_live() and self.folder.summary()["status"] == "running"
        if recorded:
            replace_file(self.folder.halt, command.encode())
        try:
            self._request({"command": command})
        except NotGoing:
            if not recorded:
                raise

    def _request(self, request: Json) -> Json:
        """Retries while the run is live but cannot reply: it is opening, closing or about to be resumed."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.folder.is_live():
            reply = control.ask(self.folder, request)
            if reply is not None and not reply.get("later"):
                return reply
            if time.monotonic() > deadline:
                raise FanfoldError(
                    "no_answer", f"Run {self.folder.run} does not answer. Killing its process loses no work."
                )
            time.sleep(_RETRY_SECONDS)
        raise NotGoing(self.folder.run)
