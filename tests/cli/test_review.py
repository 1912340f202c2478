import json
import shlex

from fanfold.cli.view.rows import mark
from fanfold.cli.view.summary import print_summary
from fanfold.core import events as ev
from fanfold.core.attention import attention
from fanfold.core.state import RunState
from fanfold.core.values import CheckResult, FileChange, Reason, Resolved
from tests.in_process import command
from tests.repos import commit, git
from tests.running import report, task_file


def state_of(*events):
    state = RunState()
    for event in (ev.RunOpened("run", "/", {}, "base"), *events):
        state.apply(event)
    return state


def worked(name, *events, path="a.py"):
    return [
        ev.Spawned(name, name, {"prompt": "p"}, writes=True),
        ev.AttemptStarted(name, 1, "/", "base", account="model"),
        ev.Snapshotted(name, "base", f"of-{name}", (FileChange(path, 1, 1),)),
        *events,
    ]


def merged(name, *events, resolved=(), path="a.py"):
    ends = ev.Landed(name, f"tip-{name}", resolved=resolved), ev.Ended(name, "done", merge="merged")
    return worked(name, *events, *ends, path=path)


def failed(name):
    check = ev.Checked(name, CheckResult("pytest", 1, "tree", ("test_sum",), 9, 1))
    why = Reason("check_failed", f"check failed: test_sum failed\n{name} \x1b[2Jbroke it")
    return worked(name, check, ev.Ended(name, "failed", why))


def test_among_thousands_of_tasks_what_needs_a_person_comes_first_and_is_short(capsys):
    flag = ev.Flagged("cheat", Reason("weakens_tests", "skips test_x"))
    state = state_of(
        *(event for n in range(2_500) for event in (*merged(f"ok{n}", path=f"{n}.py"), *failed(f"bad{n}"))),
        *worked("clash", ev.Ended("clash", "done", Reason("conflict", "in 7.py"), "conflict"), path="7.py"),
        *worked("halted", ev.Ended("halted", "stopped", Reason("stopped", "by you"), by_user=True)),
        *worked("gone", ev.Ended("gone", "dropped", Reason("dropped", "dropped"))),
        *merged("again", ev.Inspected("again", binary=(("logo.png", 9),))),
        *failed("again"),
        ev.Inspected("again"),
        *merged("ruled", resolved=(Resolved("a.py", "structure", (3,)),)),
        *merged("edits", ev.Inspected("edits", (FileChange("test_a.py", 1, 1),))),
        *merged("cheat", flag),
        *worked("asks", ev.Ended("asks", "blocked", Reason("question", "Which \x1b[31mtable?"))),
        ev.Published("fanfold/run", "tip-cheat"),
        ev.RunClosed("failed", Reason("final_check_failed", "\n".join(f"line {n}" for n in range(30)))),
    )
    items = [item for item in attention(state) if not str(item.name).startswith("bad") or item.name == "bad0"]
    assert [(item.kind, item.name) for item in items] == [
        *[("run", None), ("question", "asks"), ("tests", "cheat"), ("tests", "edits"), ("merge", "ruled")],
        *[
            ("file", "again"),
            ("follow_up", "again"),
            ("failed", "bad0"),
            ("failed", "clash"),
            ("stopped", "halted"),
        ],
    ]
    bad, clash = items[-3:-1]
    assert (bad.check, bad.failing, bad.ref) == ("pytest", ("test_sum",), "refs/fanfold/run/bad0")
    assert [step.split()[1] for step, _ in bad.steps] == ["send", "resume", "drop"] and clash.others == (
        "ok7",
    )
    for closing in (True, False):
        print_summary(state, closing=closing)
        top = (out := capsys.readouterr().out).split("\n\n")[0]
        assert len(top.splitlines()) < 80 and "\x1b" not in out and "2,504 of 5,007 merged" in out
        assert all(
            text in top for text in ("line 29", "Which table?", "cheat skips", "Failed (2,501)", "clash")
        )


def test_a_reviewer_that_refuses_and_an_arbiter_that_gives_up_get_no_tick():
    def helper(name, duty, value=None, work=None):
        start = ev.Spawned(name, name, {}, parent="a", duty=duty), ev.Answered(name, "", "", value=value)
        return [*start, ev.Snapshotted(name, "base", work), ev.Ended(name, "done")]

    state = state_of(
        *worked("a"),
        *helper("yes", "review", {"approved": True}),
        *helper("no", "review", {"approved": False}),
        *helper("resolves", "arbitrate", work="c"),
        ev.Snapshotted("a", "base", "d", arbiter="resolves"),
        *helper("idle", "arbitrate"),
        *helper("leaves-markers", "arbitrate", work="e"),
        ev.Ended("a", "done", Reason("conflict", ""), "conflict"),
    )
    assert "".join(mark(agent, 0)[0] for agent in state.ordered()) == "✗✓✗✓✗✗"


def test_a_real_run_is_reviewed_and_a_task_is_taken_over_as_show_says(repo, tmp_path):
    code = {f"m{n}.py": f"x{n} = old({n})\n" for n in range(9)}
    tests = {"tests/test_a.py": "assert 1\nassert 2\n", "tests/test_b.py": "assert 3\n"}
    commit(repo, {**code, **tests, "notes": "a\nb\nc\n", "link": "x\n"})
    tasks = {
        "rename": "sed -i s/old/new/ m[0-7].py; sed -i 's/(3)/(-3)/' m3.py; printf '\\033[2J\\n' >> m5.py",
        "tests": "echo 'assert 1' > tests/test_a.py; mv tests/test_b.py b.txt; echo new > tests/test_c.py",
        "files": "printf 'a\\0b' > logo; seq 6000 > uv.lock; mv notes 'no tes'; chmod +x m8.py",
        "link": "ln -sf m0.py link",
        "broken": "echo half > half; exit 1",
    }
    result = report("run", task_file(tmp_path, tasks), "--check", "true", "--edits-tests", code=1)
    assert [(item["kind"], item["name"], item["paths"]) for item in result["attention"]] == [
        ("tests", "tests", ["tests/test_b.py", "tests/test_a.py"]),
        ("file", "files", ["logo"]),
        ("failed", "broken", []),
    ]
    assert command("show").split()[:3] == ["Changed", "tests", "tests"]
    files = {file["path"]: file for file in json.loads(command("diff", "files", "--stat", "--json"))["files"]}
    assert (files["uv.lock"]["added"], files["uv.lock"]["generated"], files["logo"]["size"]) == (
        6000,
        True,
        3,
    )
    assert "renamed from notes" in command("diff", "--stat")
    odd, groups = command("diff", "--grouped").split("\n\nGroup 1: 7 times in 7 files  old  →  new\n")
    shown = (
        "+x3 = new(-3)",
        "+\\x1b[2J",
        "-assert 2",
        "now executable",
        "symbolic link",
        "m8.py:1  x8 = old(8)",
    )
    assert all(text in odd for text in shown) and len(odd.splitlines()) < 40 and len(groups.splitlines()) == 3
    assert json.loads(command("diff", "rename", "--grouped", "--json"))["missed"] == []

    steps = command("show", "broken").split("To take it over\n")[1].splitlines()[:3]
    switch, back, hand_back = (shlex.split(step.split("  (")[0])[1:] for step in steps)
    git(repo, *switch)
    commit(repo, {"half": "whole\n"})
    git(repo, *back)
    assert report(*hand_back)["status"] == "done"
