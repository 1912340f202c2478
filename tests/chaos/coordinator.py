"""The `fanfold` command, forked from a process that has done the imports, and the blows that it takes."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from itertools import count
from unittest.mock import patch

import psutil

from fanfold import cli

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.chaos.warm"])
_STEPS = ("subprocess.Popen", "os.posix_spawn", "os.rename", "sqlite3.connect")
_PATIENCE = 150
_HURRIED = {
    "fanfold.models.retry.FIRST_BACKOFF": 0.005,
    "fanfold.executor.throttle.LONGEST_WAIT": 0.02,
    "fanfold.executor.throttle.SECONDS_A_SUCCESS": 0.002,
    "fanfold.fleet.lifecycle.backoff": lambda *_: 0.01,
}


def fanfold(world, *arguments, blows=()):
    """Its exit code, stdout and stderr."""
    process = _FORKS.Process(target=_become, args=[world, arguments, blows])
    process.start()
    process.join(_PATIENCE)
    hung = process.is_alive()
    if hung:
        os.kill(process.pid, signal.SIGABRT)
        process.join()
    out, err = ((world.folder / name).read_text() for name in ("stdout", "stderr"))
    assert not hung, f"fanfold {arguments[0]} hangs:\n{err}"
    assert "Traceback" not in err, err
    return process.exitcode, out, err


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _become(world, arguments, blows):
    os.setsid()
    os.chdir(world.repo)
    os.environ.clear()
    os.environ.update(world.env)
    for number, name in ((1, "stdout"), (2, "stderr")):
        with (world.folder / name).open("w") as file:
            os.dup2(file.fileno(), number)
    faulthandler.enable()
    for name, value in _HURRIED.items():
        patch(name, value).start()
    schedule, steps = {}, count(1)
    for blow in blows:
        schedule.setdefault(blow.step, []).append(lambda blow=blow: _after(blow.delay, _strike, world, blow))
        if blow.lasts and blow.kind in ("blocks", "inodes"):
            schedule.setdefault(blow.step + blow.lasts, []).append(world.make_room)

    def step(event, _):
        if event in _STEPS:
            for act in schedule.get(next(steps), ()):
                act()

    sys.addaudithook(step)
    sys.argv = ["fanfold", *arguments]
    cli.main()


def _after(delay, act, *arguments):
    if delay:
        threading.Timer(delay, act, arguments).start()
    else:
        act(*arguments)


def _strike(world, blow):
    world.note("blow", "-", blow.kind)
    if blow.kind in ("blocks", "inodes"):
        for name in blow.disks:
            world.disks[name].fill(blow.kind, blow.spare)
    else:
        if blow.kind == "kill" and blow.takes_all:
            world.note("blow", "-", "kill-all")
            kill(psutil.Process().children(recursive=True))
        os.kill(os.getpid(), signal.SIGKILL if blow.kind == "kill" else signal.SIGTERM)
