"""Running one of the user's setup or check commands, and describing how it went."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fanfold.core import awake
from fanfold.core.cancellation import in_thread
from fanfold.core.protocols import Place
from fanfold.core.results import Results
from fanfold.core.secrets import WITHOUT_MODEL_KEYS, Redactor
from fanfold.core.text import Capture, ending, inert, one_line
from fanfold.store.home import home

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
    results: Results | None = None
    """None if the command gave no single results."""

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


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """Where a check runs and what the user has said of it, for reading its single results."""

    folder: Path
    """The working folder, as a path on this machine."""
    prefix: str
    """That folder, relative to the repository's root."""
    temp: Path
    """The place's own temp folder. It has the same path inside the place."""
    globs: Sequence[str] = ()
    """Of `--results`."""
    keep_going: bool = False
    """Some failures are tolerated, so none may keep the rest of the check from running."""


async def run_check(
    place: Place, command: str, timeout: float, redact: Redactor, reading: Reading
) -> CommandResult:
    return await run_command(place, command, timeout, redact)
