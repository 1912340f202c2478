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
    from fanfold.fleet import Fleet, Handle
    from fanfold.flows.planning import plan
    from fanfold.flows.reduce import reduce
    from fanfold.flows.workflow import agent, budget, log, parallel, phase, pipeline, spawn
    from fanfold.runs.client import RunClient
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
    "RunClient",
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
_HOMES = {
    "core.channel": ("Channel",),
    "core.errors": ("FanfoldError", "UsageError"),
    "core.protocols": ("Isolation", "Link", "Worker"),
    "core.task": ("Task",),
    "core.values": ("Receipt",),
    "executor.protocol": ("Executor",),
    "fleet": ("Fleet", "Handle"),
    "flows.planning": ("plan",),
    "flows.reduce": ("reduce",),
    "flows.workflow": ("agent", "budget", "log", "parallel", "phase", "pipeline", "spawn"),
    "runs.client": ("RunClient",),
    "teams.team": ("team",),
    "workers.function.job": ("Job",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with bulk_import():
                return getattr(import_module(f"fanfold.{home}"), name)
    raise AttributeError(f"module 'fanfold' has no attribute {name!r}")
