"""Choosing the sandbox's back end as a machine does: by whether bwrap is on PATH."""

import os
import shutil
import sys

import pytest

from fanfold.isolation.sandbox.restrict import landlock_abi
from tests.agent_clis import PROGRAMS

BACKENDS = ("Seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "Landlock")


def _is_here(backend):
    if backend == "bubblewrap":
        return shutil.which("bwrap")
    return backend in BACKENDS and (backend == "Seatbelt" or landlock_abi() >= 3)


def choose(backend, monkeypatch, folder):
    """Make a PATH in the empty `folder` with which the sandbox uses `backend`."""
    if not _is_here(backend):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"There is no {backend} here.")
    for name in {*PROGRAMS.split(), "curl", "wget"} - ({"bwrap"} if backend == "Landlock" else set()):
        # The tests' tasks use GNU's `sed -i`, and Homebrew calls that program gsed.
        if found := (name == "sed" and shutil.which("gsed")) or shutil.which(name):
            (folder / name).symlink_to(found)
    monkeypatch.setenv("PATH", str(folder))
