import asyncio
import json
import os
import shutil
import subprocess
import venv

import pytest
from fanfold.attempt.caches import cache_env
from fanfold.attempt.editable import editable_warning, repoints, setup_env

from fanfold.isolation.process import ProcessIsolation


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A checkout with an activated environment inside it, a tree, and that environment's packages."""
    checkout, tree = tmp_path / "checkout", tmp_path / "tree"
    for top in (checkout, tree):
        (top / "src/shop").mkdir(parents=True)
        (top / "src/shop/__init__.py").write_text("raise SystemExit('imported')")
    venv.create(checkout / ".venv", symlinks=True)
    monkeypatch.setenv("PATH", f"{checkout}/.venv/bin:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    packages = next(checkout.glob(".venv/lib/*/site-packages"))
    (packages / "dependency.py").touch()
    return checkout, tree, packages


def warning(checkout, tree):
    async def ask():
        async with ProcessIsolation().open(tree, tree) as place:
            return await editable_warning(place, checkout)

    return asyncio.run(ask())


@pytest.mark.parametrize("how", ["pth", "finder", "hook", "PYTHONPATH", "node"])
def test_a_package_that_comes_from_the_checkout_is_named(folders, monkeypatch, how):
    checkout, tree, packages = folders
    if how == "pth":
        (packages / "easy-install.pth").write_text(f"{checkout}/src\n")
    elif how == "finder":
        (packages / "shop.pth").write_text("import __editable___shop_finder\n")
        (packages / "__editable___shop_finder.py").write_text(f"MAPPING = {{'shop': '{checkout}/src/shop'}}")
    elif how == "hook":
        (info := packages / "shop-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: shop\n")
        origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
        (info / "direct_url.json").write_text(json.dumps(origin))
    elif how == "node":
        (tree / "node_modules").mkdir()
        (tree / "node_modules/shop").symlink_to(checkout / "src/shop")
    else:
        monkeypatch.setenv("PYTHONPATH", f"{checkout}/src")
    said = warning(checkout, tree)
    assert "imports shop from your checkout" in said
    assert repoints(said.split('--setup "')[1].removesuffix('".')) is None


def test_an_environment_in_the_checkout_and_a_shadowed_install_are_no_cause(folders, monkeypatch):
    checkout, tree, packages = folders
    shutil.copytree(checkout / ".venv", tree / ".venv", symlinks=True)
    assert warning(checkout, tree) is None
    (packages / "shop.pth").write_text(f"{checkout}/src\n")
    monkeypatch.setenv("PYTHONPATH", "src")
    assert warning(checkout, tree) is None


def test_the_trees_environment_replaces_the_users(tmp_path):
    tree = tmp_path / "tree"
    for name in ("tree/.git", "tree/app/node_modules/.bin", "node_modules/.bin"):
        (tmp_path / name).mkdir(parents=True)
    assert setup_env(tree)["VIRTUAL_ENV"] is None
    assert "PATH" not in setup_env(tree)
    venv.create(tree / ".venv", symlinks=True)
    env = setup_env(tree / "app")
    assert env["VIRTUAL_ENV"] == f"{tree}/.venv"
    assert env["PATH"] == f"{tree}/.venv/bin:{tree}/app/node_modules/.bin:{os.environ['PATH']}"


@pytest.mark.parametrize(
    "setup",
    [
        "pip install -e .",
        "pip3 install -q --editable '.[dev]'",
        "npm ci && python3 -m pip install .",
        "python -m venv .venv && pip install -e .",
        "uv pip install -e .",
        "uv venv; uv pip install --system -e .",
        "A=1 /opt/env/bin/pip install -e lib",
        "source ~/env/bin/activate && pip install -e .",
        "python setup.py develop",
        "npm link",
    ],
)
def test_a_setup_that_would_repoint_the_users_environment_is_refused(setup):
    assert "your own environment" in repoints(setup)


@pytest.mark.parametrize(
    "setup",
    [
        "uv sync",
        "poetry run pip install -e .",
        "pip install -r ./requirements.txt",
        "python -m venv .venv && .venv/bin/python -m pip install -e .",
        "python -m venv env && . env/bin/activate && pip install -e .",
        "uv venv && uv pip install -e .",
        "pip install --target vendor .",
        "npm link left-pad",
    ],
)
def test_a_setup_that_stays_in_its_tree_is_allowed(setup):
    assert repoints(setup) is None


def test_caches_move_and_settings_stay(tmp_path, home, monkeypatch):
    monkeypatch.delenv("CARGO_HOME", raising=False)
    monkeypatch.setenv("MAVEN_OPTS", "-Xmx1g")
    (home / ".cargo").mkdir()
    (home / ".cargo/config.toml").write_text("[net]\n")
    env = cache_env(tmp_path)
    assert env == cache_env(tmp_path)
    assert subprocess.check_output("cat $CARGO_HOME/config.toml", shell=True, env=env) == b"[net]\n"
    assert all(str(tmp_path) in value for value in env.values())
    assert env["MAVEN_OPTS"].endswith(" -Xmx1g")
    assert not {"HOME", "XDG_CACHE_HOME", "RUSTUP_HOME"} & env.keys()
