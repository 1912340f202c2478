"""Alerting the user when attempts keep failing: a notice, and the --alert command."""

import asyncio
import json
from pathlib import Path

from fanfold.core.events import Emit, Noticed
from fanfold.core.secrets import Redactor
from fanfold.core.text import Capture, one_line
from fanfold.core.values import Reason
from fanfold.isolation.process import ProcessIsolation

FAILURES_IN_A_ROW = 3
_COMMAND_SECONDS = 30


class Alerts:
    """Alerts once for each streak of failures, whichever agents they belong to."""

    def __init__(self, run: str, folder: Path, command: str | None, emit: Emit) -> None:
        self._run = run
        self._folder = folder
        self._command = command
        self._emit = emit
        self._redact = Redactor()
        self._streak: list[dict[str, str]] = []
        self._sending: list[asyncio.Task[None]] = []

    def succeeded(self) -> None:
        self._streak = []

    def failed(self, name: str, reason: Reason) -> None:
        if len(self._streak) == FAILURES_IN_A_ROW:
            return
        self._streak.append({"task": name, "code": reason.code, "message": self._redact(reason.message)})
        if len(self._streak) == FAILURES_IN_A_ROW:
            latest = one_line(self._streak[-1]["message"].partition("\n")[0])
            text = (
                f"Alert: {FAILURES_IN_A_ROW} attempts in a row have failed in {self._run}. {name}: {latest}"
            )
            self._emit(Noticed(text))
            if self._command:
                alert = json.dumps({"run": self._run, "text": text, "failures": self._streak})
                self._sending.append(asyncio.create_task(self._send(self._command, text, alert)))

    async def sent(self) -> None:
        await asyncio.gather(*self._sending)

    async def _send(self, command: str, text: str, alert: str) -> None:
        output = Capture(2_000)
        try:
            async with (
                ProcessIsolation().open(self._folder, self._folder) as place,
                asyncio.timeout(_COMMAND_SECONDS),
            ):
                argv, env = ["/bin/sh", "-c", command], {"FANFOLD_ALERT": text}
                code = await place.run(argv, stdout=output.write, stdin=alert.encode(), env=env)
            problem = code and f"exited {code}"
        except TimeoutError:
            problem = f"was stopped after {_COMMAND_SECONDS} s"
        if problem:
            self._emit(Noticed(f"The alert command {problem}. {one_line(output.text())}".strip()))
