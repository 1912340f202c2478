"""The `shell` worker: the prompt is a command, and its stdout is the answer."""

import os
from collections.abc import Sequence
from functools import partial

from fanfold.core.protocols import Assignment, Link, Outcome, Terms, WorkerOptions
from fanfold.core.role import Enforcement, Role
from fanfold.core.secrets import WITHOUT_MODEL_KEYS
from fanfold.workers.program import PROGRAM_ENFORCEMENT, Stream, exit_reason, show_output

_ARGUMENT_BYTES = 100_000  # Linux allows 128 KiB in one argument.
_FROM_STDIN = 'eval "$(cat)" </dev/null'


class ShellWorker:
    def __init__(self, options: WorkerOptions) -> None:
        self._env = WITHOUT_MODEL_KEYS if options.withhold_key else None

    async def prepare(self) -> Terms:
        return Terms(billing="no model", converses=False, enforces_read_only=False)

    def enforcement(self, role: Role) -> Sequence[Enforcement]:
        return PROGRAM_ENFORCEMENT

    async def run(self, assignment: Assignment, link: Link) -> Outcome:
        show = partial(show_output, link)
        stdout, stderr = Stream(show), Stream(show)
        script = os.fsencode(assignment.prompt)
        fits = len(script) <= _ARGUMENT_BYTES
        code = await assignment.place.run(
            ["sh", "-c", assignment.prompt if fits else _FROM_STDIN],
            stdin=b"" if fits else script,
            stdout=stdout.write,
            stderr=stderr.write,
            env=self._env,
        )
        return Outcome(stdout.text(), exit_reason("The command", code, stderr.text()))

    async def aclose(self) -> None:
        """Nothing is kept between attempts."""
