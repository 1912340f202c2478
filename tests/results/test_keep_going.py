"""On a red base, a tolerated failure hides nothing, or else the results say that it has."""

import json

import pytest

from tests.results.checking import check as check
from tests.results.checking import statuses

# It stands for a runner where only the shell is under test. `python` would cost ten times as much.
FILES = {"bin/pytest": '#!/bin/sh\necho "ran $*"; echo \'1 passed in 0.01s\'; [ "$1" != bad ]\n', "sub/a": ""}


@pytest.fixture
async def going(check, monkeypatch):
    await check("chmod +x bin/pytest", FILES)
    monkeypatch.setenv("PATH", str(check.root / "bin"), prepend=":")

    async def run(command, files={}):  # noqa: B006
        ran = await check(command, files, keep_going=True)
        said = " ".join(line[4:] for line in ran.output.splitlines() if line.startswith("ran "))
        return ran, (said, ran.exit_code, ran.results.complete)

    return run


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("pytest bad && (exit 7) && pytest b", ("bad b", 1, True)),
        (
            'A=x && cd sub && pytest bad &&\n pytest "$A && y;" \\\n && pytest `ls`',
            ("bad x && y; a", 1, True),
        ),
        ("pytest bad && exec pytest b", ("bad b", 1, True)),
        ("pytest a && cd nowhere 2>&- && pytest b", ("a", 2, False)),
        ("pytest bad && pytest b || pytest c", ("bad c", 0, True)),
        ("pytest a # && pytest b", ("a", 0, True)),
        ("set -e; pytest bad; pytest b", ("bad", 1, False)),
        ("pytest a && (set -e; pytest bad; pytest b)", ("a bad", 1, False)),
        ("sh ci.sh", ("bad", 1, False)),
        ("./bin/pytest bad --fail-fast", ("bad --fail-fast", 1, False)),
        ("set -e; pytest bad; grep -q x y", ("bad", 1, False)),
        ("pytest bad; r=$?; sh lint.sh; exit $r", ("bad", 1, False)),
        ("pytest bad; r=$?; pytest b; exit $r", ("bad b", 1, True)),
        ("make; pytest b", ("bad b", 0, True)),
        ("if make; then pytest a; else pytest b; fi", ("bad b", 0, True)),
    ],
)
async def test_every_step_runs_or_the_results_are_incomplete(going, command, expected):
    _, outcome = await going(
        command, {"ci.sh": "set -e\npytest bad\npytest b\n", "Makefile": "a:\n\t@pytest bad\n"}
    )
    assert outcome == expected


@pytest.mark.parametrize(
    ("makefile", "expected"),
    [
        (
            "test: lint\n\tpytest bad && pytest b\n\t@pytest c\nlint:\n\t@pytest bad\n",
            ("bad bad b c", 2, True),
        ),
        ("test:\n\t$(MAKE) inner\n\tpytest c\ninner:\n\tpytest bad\n", ("bad c", 2, True)),
        (
            "N := $(shell false && echo no)\ntest:\n\tpytest $N $(firstword $(MAKEFILE_LIST))\n",
            ("Makefile", 0, True),
        ),
        ("test:\n\t-pytest bad\n\tpytest b\n", ("bad b", 0, True)),
        ("test:\n\t-pytest a\n\tpytest bad\n\tpytest b\n", ("a bad", 2, False)),
        (
            "SHELL := bash -eu -o pipefail\ntest:\n\tpytest bad | cat\n\t[[ a ]] && pytest b\n",
            ("bad b", 2, True),
        ),
        (".SHELLFLAGS := -ec\ntest:\n\tpytest bad\n", ("bad", 2, True)),
        (".SHELLFLAGS := -ec\ntest: lint\n\tpytest b\nlint:\n\tpytest bad\n", ("bad", 2, False)),
    ],
)
async def test_make_goes_on_and_fails_as_it_would_have(going, makefile, expected):
    ran, outcome = await going("make", {"Makefile": makefile})
    assert outcome == expected, ran.output


async def test_npm_runs_every_script_and_each_step_is_a_result(going, runners):
    runners("npm")
    scripts = {"pretest": "false", "test": "pytest bad && pytest b", "posttest": "pytest c"}
    ran, outcome = await going("npm test", {"package.json": json.dumps({"scripts": scripts})})
    assert outcome == ("bad b c", 1, True)
    assert {name: result.status for name, result in ran.results.by_id.items() if result.kind == "step"} == {
        "npm run pretest: false": "failed",
        "npm run test: pytest bad": "failed",
        "npm run test: pytest b": "passed",
        "npm run posttest: pytest c": "passed",
        "npm test": "failed",
    }


async def test_steps_alone_are_no_results(check):
    ran = await check("false && true", keep_going=True)
    assert (ran.exit_code, ran.results) == (1, None)


async def test_pytest_goes_on_past_its_first_failure_and_an_import_error(check):
    files = {"test_a.py": "import missing\n", "test_b.py": "def test_a(): assert 0\ndef test_b(): pass\n"}
    ran = await check("make", files | {"Makefile": "a:\n\tPYTHONPATH=src pytest -x\n"}, keep_going=True)
    assert statuses(ran)["make a: PYTHONPATH=src pytest -x"] == "failed"
    assert statuses(ran)["test_b.py::test_b"] == "passed" and ran.results.complete
    assert [(r.kind, r.suite) for r in ran.results.failures] == [
        ("suite", "test_a.py"),
        ("test", "test_b.py"),
    ]

    ran = await check("python -I -m pytest -x", keep_going=True)
    assert not ran.results.complete
