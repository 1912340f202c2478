"""Agents that fanfold starts on an author's behalf. They pass the same limits as any other."""

import asyncio
from typing import TYPE_CHECKING

from fanfold.core.cancellation import finish
from fanfold.core.events import Progressed
from fanfold.core.state import AgentState
from fanfold.core.values import Reason
from fanfold.fleet.identity import child_id
from fanfold.fleet.spec import Spec

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent


async def consult(author: "Agent", spec: Spec, start: str, what: str) -> AgentState:
    """Run `spec` from the commit `start`, to its end. One that has succeeded before is not paid for again."""
    run, own = author.run, author.state
    aide_id = child_id(own.id, spec, fork=False)
    if known := run.state.history.get(aide_id):
        if known.end and known.end.ok:
            return known
        start = start if spec.read_only else str(known.start)
    count = sum(run.state.history[other].duty == spec.duty for other in own.aides)
    spec = spec.renamed(known.name if known else f"{own.name}/{spec.name}{f'-{count + 1}' if count else ''}")
    aide = author.start_child(spec, run.enrol(aide_id, spec, own.id, start))
    run.emit(Progressed(own.id, "waiting", what))
    # The slot goes to the aide and comes back, with no moment at which a new task could take it.
    aide.heirs.append(back := asyncio.get_running_loop().create_future())
    try:
        await asyncio.wait([aide.queued])
        async with author.slot.stepping_aside():
            await asyncio.wait([aide.task])
            back.set_result(None)
    finally:
        back.cancel()
        aide.stop(run.stopped or Reason("stopped", f"{own.name} was stopped"))
        await finish(asyncio.wait([aide.task]))
    return aide.state
