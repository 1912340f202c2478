"""The functions that a workflow calls. Each acts on the open `Fleet` that it is called under."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, TypeVar

from fanfold.core.cancellation import finish
from fanfold.core.events import Announced, Phased
from fanfold.core.task import Task
from fanfold.core.text import inert, one_line
from fanfold.core.values import Receipt
from fanfold.fleet import Handle, coordinator_of, current

T = TypeVar("T")
_LOG_CHARS = 10_000


@dataclass(frozen=True, slots=True)
class Remaining:
    """The dollars and tokens that a run may still spend. None is no limit."""

    usd: float | None
    tokens: int | None


def spawn(task: str | Task, /, **keys: Any) -> Handle:
    """Queue a task without waiting for it."""
    return current().spawn(task, **keys)


async def agent(task: str | Task, /, **keys: Any) -> Receipt:
    """Run a task to its end. A failure gives a receipt with `ok` false; it does not raise."""
    return await current().agent(task, **keys)


async def parallel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Wait for all, and give their results in order. If one raises, the others are cancelled."""
    tasks: list[asyncio.Future[T]] = []
    try:
        tasks.extend(map(asyncio.ensure_future, awaitables))
        return await asyncio.gather(*tasks)
    finally:
        if cancelled := [task for task in tasks if task.cancel()]:
            await finish(asyncio.wait(cancelled))


async def pipeline(items: Iterable[Any], *stages: Callable[[Any], Any]) -> list[Any]:
    """Pass each item through `stages` at its own pace. An item ends at its first receipt that is not `ok`."""

    async def through(value: Any) -> Any:
        for stage in stages:
            if isinstance(value, Receipt) and not value.ok:
                break
            value = stage(value)
            value = await value if isawaitable(value) else value
        return value

    return await parallel(map(through, items))


def phase(title: str) -> None:
    """Name the part of the work that starts here."""
    run = coordinator_of(current()).run
    run.emit(Phased(one_line(run.redact(str(title)))))


def log(text: object) -> None:
    """Show a line to the user, and keep it with the run."""
    run = coordinator_of(current()).run
    run.emit(Announced(inert(run.redact(str(text)))[:_LOG_CHARS]))


def budget() -> Remaining:
    """What the run may still spend."""
    run = coordinator_of(current()).run
    usd, tokens, spent = run.settings.budget, run.settings.max_tokens, run.state.total
    return Remaining(usd and max(usd - spent.known_cost, 0), tokens and max(tokens - spent.usage.tokens, 0))
