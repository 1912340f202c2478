"""Small projects that install and build with no registry, and what a run made of their tasks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.repos import commit
from tests.running import require
from tests.sandboxes import BACKENDS
from tests.workspace.build_backend import write_wheel

SANDBOXES = BACKENDS
# The one that macOS ships is too old.
SYSTEM_PYTHON = os.path.realpath(sys.executable) if sys.platform == "darwin" else "/usr/bin/python3"
EVERYWHERE = (*SANDBOXES, "container")
LANDED, TURNED_AWAY = "landed", "turned away"


def under(*backends, quick=(), as_root=False):
    """Runs a test under each of `backends`. All but the `quick` ones are thorough.

    CI runs it as an ordinary user. It runs it as root too if it has a quick back end or says `as_root`,
    as it should if file permissions could be what makes it pass.
    """
    slow = [pytest.mark.thorough, pytest.mark.nobody(only=not (quick or as_root))]
    return pytest.mark.parametrize(
        "backend", [pytest.param(name, marks=[] if name in quick else slow) for name in backends]
    )


def outcomes(result):
    """For each task: landed, turned away by a check, or else why it ended."""

    def outcome(task):
        if task["merge"] == "merged":
            return LANDED
        reason = task["reason"] or {"code": task["status"], "message": ""}
        if reason["code"] in ("check_failed", "rejected"):
            return TURNED_AWAY
        return f"{reason['code']}: {reason['message']}"

    return {task["name"]: outcome(task) for task in result["tasks"]}


def assert_judged(result, landed=(), turned_away=()):
    expected = dict.fromkeys(landed, LANDED) | dict.fromkeys(turned_away, TURNED_AWAY)
    wrong = {name: outcome for name, outcome in outcomes(result).items() if outcome != expected.get(name)}
    assert outcomes(result) == expected, f"These ended otherwise than they should: {wrong}"
    assert result["verified"] or not landed, "The branch is not verified."


def sh(command):
    """Runs a command as the user does, in the checkout."""
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def write(folder, files, mode=0o644):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(mode)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.is_symlink()}


PYPROJECT = """\
[project]
name = "shop"
version = "1.0"
requires-python = ">=3.11"
dependencies = ["rates", "runtests"]

[build-system]
requires = []
build-backend = "build_backend"
backend-path = ["tools"]

[tool.build_backend]
editable = "{editable}"

[tool.uv]
no-index = true
find-links = ["wheels"]
"""
RUNTESTS = """\
import glob, runpy

def main():
    for path in sorted(glob.glob("tests/test_*.py")):
        runpy.run_path(path)

if __name__ == "__main__":
    main()
"""
BREAK_PYTHON = "sed -i 's/price [*]/price +/' src/shop/__init__.py"
EXTEND_PYTHON = "echo 'TAX = 5' > src/shop/tax.py && echo 'from shop.tax import TAX' > tests/test_tax.py"


def python_project(repo, files=(), editable="pth"):
    """A src layout. Its dependencies, the test runner `runtests` among them, are wheels in the repository."""
    (wheels := repo / "wheels").mkdir()
    write_wheel(wheels, "rates", {"rates.py": "RATE = 3\n"})
    write_wheel(wheels, "colors", {"colors.py": "RED = 1\n"})
    write_wheel(wheels, "runtests", {"runtests.py": RUNTESTS}, script="runtests = runtests:main")
    sources = {
        "pyproject.toml": PYPROJECT.format(editable=editable),
        "tools/build_backend.py": Path(__file__).with_name("build_backend.py").read_text(),
        "src/shop/__init__.py": "import rates\n\ndef total(price):\n    return price * rates.RATE\n",
        "tests/test_total.py": "import shop\nassert shop.total(5) == 15\n",
    }
    commit(repo, sources | dict(files))


def install(venv, target="--editable ."):
    sh(f"{SYSTEM_PYTHON} -m venv --without-pip {venv} && uv pip install --python {venv}/bin/python {target}")


def activate(venv, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    monkeypatch.setenv("PATH", str(venv / "bin"), prepend=os.pathsep)


def requires(*programs):
    for program in programs:
        require(program)
