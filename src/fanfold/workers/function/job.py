"""`Job`, which a Python callable receives, and the code that calls it. The fork server imports this."""

import asyncio
import inspect
import json
import math
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fanfold.core.protocols import Say
from fanfold.core.text import OUTPUT_BYTES, one_line


@dataclass(frozen=True, slots=True)
class Job:
    """One attempt at a task, as a Python callable sees it."""

    prompt: str

    folder: Path
    """Where to work. It is also the working directory only under the isolation `process`."""

    env: Mapping[str, str] = field(repr=False)
    """The agent's own variables, such as its ports, temp folder and slug."""

    follow_up: str | None
    """In a later attempt, why there is one."""

    _say: Say = field(repr=False)

    def log(self, text: str) -> None:
        """Add a line to the agent's log."""
        self._say({"log": str(text)[:OUTPUT_BYTES].removesuffix("\n") + "\n"})

    def spent(self, input_tokens: int = 0, output_tokens: int = 0, cost_usd: float | None = None) -> None:
        """Add to the agent's usage. Call it after each model call."""
        if not all(0 <= amount < math.inf for amount in (input_tokens, output_tokens, cost_usd or 0)):
            raise ValueError("Tokens and cost must be finite, and not negative.")
        cost = None if cost_usd is None else float(cost_usd)
        self._say({"spent": [int(input_tokens), int(output_tokens), cost]})

    def alive(self) -> None:
        """Send a heartbeat, so that the job is not stopped as stalled."""
        self._say({})


Function = Callable[[Job], Any]


def perform(
    function: Function, prompt: str, folder: Path, follow_up: str | None, env: Mapping[str, str], say: Say
) -> Coroutine[Any, Any, None] | None:
    """Call `function` and report its result. With the first four arguments bound, this is a `Work`."""
    with _reporting(say):
        result = function(Job(prompt, folder, env, follow_up, say))
        if inspect.isawaitable(result):
            return _awaited(result, say)
        _answer(result, say)
    return None


async def _awaited(result: Awaitable[Any], say: Say) -> None:
    with _reporting(say, asyncio.current_task()):
        _answer(await result, say)


@contextmanager
def _reporting(say: Say, task: asyncio.Task[Any] | None = None) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if task and task.cancelling():
            raise asyncio.CancelledError from error
        say({"log": traceback.format_exc()[-OUTPUT_BYTES:]})
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        say({"failure": ["exception", one_line(message, 1_000)]})


def _answer(result: object, say: Say) -> None:
    try:
        text = json.dumps(result, default=_plain, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        advice = "Return a string, None, JSON values, a dataclass or a pydantic model."
        return say({"failure": ["bad_result", f"The result is not JSON ({one_line(str(error))}). {advice}"]})
    data = text.encode(errors="replace")
    if len(data) > OUTPUT_BYTES:
        message = f"The result has {len(data):,} bytes; the limit is {OUTPUT_BYTES:,}. Write it to a file."
        return say({"failure": ["bad_result", message]})
    return say({"result": data.decode()})


def _plain(value: object) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)
