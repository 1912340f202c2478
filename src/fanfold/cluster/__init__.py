"""Attempts and checks on other machines, dispatched by Temporal. Nothing else imports it."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from fanfold.core.errors import UsageError, needs_extra

if TYPE_CHECKING:
    from fanfold.executor.protocol import Executor, ExecutorContext


def require_extra() -> None:
    if not find_spec("temporalio"):
        raise UsageError("missing_extra", f"A cluster needs {needs_extra('cluster')}")


def executor(context: "ExecutorContext") -> "Executor":
    """Imports the SDK, so call it from a thread."""
    require_extra()
    from fanfold.cluster.temporal_executor import TemporalExecutor

    return TemporalExecutor(context)
