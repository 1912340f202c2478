import time
from collections.abc import Callable

from fanfold.cli.live import going_on, latest_live, not_going
from fanfold.cli.output import say
from fanfold.cli.target import find_target
from fanfold.core.errors import FanfoldError
from fanfold.fleet.control import PATIENCE_SECONDS, order


def command(run: str | None = None, task: str | None = None, /) -> None:
    """
    Parameters
    ----------
    run
        A run's id or the start of it, or an agent of the latest run. Default: the latest run that is going.
    task
        An agent of that run, to stop with its children. The others go on.
    """
    target = find_target(run, task, latest_live())
    folder, agent = target.folder, target.agent
    if agent and agent.end:
        return say(f"{agent.name} is not going: it is {agent.status}.")
    if not order(folder, {"command": "stop", **({"agent": agent.id} if agent else {})}):
        return say(not_going(folder))
    if agent:
        _await(lambda: bool(folder.read().history[agent.id].end))
        return say(f"Stopped {agent.name}. Its work is kept.")
    _await(lambda: not folder.is_live())
    return say(f"Stopped {folder.run}. Its work is kept. {going_on(folder)}")


def _await(stopped: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not stopped():
        if time.monotonic() > deadline:
            raise FanfoldError(
                "no_answer", "It has not stopped yet. Killing the run's process loses no work."
            )
        time.sleep(0.1)
