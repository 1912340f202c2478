import pytest

from fanfold.workspace.setup_command import infer, makes, only_installs, repoints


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


@pytest.mark.parametrize(
    "setup, plain",
    [
        ("npm ci", True),
        ("cd web && pnpm install --frozen-lockfile", True),
        ("python3 -m venv .venv && .venv/bin/pip install -q -r requirements.txt -e .", True),
        ("UV_NO_CACHE=1 uv sync; bundle install", True),
        ("yarn", True),
        ("yarn build", False),
        ("npm ci && npm run build", False),
        ("npm ci || make", False),
        ("npm ci $(make)", False),
        ("pip install .", False),
        ("pip install '.[dev]'", False),
        ("./scripts/install", False),
        ("make", False),
    ],
)
def test_only_a_setup_that_plainly_installs_is_not_run_again(setup, plain):
    assert only_installs(setup) is plain


def test_what_a_setup_makes_afresh_is_not_borrowed():
    assert makes("uv sync && npm ci") == {"python", "node"}
    assert makes("pip install -r requirements.txt && npm run build") == set()


def test_a_setup_is_inferred_for_each_kind_that_has_an_installer_and_no_install(tmp_path, monkeypatch):
    for program in ("uv", "npm"):
        (tmp_path / program).touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    names = ["uv.lock", "pnpm-lock.yaml", "package-lock.json", "Gemfile.lock"]
    assert infer(names, []) == "uv sync --frozen && npm ci"
    assert infer(names, ["python"]) == "npm ci"
    assert infer(names, ["python", "node"]) is None
