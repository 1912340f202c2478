"""Running in the foreground: live progress, then the closing report and the exit code."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from fanfold.cli import INTERRUPTED
from fanfold.cli.output import print_error, warn
from fanfold.cli.view.progress import Progress
from fanfold.cli.view.summary import exit_code, print_result
from fanfold.cli.view.task_graph import print_dry_run
from fanfold.core.errors import FanfoldError
from fanfold.core.state import RunState
from fanfold.flows.source import Work
from fanfold.runs import runner


def run_and_report(
    work: Work, *, as_json: bool, resume: str | None = None, approve: Sequence[str] = ()
) -> int:
    return print_outcome(work, *run_with_progress(work, resume=resume, approve=approve), as_json=as_json)


def run_with_progress(
    work: Work, *, resume: str | None = None, approve: Sequence[str] = ()
) -> tuple[RunState | None, bool]:
    if work.notice:
        warn(f"! {work.notice}")
    with redirect_stdout(sys.stderr):  # A workflow's prints must not mix with the result.
        return asyncio.run(runner.run_work(work, Progress, resume=resume, approve=approve))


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
