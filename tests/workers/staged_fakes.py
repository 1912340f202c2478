"""Shell scripts in the place of Gemini CLI and OpenCode, which print events as those do."""

import json
import os
import shutil
from pathlib import Path

import pytest

from fanfold.core.protocols import Assignment, WorkerOptions
from fanfold.core.secrets import MODEL_KEYS
from fanfold.isolation.process import ProcessIsolation
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.tools.guard import ToolGuard
from fanfold.workers.gemini.worker import GeminiWorker
from fanfold.workers.opencode.worker import OpenCodeWorker

WORKERS = {"gemini": GeminiWorker, "opencode": OpenCodeWorker}
RECORD = 'printf "%s\\n" "$@" >> "$SEEN/arguments"; env -0 > "$SEEN/env"; cat > "$SEEN/prompt"'


class Fake:
    def __init__(self, name, folder):
        self.name, self.root, self.seen = name, folder / "tree", folder / "seen"
        self.program = folder / "bin" / name
        for each in (self.root, self.seen, self.program.parent, folder / "temp"):
            each.mkdir()
        for tool in ("sh", "bash", "cat", "cp", "env", "mktemp", "mkdir", "sleep"):
            self.program.with_name(tool).symlink_to(shutil.which(tool))
        self.install("")

    def install(self, script):
        self.program.write_text(f"#!/bin/sh\n{RECORD}\n{script}\n")
        self.program.chmod(0o755)

    async def terms(self, **options):
        return await WORKERS[self.name](WorkerOptions(**options)).prepare()

    async def run(self, script, *, options=None, prompt="Go.", **given):
        self.install(script)
        worker, self.link = WORKERS[self.name](options or WorkerOptions()), RecordingLink()
        await worker.prepare()
        async with ProcessIsolation().open(self.root, self.root) as place:
            assignment = Assignment(prompt=prompt, place=place, **{"hook_command": ["hook"]} | given)
            self.link.guard = ToolGuard(assignment.role, place, "agent", self.link.log)
            return await worker.run(assignment, self.link)

    @property
    def arguments(self):
        return (self.seen / "arguments").read_text().splitlines()

    @property
    def env(self):
        return dict(each.split("=", 1) for each in (self.seen / "env").read_text().split("\0") if each)


@pytest.fixture
def fake(request, tmp_path, monkeypatch):
    """For the worker that the test module names as PROGRAM."""
    made = Fake(request.module.PROGRAM, tmp_path.resolve())
    for name in [*MODEL_KEYS, *os.environ]:
        if name in MODEL_KEYS or name.startswith(("GEMINI_", "GOOGLE_", "OPENCODE_")):
            monkeypatch.delenv(name, raising=False)
    for name, path in (("PATH", made.program.parent), ("SEEN", made.seen), ("TMPDIR", tmp_path / "temp")):
        monkeypatch.setenv(name, str(path))
    return made


def save(path, content):
    (file := Path.home() / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
