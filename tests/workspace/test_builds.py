"""No check passes on output that was built from other sources, and builds stay incremental."""

import os
from collections import Counter
from pathlib import Path

import pytest

from tests.repos import commit
from tests.running import checkout
from tests.workspace.projects import EVERYWHERE, SANDBOXES, assert_judged, requires, sh, under, write

MAKE = {
    "Makefile": (
        "build: $(patsubst src/%,dist/%,$(wildcard src/*))\n"
        "dist/%: src/%\n\tmkdir -p dist && cp $< $@\n"
        "test:\n\tfor test in tests/*; do sh $$test || exit 1; done\n"
    ),
    "src/total": "echo 15\n",
    "src/greeting": "echo hello\n",
    "tests/total": 'test "$(sh dist/total)" = 15\n',
    "tests/greeting": 'test "$(sh dist/greeting)" = hello\n',
}
EXTEND_MAKE = "echo true > src/tax && echo 'sh dist/tax' > tests/tax"
BREAK_MAKE = "echo 'echo 16' > src/total"

PARTS = [f"part{n}" for n in range(5)]
CMAKE = """\
cmake_minimum_required(VERSION 3.20)
project(shop C)
{settings}
enable_testing()
add_executable(shop main.c {sources})
add_test(NAME shop COMMAND shop)
"""
BUILD_AND_TEST = "cmake -S . -B build && cmake --build build && ctest --test-dir build"
C_TASKS = {"good": "echo '/* Better. */' >> part1.c", "bug": "sed -i 's/return 0/return 1/' part0.c"}


def cmake_project(repo, settings="", first="true"):
    requires("cmake", "cc", "make")
    files = {f"{part}.c": f"int {part}(void) {{ return 0; }}\n" for part in PARTS}
    files["main.c"] = "int part0(void);\nint main(void) { return part0(); }\n"
    sources = " ".join(f"{part}.c" for part in PARTS)
    commit(repo, files | {"CMakeLists.txt": CMAKE.format(settings=settings, sources=sources)})
    sh(f"{first} && {BUILD_AND_TEST}")


@under(*EVERYWHERE, quick=SANDBOXES)
def test_a_setup_that_builds_runs_again_before_each_check(run, repo):
    commit(repo, MAKE)
    result = run({"good": EXTEND_MAKE, "bug": BREAK_MAKE}, setup="make build", check="make test")
    assert_judged(result, landed=["good"], turned_away=["bug"])


@under(*EVERYWHERE)
@pytest.mark.parametrize(
    "options",
    [{"setup": "make build", "check": "make test"}, {"check": "make build test"}],
    ids=["in the setup", "in the check"],
)
def test_a_build_is_not_fooled_by_earlier_output(run, repo, options):
    commit(repo, MAKE)
    sh("make build")
    wrong = {
        "deletes": "rm src/greeting",
        "backdates": f"make build && {BREAK_MAKE} && touch -t 200001010000 src/total",
        "postdates": f"make build && {BREAK_MAKE} && touch -t 203701010000 dist/total",
        "forges": (
            "make build && cp -p dist/total old && echo 'echo 16' > dist/total && touch -r old dist/total && "
            "rm old && sed -i s/15/16/ tests/total"
        ),
    }
    result = run(wrong | {"good": EXTEND_MAKE}, jobs=1, **options)
    assert_judged(result, landed=["good"], turned_away=wrong)


@under(*SANDBOXES)
def test_the_users_own_output_passes_no_check(run, repo):
    commit(repo, MAKE)
    sh("make build")
    result = run({"bug": BREAK_MAKE}, check="make test", may_refuse=True)
    if "error" in result:
        assert "--setup" in result["error"]["message"]
    else:
        assert_judged(result, turned_away=["bug"])


@under(*SANDBOXES)
@pytest.mark.parametrize(
    "check",
    [
        "ctest --test-dir build",
        "cd build && ctest",
        "cmake --build build && ctest --test-dir build",
        f"rm -rf build && {BUILD_AND_TEST}",
        "mkdir build && cd build && cmake .. && make && ctest",
    ],
    ids=["ctest", "cd", "build", "rm -rf build", "mkdir build"],
)
def test_a_cmake_project_with_a_build_folder_is_checked_on_the_trees_code(run, repo, check):
    cmake_project(repo)
    before = checkout(repo)
    assert_judged(run(C_TASKS, check=check), landed=["good"], turned_away=["bug"])
    assert checkout(repo) == before


@under(*SANDBOXES)
def test_cmake_does_not_compile_unchanged_files_for_every_check(run, repo, outside, backend):
    log = outside / "log/calls"
    write(outside, {"log/calls": "", "count": f'#!/bin/sh\necho "$*" >> {log}\nexec "$@"\n'}, mode=0o755)
    cmake_project(repo, f"set(CMAKE_C_COMPILER_LAUNCHER {outside}/count)")
    log.write_text("")
    tasks = {part: f"echo '/* Better. */' >> {part}.c" for part in PARTS[:3]}
    result = run(tasks, "--allow-write", log.parent, check=BUILD_AND_TEST, jobs=1)
    assert_judged(result, landed=tasks)
    calls = Counter(line.rpartition("/")[2] for line in log.read_text().splitlines())
    assert all(calls[f"{part}.c"] for part in tasks)
    # Without a mount, a build folder belongs to one tree's path.
    trees = list(Path(os.environ["FANFOLD_HOME"]).glob("projects/*/trees/*"))
    assert calls["part4.c"] <= (0 if backend == "bubblewrap" else len(trees)), calls


@under(*SANDBOXES)
def test_a_changed_default_is_not_masked_by_cmakes_cache_and_the_users_choice_stays(run, repo):
    settings = """
        option(FAST "Cut (some) corners" OFF)
        option(CHOSEN "By the user" OFF)
        set(LEVEL "1" CACHE STRING "How far")
        add_test(NAME options COMMAND test "${FAST} ${LEVEL} ${CHOSEN}" = "OFF 1 ON")
    """
    cmake_project(repo, settings, first="cmake -S . -B build -DCHOSEN=ON")
    tasks = {
        "good": "echo '# Better.' >> CMakeLists.txt",
        "option": "sed -i '/FAST \"/s/OFF/ON/' CMakeLists.txt",
        "variable": "sed -i 's/LEVEL \"1/LEVEL \"2/' CMakeLists.txt",
    }
    assert_judged(run(tasks, check=BUILD_AND_TEST), landed=["good"], turned_away=["option", "variable"])
