import asyncio
import time
from collections.abc import Callable

from fanfold.cli.output import say
from fanfold.cli.target import find_live, find_target, going_on, latest_live, not_going
from fanfold.core.errors import FanfoldError
from fanfold.core.state import AgentState, RunState
from fanfold.store.control import PATIENCE_SECONDS, order
from fanfold.store.monitor import RunMonitor


def command(run: str | None = None, task: str | None = None, /) -> None:
    """
    Parameters
    ----------
    run
        A run's id or the start of it, or an agent of the latest run. Default: the latest run that is going.
    task
        An agent of that run, to stop with its children. The others go on.
    """
    try:
        target = find_target(run, task, latest_live())
    except FanfoldError as error:
        # The coordinator does not read its journal, so it goes on whatever has happened to that.
        if error.code != "bad_journal" or task or not order(folder := find_live(run), {"command": "stop"}):
            raise
        _await(lambda: not folder.is_live())
        return say(f"Stopped {folder.run}. {error.message}")
    folder, agent = target.folder, target.agent
    if agent and agent.end:
        called_off = agent.status == "stopped" and _call_off(target.state, agent)
        return say(called_off or f"{agent.name} is not going: it is {agent.status}.")
    if not order(folder, {"command": "stop", **({"agent": agent.id} if agent else {})}):
        return say(_call_off(target.state) or not_going(folder))
    if agent:
        watch = RunMonitor(folder)
        _await(lambda: bool(watch.refresh() and watch.state.history[agent.id].end) or not watch.going)
        return say(f"Stopped {agent.name}. Its work is kept.")
    _await(lambda: not folder.is_live())
    return say(f"Stopped {folder.run}. Its work is kept. {going_on(folder)}")


def _call_off(state: RunState, agent: AgentState | None = None) -> str | None:
    """Nodes go on working for a coordinator that has died."""
    address = state.opened.settings.get("cluster")
    if not (address and state.reason and state.reason.code == "coordinator_died"):
        return None
    from fanfold.cluster import require_extra

    require_extra()
    from fanfold.cluster.coordinator import call_off
    from fanfold.cluster.temporal import Temporal

    async def end() -> None:
        await call_off(await Temporal.connect(address), state, agent)

    asyncio.run(end())
    told = f"The nodes have been told to stop {agent.name if agent else 'the run'}."
    return f"{told} The work is kept. To go on: fanfold resume {state.run}"


def _await(stopped: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not stopped():
        if time.monotonic() > deadline:
            raise FanfoldError(
                "no_answer", "It has not stopped yet. Killing the run's process loses no work."
            )
        time.sleep(0.1)
