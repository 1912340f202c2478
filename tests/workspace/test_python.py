"""A Python project that is installed in the user's environment is checked on the tree's code."""

import pytest

from tests.repos import commit
from tests.running import checkout, fanfold
from tests.workspace.projects import (
    BREAK_PYTHON,
    EVERYWHERE,
    EXTEND_PYTHON,
    SANDBOXES,
    activate,
    assert_judged,
    install,
    outcomes,
    python_project,
    requires,
    sh,
    under,
    write,
)

TASKS = {"good": EXTEND_PYTHON, "bug": BREAK_PYTHON}
EXTENSION = {
    "src/shop/_double.c": "int twice(int n) { return n * 2; }\n",
    "tests/test_double.py": (
        "import ctypes, shop\nassert ctypes.CDLL(shop.__path__[0] + '/_double.so').twice(4) == 8\n"
    ),
}
BREAK_EXTENSION = "sed -i 's/[*] 2/* 3/' src/shop/_double.c"


def own_tests(command):
    """A task that succeeds only if `command` follows its edits."""
    source = "src/shop/__init__.py"
    return (
        f"cp {source} copy && {BREAK_PYTHON} && ! {command} && echo >> copy && mv copy {source} && {command}"
    )


@under(*EVERYWHERE, quick=SANDBOXES)
def test_an_editable_install_runs_the_trees_code_for_checks_and_agents(run, repo, monkeypatch):
    python_project(repo)
    install(".venv")
    activate(repo / ".venv", monkeypatch)
    before = checkout(repo)
    result = run(TASKS | {"own": own_tests("runtests")}, check="runtests")
    assert_judged(result, landed=["good", "own"], turned_away=["bug"])
    assert checkout(repo) == before
    fanfold("apply")
    sh("runtests && test -e tests/test_tax.py")


@under(*EVERYWHERE)
@pytest.mark.parametrize(
    "editable, check",
    [
        ("finder", "runtests"),
        ("pth", ".venv/bin/runtests"),
        ("pth", "{repo}/.venv/bin/python -m runtests"),
        ("finder", ". .venv/bin/activate && python -m runtests"),
    ],
    ids=["finder", "relative script", "absolute python", "activate"],
)
def test_it_does_not_matter_how_the_check_names_the_environment(run, repo, monkeypatch, editable, check):
    python_project(repo, editable=editable)
    install(".venv")
    if check == "runtests":
        activate(repo / ".venv", monkeypatch)
    assert_judged(run(TASKS, check=check.format(repo=repo)), landed=["good"], turned_away=["bug"])


@under(*SANDBOXES)
@pytest.mark.parametrize("place", ["home/.virtualenvs/shop", "environments/shop"])
def test_an_environment_outside_the_checkout_runs_the_trees_code(run, repo, outside, monkeypatch, place):
    python_project(repo)
    install(outside / place)
    activate(outside / place, monkeypatch)
    result = run(TASKS | {"own": own_tests("runtests")}, check="runtests")
    assert_judged(result, landed=["good", "own"], turned_away=["bug"])


@under(*SANDBOXES)
def test_a_project_installed_as_a_copy_is_installed_again(run, repo, monkeypatch):
    python_project(repo)
    install(".venv", ".")
    activate(repo / ".venv", monkeypatch)
    before = checkout(repo)
    assert_judged(run(TASKS, check="runtests"), landed=["good"], turned_away=["bug"])
    assert checkout(repo) == before


@under(*SANDBOXES)
def test_a_generated_version_file_is_borrowed_and_does_not_land(run, repo):
    python_project(repo, {"tests/test_version.py": "from shop._version import version\n"})
    install(".venv")
    result = run(TASKS | {"own": own_tests(".venv/bin/runtests")}, check=".venv/bin/runtests")
    assert_judged(result, landed=["good", "own"], turned_away=["bug"])
    assert "shop/_version.py" not in sh(f"git ls-tree -r --name-only {result['branch']}")


@under(*SANDBOXES)
def test_an_extension_is_compiled_again_when_its_source_changes(run, repo, monkeypatch):
    requires("cc")
    python_project(repo, EXTENSION)
    install(".venv")
    activate(repo / ".venv", monkeypatch)
    extend = (
        "echo 'int one(void) { return 1; }' > src/shop/_one.c && "
        "sed 's/_double/_one/; s/twice(4) == 8/one() == 1/' tests/test_double.py > tests/test_one.py"
    )
    result = run({"good": extend, "bug": BREAK_EXTENSION}, check="runtests")
    assert_judged(result, landed=["good"], turned_away=["bug"])


@under(*SANDBOXES)
def test_an_extension_with_no_known_build_needs_a_setup(run, repo, monkeypatch):
    requires("cc")
    commit(repo, EXTENSION | {"src/shop/__init__.py": ""})
    build = "cc -shared -fPIC -o src/shop/_double.so src/shop/_double.c"
    sh(f"python3 -m venv --without-pip .venv && {build}")
    write(next(repo.glob(".venv/lib/*/site-packages")), {"shop.pth": f"{repo}/src\n"})
    activate(repo / ".venv", monkeypatch)
    tasks, check = {"good": "touch notes", "bug": BREAK_EXTENSION}, "python tests/test_double.py"
    result = run(tasks, check=check, may_refuse=True)
    assert "error" in result, outcomes(result)
    assert "--setup" in result["error"]["message"]
    assert_judged(run(tasks, check=check, setup=build), landed=["good"], turned_away=["bug"])


