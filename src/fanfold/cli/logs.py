import codecs
import sys
import time
from collections import defaultdict
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.closed_pipes import reader_left
from fanfold.cli.output import warn
from fanfold.cli.run_arguments import Target, find_target
from fanfold.core.text import inert, one_line
from fanfold.store.monitor import RunMonitor

_POLL_SECONDS = 0.3


def command(
    run: str | None = None,
    task: str | None = None,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
) -> None:
    """
    Parameters
    ----------
    run
        A run's id or the start of it, or a task of the latest run. Default: the latest run.
    task
        A task of that run. Default: all of them.
    follow
        Keep printing until the task or run ends.
    """
    target = find_target(run, task)
    tail, monitor = _Tail(), RunMonitor(target.folder)
    tail.print_new(target)
    while follow and _going(target) and not reader_left(sys.stdout):
        time.sleep(_POLL_SECONDS)
        monitor.refresh()
        state = monitor.state
        target = Target(target.folder, state, target.agent and state.history[target.agent.id])
        tail.print_new(target)
    if not tail.latest:
        warn("Nothing has been logged.")


def _going(target: Target) -> bool:
    return not target.agent.end if target.agent else target.state.status == "running"


class _Tail:
    """Prints new log output, with a heading whenever the agent changes."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = defaultdict(int)
        self._decoders = defaultdict[str, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self.latest: str | None = None

    def print_new(self, target: Target) -> None:
        for agent in [target.agent] if target.agent else target.state.agents.values():
            path = target.folder.log(agent.id)
            if not path.exists():
                continue
            with path.open("rb") as log:
                log.seek(self._offsets[agent.id])
                data = log.read()
            self._offsets[agent.id] += len(data)
            if data:
                if agent.id != self.latest and not target.agent:
                    sys.stdout.write(f"\n══ {one_line(agent.name)} ══\n")
                self.latest = agent.id
                print(inert(self._decoders[agent.id].decode(data)), end="", flush=True)
