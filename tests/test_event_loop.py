"""The benchmarks' work, in small, under a detector of calls that block the event loop."""

import json
import subprocess
import sys

import pytest

from fanfold.testing import Call, Shell
from tests.running import NATIVE, task_file

# Calls are listed, not refused, as a run would take the detector's error for a task's failure.
WATCHED = """
import sys, traceback
import blockbuster.blockbuster as detector
from fanfold.cli import execute

def listing(name, wrapped, original):
    def call(*args, **kwargs):
        try:
            return wrapped(*args, **kwargs)
        except detector.BlockingError:
            frames = [frame for frame in traceback.extract_stack() if "/fanfold/" in frame.filename]
            found.add(f"{name} at {frames[-1].filename}:{frames[-1].lineno}")
            return original(*args, **kwargs)
    return call

found, wrap = set(), detector._wrap_blocking
detector._wrap_blocking = lambda *given: listing(given[3], wrap(*given), given[2])
with detector.blockbuster_ctx("fanfold"):
    PLANTED
    code = execute(sys.argv[1:])
sys.exit("\\n".join(["Blocked:", *sorted(found)]) if found else code)
"""


def watched(*args, planted=""):
    argv = [sys.executable, "-c", WATCHED.replace("PLANTED", planted), "run", *map(str, args), "--json"]
    return subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def assert_clean(done, tasks):
    assert done.returncode == 0, done.stderr
    assert [task["ok"] for task in json.loads(done.stdout)["tasks"]] == [True] * tasks


@pytest.mark.parametrize(
    "model", [NATIVE, pytest.param("anthropic:claude-haiku-4-5", marks=pytest.mark.thorough)]
)
def test_native_agents_that_stream(repo, tmp_path, scripted, model):
    def script(request):
        if request.prompt.startswith("Write"):
            turns = [Call("Write", file_path="new", content="a"), Shell("echo b >> new")]
        else:
            turns = [Call("Read", file_path="README.md"), Call("Grep", pattern="hello")]
        return [*turns, "Done. " * 200][request.turn]

    scripted(script, chunks=200)
    tasks = {f"r{n}": {"prompt": f"Read {n}", "read_only": True} for n in range(5)} | {"w": "Write"}
    assert_clean(watched(task_file(tmp_path, tasks, model=model), "-j", 21), 6)


def test_writing_tasks_that_are_checked_and_land(repo, tmp_path):
    tasks = task_file(tmp_path, {f"t{n}": f"echo {n} > {n}" for n in range(6)})
    assert_clean(watched(tasks, "--setup", "true", "--check", "true", "-j", 3), 6)


def test_the_detector_sees_a_blocking_call(repo):
    planted = "import os, fanfold.fleet.startup as s; s.allow_files_for = lambda _: os.stat('.')"
    done = watched("-t", "true", "--worker", "shell", "--read-only", planted=planted)
    assert done.returncode == 1 and "os.stat at" in done.stderr
