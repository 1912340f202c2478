"""For workers that run a program: streaming its output, and turning its exit code into a failure."""

import codecs
import signal
from collections.abc import Callable

from fanfold.core.codes import Code
from fanfold.core.protocols import Link
from fanfold.core.role import Enforcement
from fanfold.core.text import Capture, ending, one_line
from fanfold.core.values import Reason

_NO_TOOLS = "a program makes no tool calls that fanfold could see"
PROGRAM_ENFORCEMENT = (
    Enforcement("tools", _NO_TOOLS, False),
    Enforcement("patterns", _NO_TOOLS, False),
    Enforcement("hooks", _NO_TOOLS, False),
    Enforcement("servers", _NO_TOOLS, False),
    Enforcement("max turns", "a program takes one turn"),
    Enforcement("effort", "a program has no model", False),
)
QUOTED_CHARS = 1_000
_LIMITS = {"--memory": "memory", "--cpu-time": "cpu_time"}


class Stream(Capture):
    """A `Capture` that also passes each piece of text to `show`."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes) -> None:
        super().write(data)
        if text := self._decoder.decode(data):
            self._show(text)


def show_output(link: Link, text: str) -> None:
    """Log a program's output, and show its last line as the agent's activity."""
    link.log(text)
    if lines := text[-1000:].strip().splitlines():
        link.doing(one_line(lines[-1]))


def with_output(statement: str, words: str) -> str:
    """`statement`, followed by the end of the program's output if there is any."""
    return f"{statement}: {ending(words, QUOTED_CHARS)}" if words.strip() else f"{statement}."


def exit_reason(program: str, code: int, words: str) -> Reason | None:
    """Why an exit code from `Place.run` is a failure, or None if it is not."""
    last = words.rstrip().rpartition("\n")[2]
    if (code < 0 or code > 128) and last.startswith("fanfold: "):  # Killed by a signal.
        for option, cause in _LIMITS.items():
            if option in last:
                return Reason(cause, with_output(f"{program} passed a limit", last))
    if code < 0:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return Reason(Code.CRASHED, with_output(f"{program} was killed by {name}", words))
    if code:
        return Reason(Code.EXIT_CODE, with_output(f"{program} exited with code {code}", words))
    return None
