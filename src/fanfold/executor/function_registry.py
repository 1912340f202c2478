"""Names for Python callables used as workers, since everywhere else a worker is a string."""

from collections.abc import Mapping
from typing import Any

from fanfold.core.errors import UsageError
from fanfold.workers.function.inspection import check_function, identity
from fanfold.workers.function.job import Function
from fanfold.workers.function.worker import CallableWorker
from fanfold.workers.selection import PYTHON

STRONGEST = "process"
"""The strongest isolation for a function: stronger ones lack the coordinator's interpreter."""


class FunctionRegistry:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._functions: dict[str, Function] = {}
        self._vetted: set[tuple[str, str | None]] = set()

    def named(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """`keys`, with a callable worker replaced by its name."""
        function = keys.get("worker")
        if not callable(function):
            return dict(keys)
        if id(function) not in self._names:
            # Closures share their source, and so their identity. The number tells them apart.
            name = self._names[id(function)] = f"{PYTHON}{identity(function)}#{len(self._names)}"
            self._functions[name] = function
        return {**keys, "worker": self._names[id(function)]}

    def vet(self, worker: str, isolation: str | None) -> None:
        """Raises `UsageError` if `worker` is a function that cannot run under `isolation`."""
        if worker.startswith(PYTHON) and (worker, isolation) not in self._vetted:
            check_function(self._function(worker), isolation or STRONGEST)
            self._vetted.add((worker, isolation))

    def worker(self, name: str) -> CallableWorker:
        return CallableWorker(self._function(name))

    def _function(self, name: str) -> Function:
        if name not in self._functions:
            raise UsageError(
                "bad_worker",
                f"The worker {name.split(':')[1]} is a Python function, so only the program that has it can "
                "go on with this run: Fleet(resume=..., worker=...)",
            )
        return self._functions[name]
