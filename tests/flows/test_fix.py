import json
import re
import shlex
import sys
from collections import Counter

import pytest

from fanfold.core.results import Result
from fanfold.flows.fix_groups import groups_of, in_sight, to_start
from fanfold.flows.imports import reach_of
from fanfold.testing import Shell
from tests.repos import commit, git
from tests.running import NATIVE, endings, fanfold, report

UNITTEST = f"{shlex.quote(sys.executable)} -B -m unittest"


def suite(modules, **asserted):
    tests = "".join(
        f"    def test_{name}(self):\n        self.assertTrue({text})\n" for name, text in asserted.items()
    )
    return f"import unittest, {modules}\nclass T(unittest.TestCase):\n{tests}"


def failed(name, file, message="assert 1 == 2", **more):
    return Result(name, "failed", file=file, message=message, **more)


def test_failures_are_grouped_by_cause_or_file_and_related_groups_wait():
    failures = [
        failed("raised-1", "test_a.py", "KeyError: 1", origin="core.py:get"),
        failed("raised-2", "test_b.py", "TypeError: no", origin="core.py:put"),
        failed("same-1", "test_a.py", "AttributeError: 'Row' has no 'size' at 12"),
        failed("same-2", "test_b.py", "AttributeError: 'Row' has no 'size' at 7"),
        *(failed(f"assert-{name}", f"test_{name}.py") for name in "abc"),
        *(failed(f"lint-{n}", f"{n // 2}.py", f"F401 unused {n}", kind="finding") for n in range(12)),
        failed("load", "test_d.py", "ImportError: x", kind="suite", suite="test_d.py"),
    ]
    groups = groups_of(failures)
    assert [group.ids[0] for group in groups] == [
        *("load", "raised-1", "same-1", "assert-a", "assert-b", "assert-c", "lint-0", "lint-10")
    ]
    assert [len(group.ids) for group in groups] == [1, 2, 2, 1, 1, 1, 10, 2]
    build = Result("build", "failed", "suite")
    assert in_sight([*failures, build]) == [build]

    imports = {"test_a.py": ["a"], "test_b.py": ["b"], "a.py": ["core"], "b.py": ["core"]}
    reach = reach_of(imports, {"a.py", "b.py", "c.py", "core.py", "test_a.py", "test_b.py", "test_c.py"})
    for jobs, width, started in [(8, 1, "a c 0 10"), (8, 2, "a b c 0 10"), (2, 1, "a c")]:
        chosen = to_start(groups[3:], [], reach, jobs=jobs, width=width)
        assert [group.ids[0].partition("-")[2] for group in chosen] == started.split()


@pytest.mark.thorough
def test_it_mends_each_cause_once_over_a_pause_and_nothing_worse_lands(repo, scripted):
    files = {f"test_use{n}.py": suite("core", shared="core.N == 1") for n in range(4)}
    files |= {"core.py": "N = 0\n", "test_pair.py": suite("pair", left="pair.A", right="pair.B")}
    files |= {"pair.py": "A, B = 0, 1\n", "hid.py": "(\n", "test_hid.py": suite("hid", revealed="hid.X")}
    commit(repo, files)
    fixes = {
        "test_shared": ["echo 'N = 1' > core.py"],
        "test_left": [
            "echo 'A, B = 1, 0' > pair.py",
            "echo 'A, B = 0, 2' > pair.py",
            "echo 'A = B = 1' > pair.py",
        ],
        "test_revealed": ["echo 'X = 1' > hid.py"],
        "SyntaxError": ["echo 'X = 0' > hid.py"],
    }
    asked = Counter()

    def mend(request):
        assert "Be brief" in request.prompt
        if request.step:
            return "Done: Mend it"
        cause = next(each for each in fixes if each in request.prompt)
        asked[cause] += not request.turn
        return Shell(fixes[cause].pop(0))

    model, options = scripted(mend), ("fix", "Be brief", "--check", UNITTEST, "--model", NATIVE, "-j", "1")
    assert len(report(*options, "--dry-run")["tasks"]) == 6 and not model.requests
    paused = report(*options, "--max-tokens", "200", code=3)
    assert paused["reason"]["code"] == "budget" and paused["verified"] is False
    assert git(repo, "show", f"{paused['branch']}:hid.py") == "X = 0"
    result = report("resume", "--max-tokens", "100000")
    assert result["verified"] and list(endings(result).values()) == ["merged"] * 4
    assert asked == dict.fromkeys(fixes, 1)
    assert [each for each in model.requests if each.turn and "test_right" in each.last]
    assert re.findall(r"(?m)^\+A.*", git(repo, "log", "-p", f"main..{result['branch']}")) == ["+A = B = 1"]
    fanfold("apply")
    assert "nothing to fix" in fanfold(*options).stdout


@pytest.mark.thorough
def test_a_command_gets_its_failures_as_text_and_a_round_that_gains_nothing_is_the_last(repo):
    odd = "-it's $(touch x).py"
    files = {
        odd: "".join(f"import m{n}\n" for n in range(11)),
        "hard.py": "".join(f"n{n}\n" for n in range(11)),
    }
    commit(repo, files | {".gitignore": ".ruff_cache\n"})
    ruff = f"{shlex.quote(sys.executable)} -m ruff check --select F401,F821"
    result = report(
        "fix", f'head -1; {ruff} -q --fix-only "$@"', "--check", ruff, "--worker", "shell", code=1
    )
    assert sorted(endings(result).values()) == ["merged", "unchanged", "unchanged"]
    assert {json.loads(task["summary"])["file"] for task in result["tasks"]} == set(files)
    assert git(repo, "diff", "--name-only", "main", result["branch"]) == odd
    assert result["still_failing"]["failed"] == 11 and result["reason"]["code"] == "final_check_failed"


@pytest.mark.thorough
@pytest.mark.parametrize("check", ["grep bye README.md", "true && grep bye README.md"])
def test_a_check_with_no_single_results_is_one_task_that_must_make_it_pass(repo, check):
    options = ("--check", check, "--worker", "shell")
    wrong = report("fix", "echo no > README.md", *options, code=1)
    assert list(endings(wrong).values()) == ["failed"] and not wrong["branch"]
    assert report("fix", "echo bye > README.md", *options)["verified"]


@pytest.mark.parametrize(
    "options, said",
    [
        ([], "Name the check"),
        (["--check", "false"], "needs the command"),
        (["true", "--check", "no-such-runner -q"], "cannot run without no-such-runner"),
        (["true", "--check", f"{sys.executable} -m no_runner", "--dry-run"], "cannot run without no_runner"),
    ],
)
def test_what_no_agent_could_mend_is_refused(repo, options, said):
    assert said in fanfold("fix", "--worker", "shell", *options, code=2).stderr
