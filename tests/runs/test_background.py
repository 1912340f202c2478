"""Detached runs: they outlive their caller and their coordinator, but not a stop."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.report import report as report_of
from fanfold.flows.source import Source
from fanfold.runs.background import launch
from fanfold.runs.background.coordinator import BackgroundRun
from fanfold.runs.client import RunClient
from fanfold.store.monitor import RunMonitor
from fanfold.store.runs import find_run, list_runs
from tests.detached import coordinator_of, supervisor_of
from tests.detached import no_run_outlives_its_test as no_run_outlives_its_test
from tests.fold.test_pull_requests import hub as hub
from tests.repos import git, make_repo
from tests.running import (
    FANFOLD,
    NATIVE,
    alive,
    awaiting,
    endings,
    fanfold,
    landed,
    pid_in,
    report,
    start,
    task_file,
    until,
)

SLOW = f'echo $$ >> "$MARKS/slow"; {awaiting("go")}; touch slow'
RISKY = {"prompt": "touch risky # drop table users", "check": "true"}
APPROVES = '{"approved": true, "findings": []}'


def detach(path, **flags):
    return RunClient.start(Source(str(path), flags=flags), Path.cwd()).folder


def ended(folder):
    until(lambda: not folder.is_live())
    return report_of(folder.read())


def starts(mark):
    return len(mark.read_text().split()) if mark.exists() else 0


def kill_coordinator(folder):
    (process := coordinator_of(folder)).kill()
    until(lambda: not alive(process.pid))


def test_a_run_whose_coordinator_is_killed_finishes_by_itself(repo, tmp_path, marks):
    tasks = {
        "quick": 'echo $$ >> "$MARKS/quick"; touch quick',
        "slow": SLOW,
        "unwanted": 'echo $$ >> "$MARKS/unwanted"; sleep 300',
    }
    path = task_file(tmp_path, tasks)
    first = report("run", path, "--detach")
    assert first["status"] == "running" and [task["name"] for task in first["tasks"]] == list(tasks)
    folder, waiting = find_run(first["run"], repo), start("wait", "--json")
    until(lambda: landed(repo, "quick") and starts(marks / "slow") and starts(marks / "unwanted"))
    RunClient(folder).stop(first["tasks"][2]["id"])
    until(
        lambda: (
            endings(report_of(folder.read())) == {"quick": "merged", "slow": "running", "unwanted": "stopped"}
        )
    )
    path.write_text("half an edit")
    kill_coordinator(folder)
    until(lambda: starts(marks / "slow") == 2)
    (marks / "go").touch()
    result = json.loads(waiting.communicate()[0])
    assert endings(result) == {"quick": "merged", "slow": "merged", "unwanted": "stopped"}
    assert (waiting.returncode, starts(marks / "quick"), starts(marks / "unwanted")) == (1, 1, 1)
    assert "killed by signal 9" in result["notices"][0] and "(1 of 3)" in result["notices"][0]


@pytest.mark.parametrize(
    ("command", "status"), [("stop", "stopped"), pytest.param("pause", "paused", marks=pytest.mark.thorough)]
)
def test_the_gap_before_a_resume_is_not_the_end_and_a_command_in_it_holds(
    repo, tmp_path, marks, monkeypatch, command, status
):
    monkeypatch.setattr(launch, "BACKOFF_SECONDS", [300])
    folder = detach(task_file(tmp_path, {"slow": SLOW}))
    agent, supervisor, monitor = pid_in(marks / "slow"), supervisor_of(folder), RunMonitor(folder)
    kill_coordinator(folder)
    until(lambda: not alive(agent))
    monitor.refresh()
    assert monitor.going and monitor.state.status == folder.read().status == "running"
    with pytest.raises(UsageError, match="still going"), folder.lock():
        pass
    getattr(RunClient(folder), command)()
    until(lambda: not alive(supervisor.pid))
    monitor.refresh()
    assert not monitor.going and monitor.state.status == folder.summary()["status"] == status
    assert starts(marks / "slow") == 1


@pytest.mark.thorough
def test_a_stopped_run_stays_stopped_until_it_is_resumed(repo, tmp_path, marks):
    folder = detach(task_file(tmp_path, {"slow": SLOW}))
    supervisor = supervisor_of(folder)
    until(lambda: starts(marks / "slow"))
    assert report("wait", "--timeout", "0", code=124)["status"] == "running"
    fanfold("stop")
    until(lambda: not alive(supervisor.pid))
    assert ended(folder)["status"] == "stopped" and starts(marks / "slow") == 1
    assert report("resume", "--detach")["status"] == "running"
    until(lambda: starts(marks / "slow") == 2)
    supervisor = supervisor_of(folder)
    coordinator_of(folder).terminate()
    until(lambda: not alive(supervisor.pid))
    assert ended(folder)["reason"]["code"] == "interrupted" and starts(marks / "slow") == 2


@pytest.mark.thorough
def test_the_supervisor_gives_up_and_ps_says_so_in_any_project(repo, tmp_path, marks, monkeypatch):
    monkeypatch.setattr(launch, "BACKOFF_SECONDS", [0])
    folder = detach(task_file(tmp_path, {"slow": SLOW}))
    for count in (1, 2):
        until(lambda: starts(marks / "slow") == count)  # noqa: B023
        kill_coordinator(folder)
    result = ended(folder)
    assert (result["status"], result["reason"]["code"], endings(result)) == (
        "stopped",
        "gave_up",
        {"slow": "stopped"},
    )
    assert f"{folder.run}  gave up after 1 resume: the coordinator was killed" in fanfold("ps").stdout
    assert "1 run waiting for you" in fanfold("ps", cwd=make_repo(tmp_path / "other", {"a": ""})).stdout


@pytest.mark.thorough
def test_with_its_supervisor_dead_too_a_run_reads_as_stopped_and_can_be_resumed_to_a_pull_request(
    repo, tmp_path, marks, hub
):
    folder = detach(task_file(tmp_path, {"slow": SLOW}))
    monitor, coordinator = RunMonitor(folder), coordinator_of(folder)
    supervisor_of(folder).kill()
    coordinator.kill()
    until(lambda: not folder.is_live())
    monitor.refresh()
    assert not monitor.going and monitor.state.reason.code == "coordinator_died"
    (marks / "go").touch()
    RunClient(folder).resume(pr="one")
    assert ended(folder)["pull_requests"] == [hub.pulls[0]["url"]]
    monitor.refresh()
    assert endings(report_of(monitor.state)) == {"slow": "merged"} and folder.summary()["needs"] is None


@pytest.mark.thorough
def test_an_unattended_resume_keeps_its_settings_and_writes_the_rows(repo, tmp_path, marks, monkeypatch):
    monkeypatch.setattr(launch, "BACKOFF_SECONDS", [0])
    (repo / "fanfold.toml").write_text('worker = "shell"\ncheck = "test ! -e slow"\n')
    fanfold("trust", "--yes")
    rows = tmp_path / "rows.jsonl"
    source = Source(given=["a"], prompt=f"echo {{item}}; {SLOW}", output=str(rows))
    folder = RunClient.start(source, repo).folder
    until(lambda: starts(marks / "slow"))
    (repo / "fanfold.toml").write_text('worker = "shell"\ncheck = "true"\n')
    kill_coordinator(folder)
    (marks / "go").touch()
    assert ended(folder)["status"] == "failed" and not landed(repo, "slow")
    written = rows.read_text()
    rows.unlink()  # As if the coordinator had died between the run's end and its rows.
    BackgroundRun(None)._read({"resume": folder.run, "unattended": "It died."})
    assert rows.read_text() == written


@pytest.mark.thorough
@pytest.mark.parametrize("how", [[], ["--detach"]])
def test_a_resume_that_is_trying_its_base_can_be_seen_and_stopped(repo, marks, how):
    fanfold("run", "-t", 'echo $$ >> "$MARKS/task"; false', "--worker", "shell", "--retries", "0", code=1)
    resuming = start("resume", "--check", 'echo $$ > "$MARKS/check"; sleep 300', *how)
    checking = pid_in(marks / "check")
    until(lambda: report("ps")["runs"][0]["status"] == "running")
    assert "Stopped" in fanfold("stop").stdout
    assert "stopped before it had resumed" in resuming.communicate()[1] and not alive(checking)
    assert report("ps")["runs"][0]["status"] == "failed" and starts(marks / "task") == 1
    fanfold("resume", "--check", "true", code=1)
    assert starts(marks / "task") == 2


def test_a_refusal_reaches_the_caller_and_leaves_no_run(repo):
    error = report(
        "run", "-t", "true", "--worker", "shell", "--check", "echo broken; false", "--detach", code=2
    )
    assert "broken" in error["error"]["message"] and not list_runs()


@pytest.mark.thorough
def test_an_interrupt_during_the_preflight_starts_nothing(repo, marks):
    check = 'echo $$ > "$MARKS/check"; sleep 300'
    caller = start("run", "-t", SLOW, "--worker", "shell", "--check", check, "--detach")
    checking = pid_in(marks / "check")
    caller.send_signal(signal.SIGINT)
    caller.communicate()
    assert caller.returncode == 130 and not alive(checking) and not list_runs()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "feed", ["printf 'a\\nb\\n' | {} -", "{} <(printf 'a\\nb\\n')"], ids=["stdin", "pipe"]
)
def test_a_map_from_a_pipe_outlives_its_terminal_then_reduces_and_writes_its_rows(
    repo, tmp_path, marks, scripted, feed
):
    scripted(lambda request: "both" if "Join" in request.prompt else f"saw {request.prompt[-1]}")
    options = ["--read-only", "--model", NATIVE, "--reduce", "Join", "--output", tmp_path / "rows.jsonl"]
    command = shlex.join(map(str, [*FANFOLD, "map", "Look at {item}", *options, "--detach", "--from"]))
    script = f"{feed.format(command)} && kill -HUP 0"
    shell = subprocess.run(["bash", "-c", script], capture_output=True, start_new_session=True)
    assert shell.returncode == -signal.SIGHUP, shell.stderr
    assert fanfold("wait").stdout == "both\n"
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row["item"] for row in rows] == ["a", "b"]


@pytest.mark.thorough
def test_a_workflow_is_detached_with_no_secret_in_arguments_or_files(repo, tmp_path, marks, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", secret := "a-secret-of-some-length")
    (repo / "json.py").write_text("raise SystemExit('a file of the project was imported')")
    (flow := tmp_path / "flow.py").write_text(
        "import os\nfrom fanfold import agent\n"
        "async def main(args):\n"
        f"    receipt = await agent({SLOW!r})\n"
        "    print('token', os.environ['SOME_TOKEN'])\n"
        "    return [args['word'], receipt.merge]\n"
    )
    folder = detach(flow, worker="shell", arg={"word": "private-word"})
    assert "private-word" not in str([supervisor_of(folder).cmdline(), coordinator_of(folder).cmdline()])
    assert os.getsid(supervisor_of(folder).pid) != os.getsid(0)
    (marks / "go").touch()
    assert ended(folder)["value"] == ["private-word", "merged"]
    assert "token" in folder.printed.read_text() and secret not in folder.printed.read_text()


@pytest.mark.thorough
def test_an_approval_starts_the_task_and_those_skipped_for_it(repo, tmp_path, marks, scripted):
    scripted(lambda request: APPROVES)
    tasks = {
        "last": {"prompt": "cp next last", "after": "next"},
        "next": {"prompt": "cp risky next", "after": "risky"},
        "risky": RISKY,
        "slow": SLOW,
    }
    folder = detach(task_file(tmp_path, tasks), gate=True, review_with=NATIVE)
    until(lambda: endings(report_of(folder.read()))["last"] == "skipped")
    ids = {agent.name: agent.id for agent in folder.read().agents.values()}
    assert "blocked: approve risky" in report("ps")["runs"][0]["needs"]
    with pytest.raises(FanfoldError, match="does not wait for approval"):
        RunClient(folder).approve(ids["slow"])
    assert RunClient(folder).approve(ids["risky"]) == "started"
    until(lambda: landed(repo, "last"))
    (marks / "go").touch()
    result = ended(folder)
    assert result["status"] == "done" and "last" in git(repo, "ls-tree", result["branch"])


@pytest.mark.thorough
def test_an_approval_in_a_workflow_holds_for_its_next_resume(repo, tmp_path, marks, scripted):
    scripted(lambda request: APPROVES)
    (flow := tmp_path / "flow.py").write_text(
        "from fanfold import agent\nasync def main(args):\n"
        f"    await agent({RISKY['prompt']!r}, name='risky')\n"
        f"    await agent({SLOW!r}, name='slow')\n"
    )
    folder = detach(flow, worker="shell", gate=True, check="true", review_with=NATIVE)
    until(lambda: starts(marks / "slow") and len(folder.read().agents) == 2)
    risky = next(iter(folder.read().agents))
    assert RunClient(folder).approve(risky) == "deferred"
    (marks / "go").touch()
    assert report("wait", code=3)["status"] == "paused"
    RunClient(folder).resume()
    assert endings(ended(folder))["risky"] == "merged"
