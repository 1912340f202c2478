import os
from itertools import count
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.flags import FileName, RunFlags
from fanfold.cli.output import warn
from fanfold.core.errors import UsageError


def command(
    goal: str,
    /,
    *,
    output: Annotated[FileName | None, Parameter(alias="-o", metavar="FILE")] = None,
    run: bool = False,
    only: Annotated[list[str] | None, Parameter(metavar="PATTERN")] = None,
    flags: RunFlags | None = None,
) -> int:
    """
    Parameters
    ----------
    goal
        What you want done, in a sentence or a page. Or a task list, to which it adds order and owned paths.
    output
        The task file to write. Default: plan.yaml, or plan-2.yaml if that exists.
    run
        Run the plan at once.
    only
        Take just the items with this id, label or tag. * is a wildcard. May be repeated.
    """
    from fanfold.cli.foreground import call_user, print_outcome, run_and_report, run_with_progress
    from fanfold.cli.view.summary import EXIT_CODES
    from fanfold.cli.view.task_graph import print_plan
    from fanfold.flows.config import read_settings
    from fanfold.flows.source import Source

    flags, folder = flags or RunFlags(), Path.cwd()
    if not goal.strip():
        raise UsageError("bad_usage", 'Give a goal: fanfold plan "Move the tests to pytest"')
    if flags.detach:
        raise UsageError(
            "bad_usage", "A plan cannot be detached. Write it, then: fanfold run plan.yaml --detach"
        )
    if flags.pr and not run:
        raise UsageError("bad_usage", "--pr needs --run: a plan alone has nothing to propose.")
    file = str(folder / goal) if os.path.exists(goal) else None  # noqa: PTH110 (a long goal is no error)
    path, given = _output_path(output), flags.given()
    work = Source(file, flags=given, goal=goal, output=path, only=only or []).read(folder)
    state, interrupted = run_with_progress(work, last=not (run or flags.dry_run))
    if not (state and state.status == "done"):
        return print_outcome(work, state, interrupted, as_json=flags.json)
    if not (run or flags.dry_run):
        print_plan(state, Source(path, flags=given).read(folder), path, as_json=flags.json)
        return 0
    # The plan and its run share one budget.
    limits, spent = read_settings(folder, given), state.total
    for key, used in (("budget", spent.known_cost), ("max_tokens", spent.usage.tokens)):
        if key in limits:
            given[key] = round(limits[key] - used, 6)
            if given[key] <= 0:
                warn(f"! Planning has used all of --{key.replace('_', '-')}, so the plan is not run.")
                call_user(state)
                print_outcome(work, state, interrupted, as_json=flags.json)
                return EXIT_CODES["paused"]
    try:
        return run_and_report(Source(path, flags=given, pr=flags.pr).read(folder), as_json=flags.json)
    except UsageError:  # The plan's run was refused, so the planner's was the last.
        call_user(state)
        raise


def _output_path(name: str | None) -> str:
    from fanfold.flows.map_output import vet_writable

    names = ("plan.yaml" if number == 1 else f"plan-{number}.yaml" for number in count(1))
    path = Path(name or next(each for each in names if not Path(each).exists()))
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError("bad_output", f"A plan is YAML, so name the file {path.stem or 'plan'}.yaml.")
    vet_writable(path)
    if path.exists() and path.stat().st_size:
        raise UsageError(
            "bad_output", f"{path} exists, and may hold your edits. Remove it, or choose another name."
        )
    return str(path)
