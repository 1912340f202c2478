"""A scripted provider whose agents read a different file at each call, and answer at the last."""

import asyncio
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from bench.measuring import Measured, environment, measure
from fanfold.testing import Call, Refuse, Request, ScriptedModel

FLEET = [sys.executable, str(Path(__file__).with_name("fleet_agents.py"))]
_WORDS = "Some words. " * 100


@dataclass
class Provider:
    calls_an_agent: int
    seconds_a_call: float
    at_once: float = math.inf
    chunks: int = 2
    calls: int = 0
    refused: int = 0
    _busy: int = 0
    _first: float = math.inf
    _last: float = 0.0

    @property
    def span(self) -> float:
        """Seconds from the first call to the last answer."""
        return self._last - self._first

    def serve(self, argv: list[str], folder: Path) -> Measured:
        """Run a program against this provider, in a new `folder`."""
        project = folder / "project"
        project.mkdir(parents=True)
        for turn in range(self.calls_an_agent):
            (project / f"{turn}.txt").write_text(f"Page {turn}\n")
        with ScriptedModel(self._reply, chunks=self.chunks) as model:
            return measure(argv, project, environment(folder) | model.env | {"LANGSMITH_TRACING": "false"})

    async def _reply(self, request: Request) -> list[str | Call] | Refuse:
        self.calls += 1
        self._first = min(self._first, time.monotonic())
        if self._busy >= self.at_once:
            self.refused += 1
            return Refuse(429, retry_after=1)
        self._busy += 1
        try:
            await asyncio.sleep(self.seconds_a_call)
        finally:
            self._busy -= 1
        self._last = time.monotonic()
        if request.turn + 1 < self.calls_an_agent:
            return [_WORDS, Call("Read", file_path=f"{request.turn}.txt")]
        return [_WORDS]
