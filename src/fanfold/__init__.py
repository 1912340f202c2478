"""Fan work out to parallel AI agents; fold it back into one tested result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fanfold.core.gc_tuning import bulk_import

if TYPE_CHECKING:
    from fanfold.core.channel import Channel
    from fanfold.core.errors import FanfoldError, UsageError
    from fanfold.core.protocols import Isolation, Link, Worker
    from fanfold.core.task import Task
    from fanfold.core.values import Receipt
    from fanfold.executor.protocol import Executor
    from fanfold.fleet.fleet import Fleet
    from fanfold.fleet.handle import Handle
    from fanfold.flows.planning import plan
    from fanfold.flows.reduce import reduce
    from fanfold.flows.workflow import agent, budget, log, parallel, phase, pipeline, spawn
    from fanfold.teams.team import team
    from fanfold.workers.function.job import Job

__all__ = [
    "Channel",
    "Executor",
    "FanfoldError",
    "Fleet",
    "Handle",
    "Isolation",
    "Job",
    "Link",
    "Receipt",
    "Task",
    "UsageError",
    "Worker",
    "agent",
    "budget",
    "log",
    "parallel",
    "phase",
    "pipeline",
    "plan",
    "reduce",
    "spawn",
    "team",
]

# Imported on first use, so that `fanfold --help` does not pay for the engine.
_HOMES = (
    "core.errors",
    "core.values",
    "core.protocols",
    "core.channel",
    "core.task",
    "workers.function.job",
    "fleet.fleet",
    "executor.protocol",
    "flows.workflow",
    "flows.reduce",
    "teams.team",
    "flows.planning",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        with bulk_import():
            module = import_module(f"fanfold.{home}")
        if found := getattr(module, name, None):
            return found
    raise AttributeError(f"module 'fanfold' has no attribute {name!r}")
