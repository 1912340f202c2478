import math
import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.output import warn
from fanfold.cli.view.summary import exit_code, print_result
from fanfold.core.errors import UsageError
from fanfold.store.monitor import RunMonitor
from fanfold.store.runs import find_run

TIMED_OUT = 124
_POLL_SECONDS = 0.1


def command(
    run: str | None = None,
    /,
    *,
    timeout: Annotated[float | None, Parameter(metavar="SECONDS")] = None,
    json: bool = False,
) -> int:
    """
    Parameters
    ----------
    run
        A run's id, or the start of it. Default: this project's latest run.
    timeout
        Give up after this long, with exit code 124. The run goes on.
    json
        Print the report as JSON on stdout.
    """
    if timeout is not None and not timeout >= 0:
        raise UsageError("bad_option", f"--timeout takes a number of seconds, 0 or more, got {timeout:g}.")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    watch = RunMonitor(find_run(run, Path.cwd()))
    watch.refresh()
    while watch.going and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        watch.refresh()
    state = watch.state
    print_result(state, as_json=json, missed=True)
    if watch.going:
        warn(f"fanfold: Run {state.run} is still going after {timeout:g} s.")
        return TIMED_OUT
    return exit_code(state)
