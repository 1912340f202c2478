"""Running a workflow, a planner or the reduce step of a map to its end."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any

from pydantic_core import to_json

from fanfold.core.cancellation import finish
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Returned
from fanfold.core.text import inert
from fanfold.core.values import Reason
from fanfold.fleet.fleet import Fleet, current, handles_of, run_of
from fanfold.fleet.run import Run
from fanfold.flows.reduce import reduce
from fanfold.flows.workflow import parallel

_SPIN_SECONDS = 0.2
_SPIN_AGENTS = 50


async def conduct(fleet: Fleet, main: Callable[[], Awaitable[Any]]) -> None:
    """Record what `main` returns. If it raises, the agents are stopped and the run fails."""
    run = run_of(fleet)

    async def to_its_end() -> None:
        value = await main()
        try:
            text = to_json(value, fallback=str, inf_nan_mode="null").decode()
        except ValueError as error:
            raise FanfoldError("workflow_failed", f"What main returned is not JSON: {error}") from None
        # What was made of paused agents' receipts is no result.
        if not run.cut_short and not any(
            agent.state.status in ("paused", "blocked") for agent in run.agents.values() if not agent.parent
        ):
            run.emit(Returned(json.loads(run.redact(text))))

    watching = asyncio.create_task(_end_if_spinning(run))
    try:
        await run.unless_stopped(to_its_end())
    except FanfoldError as error:
        if isinstance(error, UsageError) and not run.agents:
            raise
        run.failure = Reason(error.code, inert(run.redact(error.message)))
        if not run.spending.paused:  # Then the calls in flight are paid for, and may finish.
            run.stop(run.failure)
    finally:
        watching.cancel()
        await finish(asyncio.wait([watching]))


async def _end_if_spinning(run: Run) -> None:
    """At a limit every receipt comes back at once, so a script that retries would never end."""
    while True:
        await asyncio.sleep(_SPIN_SECONDS)
        latest = islice(reversed(run.agents.values()), _SPIN_AGENTS)
        held = sum(
            agent.state.status in ("paused", "blocked") and not agent.state.attempt for agent in latest
        )
        if held >= _SPIN_AGENTS - 1 and run.own_work:
            run.own_work.cancel()
            return


async def reduce_all(prompt: str) -> str | None:
    receipts = await parallel(handle.wait() for handle in handles_of(current()))
    if any(receipt.status in ("paused", "blocked") for receipt in receipts):
        return None  # Reducing a part now would be paid for again.
    reduced = await reduce(prompt, receipts)
    if reduced.reason:
        raise FanfoldError("reduce_failed", f"The answers were not reduced: {reduced.reason.message}")
    missing = f"\n\nNot included, because they failed: {', '.join(reduced.failed)}" if reduced.failed else ""
    return reduced.text + missing
