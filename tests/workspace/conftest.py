"""A user's machine: a home folder outside /tmp, a checkout in it, and one way of confining commands."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from fanfold.trees import disk
from tests.images import container_options as container_options
from tests.images import python_container_options as python_container_options
from tests.preloaded import run_fanfold
from tests.repos import make_repo
from tests.running import task_file
from tests.sandboxes import choose
from tests.workspace.projects import SYSTEM_PYTHON

TOOLS = "ar as cc cmake ctest gcc gh java ld make npm ranlib zsh"


@pytest.fixture(autouse=True)
def home(home, outside, monkeypatch):
    folder = shutil.copytree(home, outside / "home")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("FANFOLD_HOME", str(folder / ".local/state/fanfold"))
    of_this_machine = ("UV_", "PIP_", "NPM_", "PYTHON", "VIRTUAL_ENV", "CONDA_", "CARGO_", "GO", "TMPDIR")
    for name in list(os.environ):
        if name.upper().startswith(of_this_machine):
            monkeypatch.delenv(name)
    yield folder
    for tree in folder.glob(".local/state/fanfold/projects/*/trees/*-named"):
        disk.remove(tree.resolve())


@pytest.fixture
def repo(home, monkeypatch):
    ignored = ".env\n.venv/\n__pycache__/\n_version.py\n*.so\nbuild/\ndist/\nnode_modules/\n"
    folder = make_repo(home / "code/shop", {"README.md": "hello\n", ".gitignore": ignored})
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def in_tmp():
    """A folder in the real /tmp."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def isolation(request, backend, outside, monkeypatch):
    """The run options for `backend`. PATH gets the build tools, and no agent CLI under a sandbox."""
    tools = {name: shutil.which(name) for name in TOOLS.split()}
    tools |= {"uv": Path(sys.executable).with_name("uv"), "python3": SYSTEM_PYTHON}
    (programs := outside / "bin").mkdir()
    if backend == "container":
        options = {"isolation": "container", **request.getfixturevalue("python_container_options")}
        monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    else:
        options = {}
        choose(backend, monkeypatch, programs)
    for name, path in tools.items():
        if path and not (programs / name).exists():
            (programs / name).symlink_to(path)
    return options


@pytest.fixture
def run(repo, isolation, outside):
    """`run(tasks, *flags, **options)` is the JSON that `fanfold run` prints. A refusal fails the test."""

    def run(tasks, *flags, may_refuse=False, **options):
        file = task_file(outside, tasks, **isolation, **options)
        done = run_fanfold("run", file, "--json", *flags)
        assert "fanfold/cli/" not in done.stderr and done.stdout, done.stderr
        result = json.loads(done.stdout)
        assert may_refuse or "error" not in result, result["error"]["message"]
        print(done.stderr, json.dumps(result, indent=1))
        return result

    return run
