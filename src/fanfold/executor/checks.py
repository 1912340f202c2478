"""Running the user's setup and check commands, and the `Checker` interface."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from fanfold.core import awake
from fanfold.core.cancellation import in_thread
from fanfold.core.protocols import Place
from fanfold.core.secrets import WITHOUT_MODEL_KEYS, Redactor
from fanfold.core.text import Capture, ending, inert, one_line
from fanfold.core.values import CheckResult
from fanfold.store.home import home

OnResult = Callable[[CheckResult, str], None]
"""Called with each check's result and output."""

CHECKING = "FANFOLD_CHECKING"
"""Set for checks, to the run's state folder. A check may start runs only in a different state folder."""
TIMED_OUT = 124
_KEPT_BYTES = 64 * 2**10
# How pytest, unittest, go test, jest, TAP and most compilers name what failed.
_FAILURE_LINE = re.compile(r"\W*(?:FAILED |FAIL:? |ERROR:? |not ok |(?=error\b|\w+Error\b))(\w.*)")


@dataclass(frozen=True, slots=True)
class CommandResult:
    command: str
    exit_code: int
    output: str

    def describe(self, limit: int) -> str:
        """A line that names the failure, then the end of the output."""
        lines = [line for line in self.output.splitlines() if line.strip()]
        exited = f"`{one_line(self.command, 60)}` exited {self.exit_code}"
        if len(lines) <= 1:
            return ": ".join([exited, *(one_line(line, limit) for line in lines)])
        headline = next(
            (found[1] for line in reversed(lines) if (found := _FAILURE_LINE.match(line))), lines[-1]
        )
        return f"{one_line(headline)}\n{exited}:\n{ending(self.output, limit)}"


async def run_command(place: Place, command: str, timeout: float, redact: Redactor) -> CommandResult:
    """Run a setup or check command. It runs what agents wrote, so it gets no model key."""
    output, state = Capture(_KEPT_BYTES), await in_thread(home)
    try:
        async with awake.timeout(timeout):
            code = await place.run(
                ["/bin/sh", "-c", command],
                stdout=output.write,
                env={**WITHOUT_MODEL_KEYS, CHECKING: str(state)},
            )
    except TimeoutError:
        code = TIMED_OUT
        output.write(f"\nERROR: stopped after {timeout:g} s, the limit set by --timeout\n".encode())
    return CommandResult(command, code, inert(redact(output.text())))


class Checker(ABC):
    kind: Hashable = None
    """Changes share a combined check only if their checkers are of one kind."""
    checking_seconds: float = 0

    @abstractmethod
    async def check(
        self,
        commit: str,
        commands: Sequence[str],
        on_result: OnResult = lambda *_: None,
        *,
        retry: bool = True,
    ) -> CommandResult | None:
        """Run `commands` on exactly `commit`. Returns the first that fails (twice, with `retry`)."""


class FolderChecker(Checker):
    """Outside a repository, a read-only task's check runs on the folder as it is."""

    def __init__(
        self, place: Callable[[], AbstractAsyncContextManager[Place]], timeout: float, redact: Redactor
    ) -> None:
        self._place = place
        self._timeout = timeout
        self._redact = redact

    async def check(
        self,
        commit: str,
        commands: Sequence[str],
        on_result: OnResult = lambda *_: None,
        *,
        retry: bool = True,
    ) -> CommandResult | None:
        (command,) = commands
        async with self._place() as place:
            ran = await run_command(place, command, self._timeout, self._redact)
        on_result(CheckResult(ran.command, ran.exit_code, None), ran.output)
        return ran if ran.exit_code else None
