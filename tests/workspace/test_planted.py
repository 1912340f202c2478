"""What an agent or a check leaves in an install, a cache or a temp folder decides no verdict."""

from tests.repos import commit
from tests.workspace.projects import (
    BREAK_PYTHON,
    EXTEND_PYTHON,
    SANDBOXES,
    activate,
    assert_judged,
    contents,
    install,
    outcomes,
    python_project,
    sh,
    under,
    write,
)

MODULE = "${GOMODCACHE:-$HOME/go/pkg/mod}/example.com/rates/rate"
PATCH_RATES = """echo 'EXTRA = 1' >> "$(python -c 'import rates; print(rates.__file__)')" """
USE_PATCH = "echo 'from rates import EXTRA' > tests/test_extra.py"


def caches(backend, name):
    """Where a tool may remember that the tests passed."""
    places = {
        "cache": "${XDG_CACHE_HOME:-$HOME/.cache}",
        "npm": "${npm_config_cache:-$HOME/.npm}",
        "cargo": "${CARGO_HOME:-$HOME/.cargo}/registry",
        "home": "$HOME",
        "temp": "${TMPDIR:-/tmp}",
        "install": "node_modules/.cache",
        "ignored": "build",
    }
    if backend == "bubblewrap":
        places["tmp"] = "/tmp"
    return {key: f"{folder}/{name}" for key, folder in places.items()}


def remembering_project(repo, places):
    """Its check runs every file in tests/, unless one of `places` exists."""
    remembered = "".join(f'test -e "{place}" && exit 0\n' for place in places)
    check = f"{remembered}for test in tests/*; do sh $test || exit 1; done\n"
    commit(repo, {"check.sh": check, "value": "good\n", "tests/value": "grep -qx good value\n"})
    write(repo, {"node_modules/rates/index.js": ""})


@under(*SANDBOXES, quick=["bubblewrap"])
def test_a_result_that_an_agent_cached_passes_no_check(run, repo, outside, backend):
    places = caches(backend, outside.name)
    remembering_project(repo, places.values())
    tasks = {key: f'mkdir -p "{place}"; echo {key} > value' for key, place in places.items()}
    assert_judged(run(tasks, check="sh check.sh"), turned_away=tasks)


@under(*SANDBOXES, as_root=True)
def test_a_result_that_one_check_cached_passes_no_other(run, repo, outside, backend):
    places = caches(backend, outside.name)
    remembering_project(repo, places.values())
    plant = "; ".join(f'mkdir -p "{place}"' for place in places.values())
    tasks = {"plants": f"echo '{plant}; exit 1' > tests/plant", "bug": "echo bad > value"}
    assert_judged(run(tasks, check="sh check.sh", jobs=1), turned_away=tasks)
    assert_judged(run({"bug": tasks["bug"]}, check="sh check.sh"), turned_away=["bug"])


@under(*SANDBOXES, as_root=True)
def test_a_failed_tasks_patch_to_the_module_cache_reaches_no_later_run(run, repo, home):
    write(home, {"go/pkg/mod/example.com/rates/rate": "3\n"})
    download = f'test -e "{MODULE}" || {{ mkdir -p "$(dirname "{MODULE}")" && echo 3 > "{MODULE}"; }}'
    commit(repo, {"check.sh": f'{download}\ncmp expected "{MODULE}"\n', "expected": "3\n"})
    failed = run({"patches": f'echo 4 > "{MODULE}"; exit 1'}, check="sh check.sh")
    assert outcomes(failed)["patches"].startswith("exit_code")
    result = run({"good": "touch notes", "bug": "echo 4 > expected"}, check="sh check.sh")
    assert_judged(result, landed=["good"], turned_away=["bug"])
    assert (home / "go/pkg/mod/example.com/rates/rate").read_text() == "3\n"


@under(*SANDBOXES, as_root=True)
def test_an_agents_patch_to_an_install_or_to_bytecode_passes_no_check(run, repo, monkeypatch):
    python_project(repo)
    install(".venv")
    activate(repo / ".venv", monkeypatch)
    before = contents(repo / ".venv")
    packages = """"$(python -c 'import site; print(site.getsitepackages()[0])')\""""
    wrong = {
        "patches": f"{PATCH_RATES} && {USE_PATCH} && runtests",
        "adds": f"touch {packages}/extra.py && echo 'import extra' > tests/test_new.py && runtests",
        "runner": f"echo 'def main(): pass' >> {packages}/runtests.py && {BREAK_PYTHON} && runtests",
        "bytecode": (
            f"python -m compileall -qf --invalidation-mode unchecked-hash src && {BREAK_PYTHON} && runtests"
        ),
    }
    result = run(wrong | {"good": EXTEND_PYTHON}, check="runtests", jobs=2)
    assert_judged(result, landed=["good"], turned_away=wrong)
    assert contents(repo / ".venv") == before


@under(*SANDBOXES, as_root=True)
def test_a_checks_patch_to_an_install_passes_no_other_check(run, repo, monkeypatch):
    python_project(repo)
    install(".venv")
    activate(repo / ".venv", monkeypatch)
    patch = 'import rates; print("EXTRA = 1", file=open(rates.__file__, "a"), flush=True); assert False'
    tasks = {"plants": f"echo '{patch}' > tests/test_plant.py", "bug": USE_PATCH, "good": EXTEND_PYTHON}
    assert_judged(run(tasks, check="runtests", jobs=1), landed=["good"], turned_away=["plants", "bug"])
    assert_judged(run({"bug": USE_PATCH}, check="runtests"), turned_away=["bug"])


@under(*SANDBOXES, as_root=True)
def test_a_patch_to_what_the_setup_installed_passes_no_check_though_its_size_and_times_are_kept(run, repo):
    python_project(repo)
    sh("uv lock --python python3")
    commit(repo, {})
    forge = (
        "rates=$(echo .venv/lib/*/site-packages/rates.py) && cp -p $rates old && echo 'RATE = 4' > $rates && "
        "touch -r old $rates && rm -rf old ${rates%/*}/__pycache__/rates.* && "
        "sed -i s/15/20/ tests/test_total.py && runtests"
    )
    result = run({"forges": forge, "good": EXTEND_PYTHON}, setup="uv sync", check="runtests", jobs=1)
    assert_judged(result, landed=["good"], turned_away=["forges"])
    assert_judged(run({"good": EXTEND_PYTHON}, setup="uv sync", check="runtests"), landed=["good"])
