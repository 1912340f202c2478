"""Runs a check on a few files, as a tree's lease does."""

import sys
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest

from fanfold.core.protocols import Grants, IsolationOptions, Needs
from fanfold.core.secrets import Redactor
from fanfold.executor.commands import Reading, run_check
from fanfold.isolation.process import ProcessIsolation


@pytest.fixture
def check(tmp_path, monkeypatch):
    """`await check(command, {path: text})`. The files stay for later calls, in `check.root`."""
    root, temp = tmp_path / "tree", Path(tempfile.mkdtemp(dir=tmp_path))
    root.mkdir()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # For speed.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    async def run(command, files={}, *, prefix="", timeout=120, **reading):  # noqa: B006
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(dedent(text).lstrip("\n"))
        isolation = ProcessIsolation(IsolationOptions())
        await isolation.prepare(Needs())
        async with isolation.open(root, root / prefix, Grants(writable=(temp,))) as place:
            reading = Reading(folder=root / prefix, prefix=prefix, temp=temp, **reading)
            return await run_check(place, command, timeout, Redactor(), reading)

    run.root = root
    return run


def statuses(ran):
    assert ran.results, ran.output
    return {name: result.status for name, result in ran.results.by_id.items()}
