"""Two tasks each add a dependency with the real package manager. The packages are local."""

# A case is easiest to read on one line.
# ruff: noqa: E501

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fanfold.fold.lock_files import keeps_pins
from tests.repos import commit, git
from tests.runners import RUNNERS
from tests.running import by_name, endings, run

NAMES = ("liba", "libb")
NODE = {
    "package.json": '{\n  "name": "app",\n  "version": "1.0.0",\n  "dependencies": {}\n}\n',
    **{f"{name}/package.json": json.dumps({"name": name, "version": "1.0.0"}) for name in NAMES},
}
PROJECT = '[project]\nname = "%s"\nversion = "1.0.0"\nrequires-python = ">=3.11"\ndependencies = []\n'
PYTHON = {
    "pyproject.toml": PROJECT % "app" + "\n[tool.poetry]\npackage-mode = false\n",
    **{f"{name}/pyproject.toml": PROJECT % name + f'\n[tool.poetry]\nname = "{name}"\n' for name in NAMES},
}
CRATE = '[package]\nname = "%s"\nversion = "1.0.0"\nedition = "2021"\n\n[dependencies]\n'
RUST = {
    f"{folder}{file}": text
    for folder, name in {"": "app", "liba/": "liba", "libb/": "libb"}.items()
    for file, text in {"Cargo.toml": CRATE % name, "src/lib.rs": ""}.items()
}
GO = {"go.mod": "module app\n\ngo 1.21\n", "go.sum": "", "app.go": "package app\n"}
GO_GET = """printf 'package app\\nimport _ "example.test/§"\\n' > §.go && go get example.test/§@v1.0.0 && go mod tidy"""
# The files, the lock file, and commands that lock, add a dependency, and fail if the lock is out of date.
MANAGERS = {
    "npm": (NODE, "package-lock.json", "npm install", "npm install ./§", "npm ci"),
    "pnpm": (NODE, "pnpm-lock.yaml", "pnpm install", "pnpm add file:./§", "pnpm install --frozen-lockfile"),
    "yarn": (NODE, "yarn.lock", "yarn install", "yarn add file:./§", "yarn install --frozen-lockfile"),
    "berry": (NODE, "yarn.lock", "yarn install", "yarn add §@file:./§", "yarn install --immutable"),
    "uv": (PYTHON, "uv.lock", "uv lock", "uv add --no-sync --no-workspace ./§", "uv lock --check"),
    "poetry": (PYTHON, "poetry.lock", "poetry lock", "poetry add --lock ./§", "poetry check --lock"),
    "cargo": (RUST, "Cargo.lock", "cargo generate-lockfile", "cargo add --path § && cargo fetch", "cargo fetch --locked"),
    "go": (GO, "go.sum", "go mod tidy", GO_GET, "go mod tidy -diff"),
}  # fmt: skip


def serve_go_modules(folder):
    for name in NAMES:
        (versions := folder / f"example.test/{name}/@v").mkdir(parents=True)
        (versions / "v1.0.0.info").write_text('{"Version": "v1.0.0"}')
        (versions / "v1.0.0.mod").write_text(manifest := f"module example.test/{name}\n")
        with zipfile.ZipFile(versions / "v1.0.0.zip", "w") as archive:
            for file, text in {"go.mod": manifest, "a.go": f"package {name}\n"}.items():
                archive.writestr(f"example.test/{name}@v1.0.0/{file}", text)
    return folder.as_uri()


@pytest.mark.thorough
@pytest.mark.parametrize("manager", MANAGERS)
async def test_a_lock_file_in_conflict_is_made_again_with_no_model(
    repo, runners, outside, monkeypatch, manager
):
    files, lock, make, add, check = MANAGERS[manager]
    runners(*{"uv": [], "berry": ["npm"]}.get(manager, [manager]))
    extra = {"berry": RUNNERS / "berry/node_modules/.bin", "uv": Path(sys.executable).parent}.get(manager)
    monkeypatch.setenv("PATH", str(extra or outside), prepend=os.pathsep)
    variables = {
        "GOPROXY": serve_go_modules(outside),
        "GOSUMDB": "off",
        "GOFLAGS": "-modcacherw",
        "UV_OFFLINE": "1",
        "UV_PYTHON": sys.executable,
        "POETRY_VIRTUALENVS_CREATE": "false",
        "YARN_ENABLE_IMMUTABLE_INSTALLS": "false",
        "YARN_ENABLE_TELEMETRY": "false",
        "YARN_NODE_LINKER": "node-modules",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CI", raising=False)
    commit(repo, {**files, ".gitignore": "node_modules\n.yarn\n.venv\ntarget\n"})
    subprocess.run(make, shell=True, check=True, capture_output=True)
    commit(repo, {"made": ""})
    result = await run({name: add.replace("§", name) for name in NAMES}, check=check)
    assert endings(result) == dict.fromkeys(NAMES, "merged"), [task["reason"] for task in result["tasks"]]
    resolved = [each for name in NAMES for each in by_name(result)[name]["resolved"]]
    assert {"path": lock, "how": "regenerated", "lines": []} in resolved
    assert all(name in git(repo, "show", f"{result['branch']}:{lock}") for name in NAMES)


def test_a_lock_file_that_has_lost_one_sides_upgrade_is_not_accepted():
    base, ours, theirs = b"a 1.0.0 b 1.0.0", b"a 1.1.0 b 1.0.0", b"a 1.0.0 b 2.0.0"
    assert keeps_pins(base, ours, theirs, b"a 1.1.0 b 2.0.0")
    assert not keeps_pins(base, ours, theirs, ours) and not keeps_pins(base, ours, theirs, theirs)
