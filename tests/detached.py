"""Finding the processes of detached runs, and leaving none behind."""

import os
from contextlib import suppress

import psutil
import pytest

from fanfold.store.runs import list_runs
from tests.running import until


def supervisor_of(folder):
    return psutil.Process(int((folder.path / "keeper").read_text()))


def coordinator_of(folder):
    return until(lambda: supervisor_of(folder).children())[0]


def end_runs():
    for folder, _ in list_runs():
        if folder.is_live() and (folder.path / "keeper").exists():
            with suppress(psutil.Error):
                supervisor_of(folder).terminate()
            until(lambda: not folder.is_live())  # noqa: B023


@pytest.fixture(autouse=True)
def no_run_outlives_its_test(home, monkeypatch):
    state = os.environ["FANFOLD_HOME"]
    yield
    monkeypatch.setenv("FANFOLD_HOME", state)
    end_runs()
