"""Finished work is never paid for twice."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from fanfold import Fleet
from fanfold.testing import Hang, Shell
from tests.fleet import dying
from tests.repos import git
from tests.running import (
    NATIVE,
    after_landing,
    alive,
    awaiting,
    endings,
    fanfold,
    pid_in,
    report,
    run,
    start,
    task_file,
    until,
)


def counted(name, work=None):
    return f'echo {name} >> "$MARKS/ran"; {work or f"echo {name} >> {name}"}'


def take_count(marks):
    """Who has run since the last count."""
    path = marks / "ran"
    names = Counter(path.read_text().split()) if path.exists() else Counter()
    path.unlink(missing_ok=True)
    return names


def landings(repo, result):
    return git(
        repo,
        "log",
        "--reverse",
        "--format=%(trailers:key=Fanfold-Task,valueonly)",
        f"main..{result['branch']}",
    ).split()


@pytest.mark.parametrize("point", dying.POINTS)
@pytest.mark.thorough
def test_after_a_kill_at_any_point_nothing_runs_or_lands_twice(repo, marks, tmp_path, point):
    path = task_file(tmp_path, {name: counted(name) for name in "abc"}, jobs=1, check="true")
    killed = subprocess.run([sys.executable, dying.__file__, point, "run", path], capture_output=True)
    assert killed.returncode == -signal.SIGKILL and take_count(marks) == Counter("ab")
    assert report("show")["status"] == "stopped"
    result = report("resume")
    assert take_count(marks) == Counter("c")
    assert landings(repo, result) == ["a", "b", "c"] and result["branch"] == f"fanfold/{result['run']}"
    assert git(repo, "show", f"{result['branch']}:b") == "b"


def test_a_kill_during_an_attempt_ends_its_processes_and_resume_goes_on_from_its_files(repo, marks, tmp_path):
    slow = 'if [ -e half ]; then touch whole; else touch half; echo $$ > "$MARKS/pid"; sleep 300; fi'
    tasks = {"a": counted("a"), "slow": f"{after_landing(repo, 'a')}; {slow}"}
    process = start("run", task_file(tmp_path, tasks))
    pid = pid_in(marks / "pid")
    process.kill()
    process.communicate()
    until(lambda: not alive(pid))
    result = report("resume")
    assert take_count(marks) == Counter("a") and result["tasks"][1]["files"] == ["half", "whole"]


@pytest.mark.thorough
def test_a_native_agent_goes_on_from_its_last_recorded_turn(repo, marks, scripted):
    def script(request):
        if request.turn == 0:
            return Shell(counted("tool"))
        return "Done." if (marks / "resumed").exists() else Hang()

    model = scripted(script)
    process = start("run", "--model", NATIVE, "-t", "Work")
    until(lambda: len(model.requests) == 2)
    process.kill()
    process.communicate()
    (marks / "resumed").touch()
    result = report("resume")
    assert [request.turn for request in model.requests] == [0, 1, 1] and take_count(marks) == Counter(
        ["tool"]
    )
    assert result["tasks"][0]["files"] == ["tool"] and result["usage"]["input_tokens"] == 200


@pytest.mark.thorough
def test_of_a_hundred_tasks_only_the_failed_then_none_then_the_edited_run_again(repo, marks, tmp_path):
    tasks = {f"t{n}": {"prompt": counted(f"t{n}")} for n in range(1, 101)}
    for name in ("t4", "t60"):
        tasks[name]["prompt"] = counted(name, f'test -e "$MARKS/mended" && echo {name} >> {name}')
    tasks["t98"]["after"], tasks["t99"]["after"] = ["t97"], ["t98"]
    path = task_file(tmp_path, tasks)
    report("run", path, code=1)
    assert len(take_count(marks)) == 100
    (marks / "mended").touch()
    report("resume")
    assert take_count(marks) == Counter(["t4", "t60"])
    old_tip = git(repo, "rev-parse", report("resume")["branch"])
    assert take_count(marks) == Counter()

    tasks["t97"]["prompt"] = counted("t97", "touch edited")
    task_file(tmp_path, dict(reversed(tasks.items())))
    result = report("resume")
    assert take_count(marks) == Counter(["t97", "t98", "t99"])
    assert sorted(landings(repo, result)) == sorted(tasks) and result["tasks"][0]["name"] == "t100"
    assert git(repo, "ls-tree", "--name-only", result["branch"], "t97", "edited") == "edited"
    assert old_tip in git(repo, "for-each-ref", "refs/fanfold")


def test_of_two_resumes_at_once_one_is_refused(repo, marks, tmp_path):
    tasks = {
        "a": counted("a"),
        "b": f'{after_landing(repo, "a")}; touch "$MARKS/on"; {awaiting("go")}; touch b',
    }
    process = start("run", task_file(tmp_path, tasks))
    until((marks / "on").exists)
    process.kill()
    process.communicate()
    both = [start("resume", "--json") for _ in range(2)]
    refused = until(lambda: next((each for each in both if each.poll() is not None), None))
    assert refused.returncode == 2 and json.loads(refused.communicate()[0])["error"]["code"] == "run_is_live"
    (marks / "go").touch()
    both.remove(refused)
    assert json.loads(both[0].communicate()[0])["status"] == "done" and take_count(marks) == Counter("a")


@pytest.mark.parametrize("how", ["ctrl-c", "stop"])
@pytest.mark.thorough
def test_stopping_ends_all_work_keeps_it_and_says_how_to_resume(repo, marks, how):
    work = 'test -e half || { touch half; trap "" TERM INT; echo $$ > "$MARKS/pid"; sleep 300; }'
    process = start("run", "--worker", "shell", "-j", "1", "-t", work, "-t", counted("b"))
    pid = pid_in(marks / "pid")
    assert report("ps")["runs"][0]["status"] == "running"
    if how == "stop":
        fanfold("stop")
    else:
        os.killpg(process.pid, signal.SIGINT)
    assert "fanfold resume" in process.communicate()[0]
    assert process.returncode == {"stop": 1, "ctrl-c": 130}[how] and not alive(pid) and not take_count(marks)
    assert [(task["status"], task["files"]) for task in report("show")["tasks"]] == [
        ("stopped", ["half"]),
        ("stopped", []),
    ]
    assert set(endings(report("resume")).values()) == {"merged"}


def test_a_stricter_check_on_resume_applies_to_what_had_landed(repo, marks, tmp_path):
    report("run", task_file(tmp_path, {"a": counted("a"), "b": counted("b")}))
    take_count(marks)
    result = report("resume", "--check", "test ! -e a", code=1)
    assert endings(result) == {"a": "failed", "b": "merged"} and not take_count(marks)
    assert landings(repo, result) == ["b"] and result["verified"]


@pytest.mark.thorough
def test_tasks_from_a_pipe_or_a_deleted_file_resume_from_the_record(repo, marks, tmp_path):
    flaky = 'test -e "$MARKS/mended" && touch made'
    piped = report("run", "-", "--worker", "shell", input=flaky, code=1)
    filed = report("run", task_file(tmp_path, {"a": flaky}), code=1)
    (tmp_path / "tasks.json").unlink()
    (marks / "mended").touch()
    assert [report("resume", each["run"])["status"] for each in (piped, filed)] == ["done", "done"]


async def test_a_shell_task_that_conflicted_runs_afresh_on_the_tip(repo, unconfined):
    tasks = {"a": "sed -i 1s/$/1/ config.txt", "b": f"{after_landing(repo, 'a')}; sed -i 1s/$/2/ config.txt"}
    first = await run(tasks)
    assert endings(first)["b"] == "conflict"
    result = await run(tasks, resume=first["run"])
    assert git(repo, "show", f"{result['branch']}:config.txt").split() == ["a12", "b", "c"]


async def test_a_program_finds_its_results_by_content_not_by_order(repo, marks):
    async with Fleet(worker="shell", read_only=True) as fleet:
        first = [await fleet.agent(counted(name, "echo $$")) for name in "aab"]
    take_count(marks)
    async with Fleet(resume=fleet.report()["run"]) as again:
        second = [await again.agent(counted(name, "echo $$")) for name in "baaa"]
    assert [receipt.summary for receipt in second[:3]] == [first[index].summary for index in (2, 0, 1)]
    assert take_count(marks) == Counter("a")


def test_ticking_off_a_finished_task_keeps_its_work(repo, tmp_path):
    path = tmp_path / "tasks.md"
    path.write_text("- [ ] touch a\n- [ ] false\n")
    report("run", path, "--worker", "shell", code=1)
    path.write_text("- [x] touch a\n- [ ] touch b\n")
    assert landings(repo, report("resume")) == ["touch-a", "touch-b"]


def test_a_run_can_be_stopped_while_its_base_is_being_tried(repo, marks):
    setup = f'touch "$MARKS/on"; {awaiting("go")}'
    process = start("run", "--worker", "shell", "-t", counted("a"), "--setup", setup)
    until((marks / "on").exists)
    fanfold("stop")
    assert "fanfold resume" in process.communicate()[0] and not take_count(marks)
    (marks / "go").touch()
    assert report("resume")["status"] == "done"


async def test_a_program_that_raises_leaves_a_stopped_run(repo):
    with pytest.raises(ZeroDivisionError):
        async with Fleet(worker="shell") as fleet:
            await fleet.agent("touch a")
            raise ZeroDivisionError
    assert fleet.report()["status"] == "stopped"
