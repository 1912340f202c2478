import math
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.output import warn
from fanfold.cli.view.summary import exit_code, print_result
from fanfold.core.errors import UsageError
from fanfold.runs.client import RunClient
from fanfold.store.runs import find_run

TIMED_OUT = 124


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
    client = RunClient(find_run(run, Path.cwd()))
    ended = client.wait(math.inf if timeout is None else timeout)
    state = client.state
    print_result(state, as_json=json, missed=True)
    if not ended:
        warn(f"fanfold: Run {state.run} is still going after {timeout:g} s.")
        return TIMED_OUT
    return exit_code(state)
