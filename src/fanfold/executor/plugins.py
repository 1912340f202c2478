"""Loading workers and other plugins by name. The built-in ones use the same entry points as any other."""

import asyncio
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.options import suggestion
from fanfold.core.protocols import Terms, Worker, WorkerOptions
from fanfold.core.settings import Settings
from fanfold.executor.function_registry import FunctionRegistry
from fanfold.workers.selection import PYTHON


def worker_options(settings: Settings, folder: Path | None = None) -> WorkerOptions:
    return WorkerOptions(
        withhold_key=settings.withhold_key,
        no_network=settings.no_network,
        allow_fetch=settings.allow_fetch,
        searxng=settings.searxng,
        context_window=settings.context_window,
        folder=folder,
    )


def available(kind: str) -> list[str]:
    return sorted(entry_points(group=f"fanfold.{kind}s").names)


def load(kind: str, name: str) -> Any:
    """Blocks, so call it from a thread."""
    for entry in entry_points(group=f"fanfold.{kind}s", name=name):
        return entry.load()
    raise UsageError(f"unknown_{kind}", f"There is no {kind} {name!r}. {suggestion(name, available(kind))}")


def described(worker: str, model: str | None, terms: Terms) -> str:
    worker = worker.split(":")[1] if worker.startswith(PYTHON) else worker
    return f"worker {worker}{f' {model}' if model and terms.converses else ''} ({terms.billing})"


class Plugins:
    """The workers that one run has loaded and prepared."""

    def __init__(self, options: WorkerOptions, functions: FunctionRegistry | None = None) -> None:
        self._functions = functions or FunctionRegistry()
        self._options = options
        self._workers: dict[tuple[str, str | None], tuple[Worker, Terms]] = {}
        self._loading = asyncio.Lock()

    async def worker(self, name: str, model: str | None) -> tuple[Worker, Terms]:
        if ready := self._workers.get((name, model)):
            return ready  # Not behind the lock: preparing another worker can take seconds.
        async with self._loading:
            if (name, model) not in self._workers:
                worker = await in_thread(self._build, name, model)
                try:
                    self._workers[name, model] = worker, await worker.prepare()
                except BaseException:
                    await worker.aclose()
                    raise
        return self._workers[name, model]

    def _build(self, name: str, model: str | None) -> Worker:
        if name.startswith(PYTHON):
            return self._functions.worker(name)
        kind, _, argument = name.partition(":")
        worker: Worker = load("worker", kind)(replace(self._options, model=model, argument=argument or None))
        return worker

    async def aclose(self) -> None:
        for worker, _ in self._workers.values():
            await worker.aclose()
