"""Running fanfold as a user does, and watching what it does."""

import asyncio
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from fanfold import Fleet, Task
from tests.preloaded import FANFOLD as FANFOLD
from tests.preloaded import run_fanfold
from tests.repos import git

NATIVE = "openai-chat:gpt-4o-mini"


def fanfold(*args, code=0, **options):
    done = run_fanfold(*args, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stdout + done.stderr
    return done


def report(*args, **options):
    return json.loads(fanfold(*args, "--json", **options).stdout)


def start(*args, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [*FANFOLD, *map(str, args)], text=True, start_new_session=True, **pipes, **options
    )


def task_file(folder, tasks, **options):
    """A task file from `{name: prompt or keys}`, for the shell worker unless told otherwise."""
    path = folder / "tasks.json"
    options = options if "model" in options else {"worker": "shell", **options}
    path.write_text(json.dumps({**options, "tasks": [task.given() for task in tasks_of(tasks)]}))
    return path


def tasks_of(tasks):
    return [
        Task(name=name, **(keys if isinstance(keys, dict) else {"prompt": keys}))
        for name, keys in tasks.items()
    ]


async def run(tasks, **options):
    """The report of an in-process run."""
    options = options if "model" in options else {"worker": "shell", **options}
    async with Fleet(tasks=tasks_of(tasks), **options) as fleet:
        pass
    return fleet.report()


def by_name(result):
    return {task["name"]: task for task in result["tasks"]}


def endings(result):
    return {task["name"]: task["merge"] or task["status"] for task in result["tasks"]}


def awaiting(mark):
    """Shell text that waits for a file in `$MARKS`."""
    return f'until [ -e "$MARKS/{mark}" ]; do sleep 0.02; done'


def after_landing(repo, subject):
    """Shell text that waits until a result branch has a commit of the task named `subject`.

    It needs `unconfined`: a sandbox hides the repository.
    """
    return f"until git -C '{repo}' log --branches | grep -qx ' *Fanfold-Task: {subject}'; do sleep 0.05; done"


def landed(repo, name):
    return f"Fanfold-Task: {name}\n" in git(repo, "log", "--branches", "--format=%B") + "\n"


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


async def eventually(condition):
    return await asyncio.to_thread(until, condition)


def pid_in(path):
    return int(until(lambda: path.exists() and path.read_text().strip()))


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def checkout(repo):
    """Everything of the user's that a run must leave alone, down to the bytes of the index."""
    files = {
        path: path.read_bytes() for path in repo.rglob("*") if path.is_file() and ".git" not in path.parts
    }
    own = {name: (repo / ".git" / name).read_bytes() for name in ("HEAD", "index", "config")}
    refs = [line for line in git(repo, "for-each-ref").splitlines() if "fanfold" not in line]
    return files, own, refs, git(repo, "stash", "list")


def kept(repo, path):
    """Each version of `path` that any of fanfold's refs holds."""
    refs = git(repo, "for-each-ref", "--format=%(refname)", "refs/fanfold").split()
    return {git(repo, "show", f"{ref}:{path}") for ref in refs if git(repo, "ls-tree", ref, path)}


def stored_bytes():
    return b"".join(
        path.read_bytes() for path in Path(os.environ["FANFOLD_HOME"], "runs").rglob("*") if path.is_file()
    )


def require(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