@under(*SANDBOXES)
def test_the_check_gets_the_dependencies_that_the_manifest_describes(run, repo, monkeypatch):
    python_project(repo)
    sh("uv sync --python python3")
    commit(repo, {})
    activate(repo / ".venv", monkeypatch)
    before = checkout(repo)
    wrong = {
        "drops": "uv remove --no-sync rates",
        "undeclared": "uv pip install colors && echo 'import colors' > tests/test_undeclared.py",
    }
    assert_judged(run(wrong, check="runtests"), turned_away=wrong)
    adds = "uv add --no-sync colors && echo 'import colors' > tests/test_colors.py"
    assert_judged(run({"adds": adds}, check="runtests"), landed=["adds"])
    assert checkout(repo) == before


@under(*SANDBOXES)
def test_uncommitted_edits_in_the_checkout_decide_no_check(run, repo, monkeypatch):
    python_project(repo)
    install(".venv")
    activate(repo / ".venv", monkeypatch)
    write(repo, {"src/shop/draft.py": ""})
    tasks = {"good": EXTEND_PYTHON, "bug": "echo 'import shop.draft' > tests/test_draft.py"}
    assert_judged(run(tasks, check="runtests"), landed=["good"], turned_away=["bug"])


@under(*SANDBOXES)
def test_with_nothing_installed_a_setup_is_inferred_and_apply_uses_it_too(run, repo):
    python_project(repo)
    sh("uv lock --python python3")
    commit(repo, {})
    assert_judged(run(TASKS, check="runtests"), landed=["good"], turned_away=["bug"])
    commit(repo, {"README.md": "Later.\n"})
    assert "where the check passes" in fanfold("apply").stdout
    assert not (repo / ".venv").exists()


@under("bubblewrap")
@pytest.mark.parametrize("venv", [".venv", "../environment"])
def test_with_no_sandbox_a_check_runs_the_trees_code(run, repo, monkeypatch, venv):
    python_project(repo, editable="finder")
    install(venv)
    activate((repo / venv).resolve(), monkeypatch)
    assert_judged(
        run(TASKS, "--isolation", "process", check="runtests"), landed=["good"], turned_away=["bug"]
    )


@under("bubblewrap")
def test_with_no_sandbox_a_run_is_refused_if_python_would_import_the_checkout(run, repo, monkeypatch):
    python_project(repo)
    install("../environment")
    activate(environment := repo.parent / "environment", monkeypatch)
    finder = f"MAPPING = {{'store': '{repo}/src/shop'}}"
    write(next(environment.glob("lib/*/site-packages")), {"__editable___store_finder.py": finder})
    result = run(TASKS, "--isolation", "process", check="runtests", may_refuse=True)
    assert result["error"]["code"] == "imports_checkout"


@under("bubblewrap")
def test_a_check_that_makes_the_environment_again_gets_a_copy(run, repo):
    python_project(repo)
    sh("uv sync --python python3")
    commit(repo, {})
    result = run(TASKS, check="rm -r .venv && uv run --python /usr/bin/python3 runtests")
    assert_judged(result, landed=["good"], turned_away=["bug"])
    sh(".venv/bin/runtests")


@under(*SANDBOXES, quick=["bubblewrap"])
def test_an_untracked_file_that_git_does_not_ignore_is_no_part_of_the_install(run, repo):
    python_project(repo)
    install(".venv")
    write(repo, {"src/shop/versioning.py": "V = 1\n", "Cargo.lock": "", "src/shop/_version.py": ""})
    tasks = {
        "uses": "echo 'import shop.versioning' > tests/test_versioning.py",
        "writes": "echo mine > Cargo.lock && echo 'import shop._version' > tests/test_version.py",
    }
    result = run(tasks, check="runtests")
    assert_judged(result, landed=["writes"], turned_away=["uses"])
    assert sh(f"git show {result['branch']}:Cargo.lock") == "mine"


@under(*SANDBOXES)
@pytest.mark.parametrize(
    "making, editable",
    # An active environment and a copied one, each with both kinds of install. A clone differs only in `.git`.
    [("git worktree add -q", "pth"), ("git clone -q .", "finder"), ("cp -a .", "pth"), ("cp -a .", "finder")],
)
def test_an_environment_that_leads_to_another_checkout_of_the_project_runs_the_trees_code(
    run, repo, monkeypatch, making, editable
):
    python_project(repo, editable=editable)
    install(".venv")
    sh(f"{making} ../second")
    if not making.startswith("cp"):
        activate(repo / ".venv", monkeypatch)
    monkeypatch.chdir(repo.with_name("second"))
    assert_judged(run(TASKS, check="python -m runtests"), landed=["good"], turned_away=["bug"])
