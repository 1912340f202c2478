"""Running a workflow, a planner or a reduce step as the main program of a run."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any

from pydantic_core import to_json

from fanfold.core.cancellation import finish
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Returned, RunFailed
from fanfold.core.text import inert
from fanfold.core.values import Reason
from fanfold.fleet import Coordinator, Fleet, coordinator_of

_SPIN_SECONDS = 0.2
_SPIN_AGENTS = 50


async def run_workflow(fleet: Fleet, main: Callable[[], Awaitable[Any]]) -> None:
    """Record what `main` returns. If it raises, the agents are stopped and the run fails."""
    coordinator = coordinator_of(fleet)
    run, agents = coordinator.run, coordinator.agents

    async def run_main() -> None:
        value = await main()
        try:
            text = to_json(value, fallback=str, inf_nan_mode="null").decode()
        except ValueError as error:
            raise FanfoldError("workflow_failed", f"What main returned is not JSON: {error}") from None
        # A value that was computed from paused agents' receipts is not the result.
        if not run.state.cut_short and not any(
            agent.state.holds_run for agent in agents.values() if not agent.parent
        ):
            run.emit(Returned(json.loads(text)))

    watching = asyncio.create_task(_end_if_spinning(coordinator))
    try:
        await coordinator.unless_stopped(run_main())
    except FanfoldError as error:
        if isinstance(error, UsageError) and not agents:
            raise
        run.emit(RunFailed(failure := Reason(error.code, inert(run.redact(error.message)))))
        if not run.state.pausing:  # In a pause the calls in flight are paid for, so let them finish.
            coordinator.stop(failure)
    finally:
        watching.cancel()
        await finish(asyncio.wait([watching]))


async def _end_if_spinning(coordinator: Coordinator) -> None:
    """At a limit every receipt comes back at once, so a script that retries would never end."""
    while True:
        await asyncio.sleep(_SPIN_SECONDS)
        latest = islice(reversed(coordinator.agents.values()), _SPIN_AGENTS)
        blocked = sum(
            agent.state.status in ("paused", "blocked") and not agent.state.attempt for agent in latest
        )
        if blocked >= _SPIN_AGENTS - 1:
            coordinator.cancel_own_work()
            return
