"""Running in the foreground: live progress, then the closing report and the exit code."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

from fanfold.cli import INTERRUPTED
from fanfold.cli.output import print_error, ring_bell, terminal, warn
from fanfold.cli.view.progress import Progress
from fanfold.cli.view.summary import exit_code, print_result
from fanfold.cli.view.task_graph import print_dry_run
from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.state import RunState
from fanfold.core.text import one_line
from fanfold.core.waiting_for_user import BlockedTasks
from fanfold.flows.source import Work
from fanfold.runs import runner
from fanfold.telemetry.alerts import notify_of_end

_POLL_SECONDS = 0.2


class _RingingProgress(Progress):
    """Also rings the bell for a task that is blocked while others work."""

    state: RunState | None = None
    """Set once the run is under way."""
    interrupted = False

    def entered(self, fleet: object) -> None:
        super().entered(fleet)
        self.state = self._state()

    def stopping(self) -> None:
        super().stopping()
        self.interrupted = True

    async def show_until(self, work: asyncio.Task[None]) -> None:
        await asyncio.gather(super().show_until(work), self._ring_until(work))

    async def _ring_until(self, work: asyncio.Task[None]) -> None:
        blocked = BlockedTasks()
        while terminal() and not (await asyncio.wait([work], timeout=_POLL_SECONDS))[0]:
            if self.state and blocked.any_new(self.state):
                await in_thread(ring_bell)


def run_and_report(work: Work, *, as_json: bool, resume: str | None = None) -> int:
    return print_outcome(work, *run_with_progress(work, resume=resume), as_json=as_json)


def run_with_progress(
    work: Work, *, resume: str | None = None, last: bool = True
) -> tuple[RunState | None, bool]:
    """Unless it is the command's `last` run, the user is called only if it does not succeed."""
    view: _RingingProgress | None = None

    def make_view(state: Callable[[], RunState]) -> Progress:
        nonlocal view
        return (view := _RingingProgress(state))

    try:
        with redirect_stdout(sys.stderr):  # A workflow's prints must not mix with the result.
            return asyncio.run(runner.run_work(work, make_view, resume=resume))
    finally:
        if view and view.state and view.state.run and (last or view.state.status != "done"):
            call_user(view.state, ring=not view.interrupted)


def call_user(state: RunState, *, ring: bool = True) -> None:
    """At a run's end, ring the bell and run --notify. Ctrl-C or SIGTERM ends only that command."""

    async def notify() -> None:
        sending = asyncio.create_task(notify_of_end(state))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sending.cancel)
        if notice := await sending:
            with suppress(OSError):  # The terminal has gone.
                warn(f"  ! {one_line(notice.text, 600)}")

    if ring:
        ring_bell()
    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        asyncio.run(notify())


def print_outcome(work: Work, state: RunState | None, interrupted: bool, *, as_json: bool) -> int:
    """Print how the run ended, and return the exit code."""
    if not state:
        print_error(FanfoldError("interrupted", "Interrupted before any agent started."), as_json=as_json)
        return INTERRUPTED
    if not state.run:
        print_dry_run(state, workflow=bool(work.source.digest), as_json=as_json)
        return 0
    print_result(state, as_json=as_json)
    return INTERRUPTED if interrupted else exit_code(state)
