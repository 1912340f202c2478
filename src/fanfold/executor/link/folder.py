"""A run's private folder for its links: the socket, and the programs put on agents' PATH. It all blocks."""

import os
import shlex
import sys
from pathlib import Path

from fanfold.store.runtime import RuntimeFolder
from fanfold.workers.selection import AGENT_CLIS

_REFUSAL = (
    "fanfold: an agent may not start {name}, which would spend outside the run's limits. "
    'To delegate, use the Agent tool with worker "{name}".'
)


class LinkFolder(RuntimeFolder):
    def __init__(self) -> None:
        super().__init__()
        self.socket = self.path / "socket"
        # -P, or a `fanfold` folder in the agent's tree would be imported instead.
        own = {"fanfold": f'exec {shlex.quote(sys.executable)} -P -m fanfold "$@"'}
        stand_ins = {
            name: f"echo {shlex.quote(_REFUSAL.format(name=name))} >&2; exit 2" for name in AGENT_CLIS
        }
        self.for_commands = self._programs("bin", own)
        self.for_models = self._programs("model-bin", own | stand_ins)

    def _programs(self, name: str, scripts: dict[str, str]) -> Path:
        folder = self.path / name
        folder.mkdir()
        for program, script in scripts.items():
            (folder / program).write_bytes(os.fsencode(f"#!/bin/sh\n{script}\n"))
            (folder / program).chmod(0o700)
        return folder
