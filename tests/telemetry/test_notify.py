"""--notify and the bell: once for each time that a run ends or needs a person."""

import json
import os
import pty
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from fanfold import Fleet
from fanfold.core import events as ev
from fanfold.core.report import report as report_of
from fanfold.core.state import RunState
from fanfold.core.values import Reason
from fanfold.core.waiting_for_user import BlockedTasks
from fanfold.flows.source import Source
from fanfold.runs.background import launch
from fanfold.runs.client import RunClient
from fanfold.store.runs import RunFolder
from fanfold.telemetry import alerts
from tests.detached import coordinator_of, supervisor_of
from tests.detached import no_run_outlives_its_test as no_run_outlives_its_test
from tests.running import (
    FANFOLD,
    NATIVE,
    alive,
    awaiting,
    endings,
    eventually,
    fanfold,
    pid_in,
    report,
    run,
    task_file,
    until,
)

KEEP = 'cat >> "$MARKS/told"'
RISKY = "touch risky # drop table users"
SLOW = f'echo $$ >> "$MARKS/slow"; {awaiting("go")}; touch slow'
WHY = Reason("paused", "")


def lines(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []


def told(marks):
    return [json.loads(line) for line in lines(marks / "told")]


def statuses(marks):
    return [each["status"] for each in told(marks)]


class InTerminal:
    def __init__(self, *arguments):
        self._near, far = pty.openpty()
        argv = [*FANFOLD, *map(str, arguments)]
        self.process = subprocess.Popen(argv, stdin=far, stdout=far, stderr=far, start_new_session=True)
        os.close(far)
        os.set_blocking(self._near, False)
        self.shown = b""

    def bells(self):
        try:
            while data := os.read(self._near, 2**16):
                self.shown += data
        except OSError:  # Nothing more for now, or ever.
            pass
        return self.shown.count(b"\a")

    def end(self, keys=b""):
        if keys:
            os.write(self._near, keys)
        until(lambda: self.bells() >= 0 and self.process.poll() is not None)
        bells = self.bells()
        os.close(self._near)
        return self.process.returncode, bells


def blocked(agent, code="needs_approval"):
    return ev.Ended(agent, "blocked", Reason(code, ""))


@pytest.mark.parametrize(
    "steps",
    [
        [(blocked("a"), False), (ev.Progressed("c", "preparing"), True), (ev.Noticed(""), False)],
        [(ev.Progressed("c", "waiting"), False), (blocked("a"), True), (blocked("b"), True)],
        [(blocked("a"), False), (ev.Progressed("c", "preparing"), True), (blocked("a", "needs_check"), True)],
        [
            (ev.Progressed("a", "preparing"), False),
            (ev.Progressed("b", "after"), False),
            (blocked("a"), False),
        ],
        [(ev.Progressed("c", "preparing"), False), (ev.Pausing(WHY), False), (blocked("a"), False)],
        [(ev.Progressed("c", "preparing"), False), (ev.Stopping(WHY), False), (blocked("a"), False)],
    ],
)
def test_a_blocked_task_is_news_once_and_only_while_the_run_goes_on(steps):
    state, tasks = RunState(), BlockedTasks()
    for name in "abc":
        state.apply(ev.Spawned(name, name, {"prompt": name}))
    for event, expected in steps:
        state.apply(event)
        assert tasks.any_new(state) == expected


async def test_a_program_is_notified_of_blocked_tasks_and_of_each_end(repo, marks):
    async with Fleet(worker="shell", gate=True, notify=KEEP) as fleet:
        fleet.spawn(RISKY, name="a")
        fleet.spawn(f"{RISKY} too", name="b")
        fleet.spawn(f"{SLOW}; echo '$(touch owned)'", name="slow")
        [first] = await eventually(lambda: told(marks))
        (marks / "go").touch()
    assert (first["status"], endings(first)) == (
        "running",
        {"a": "blocked", "b": "blocked", "slow": "running"},
    )
    assert told(marks) == [first, fleet.report()] and not (repo / "owned").exists()
    with pytest.raises(KeyError):
        async with Fleet(resume=first["run"]) as fleet:
            fleet.spawn("sleep 300")
            raise KeyError
    await run({"a": "true"}, notify=KEEP, dry_run=True)
    await run({"a": RISKY, "b": {"prompt": "true", "after": "a"}}, notify=KEEP, gate=True)
    assert statuses(marks) == ["running", "paused", "stopped", "paused"]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ('echo "$SOME_TOKEN"; exit 7', "exited 7. [redacted"),
        ("./missing", "exited 127"),
        ("sleep 300", "was stopped after"),
    ],
)
async def test_a_bad_command_is_reported_and_changes_nothing(repo, monkeypatch, command, problem):
    monkeypatch.setenv("SOME_TOKEN", "a-secret-of-some-length")
    monkeypatch.setattr(alerts, "_COMMAND_SECONDS", 0.1 if "sleep" in command else 30)
    events = []
    result = await run({"a": "true"}, read_only=True, notify=command, on_event=events.append)
    assert result["status"] == "done" and f"The notify command {problem}" in result["notices"][-1]
    assert (
        events[-1].text == result["notices"][-1] and report_of(RunFolder.of(result["run"]).read()) == result
    )


@pytest.mark.thorough
def test_the_command_finds_the_rows_written_and_may_apply_the_run(repo, tmp_path, marks):
    rows = tmp_path / "rows.jsonl"
    command = f"{KEEP}; test -s {rows} && {shlex.join(FANFOLD)} apply"
    done = fanfold(
        "map", "touch {item}", "new", "--worker", "shell", "--output", rows, "--notify", command, "--json"
    )
    assert told(marks) == [json.loads(done.stdout)] and (repo / "new").exists()
    assert "\a" not in done.stdout + done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_terminal_rings_for_each_occasion_but_not_for_a_signal(repo, tmp_path, marks, number):
    path = task_file(tmp_path, {"risky": RISKY, "slow": SLOW}, gate=True)
    first = InTerminal("run", path)
    until(lambda: first.bells() and lines(marks / "slow"))
    first.process.send_signal(number)
    assert first.end() == (130, 1)
    second = InTerminal("resume", "--notify", f'{KEEP}; [ ! -e "$MARKS/go" ] || sleep 300')
    until(lambda: second.bells() and told(marks))
    (marks / "go").touch()
    until(lambda: second.bells() and statuses(marks) == ["running", "paused"])
    second.process.send_signal(number)  # It ends the command, and the outcome stands.
    assert second.end() == (3, 2) and b"--approve risky" in second.shown


@pytest.mark.thorough
def test_a_detached_run_tells_nothing_twice_across_a_restart(repo, tmp_path, marks, monkeypatch):
    monkeypatch.setattr(launch, "BACKOFF_SECONDS", [0])
    path = task_file(tmp_path, {"risky": RISKY, "slow": SLOW}, gate=True, notify=f"{KEEP}; exit 7")
    folder = RunClient.start(Source(str(path)), Path.cwd()).folder
    supervisor, waiting, attached = supervisor_of(folder), InTerminal("wait"), InTerminal("attach")
    until(lambda: waiting.bells() and attached.bells() and told(marks) and lines(marks / "slow"))
    coordinator_of(folder).kill()
    until(lambda: attached.bells() and len(lines(marks / "slow")) == 2)
    (marks / "go").touch()
    until(lambda: attached.bells() == 2)
    assert (waiting.end(), attached.end(b"q")) == ((3, 2), (0, 2))
    until(lambda: not alive(supervisor.pid))
    assert statuses(marks) == ["running", "paused"] and b"notify command exited 7" in waiting.shown


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("victim", "outcome"), [("coordinator", "stopped"), ("supervisor", "done"), ("journal", "bad_journal")]
)
def test_a_detached_run_notifies_whatever_it_loses(repo, tmp_path, marks, monkeypatch, victim, outcome):
    monkeypatch.setattr(launch, "BACKOFF_SECONDS", [])
    path = task_file(tmp_path, {"slow": SLOW}, notify=KEEP)
    folder = RunClient.start(Source(str(path)), Path.cwd()).folder
    supervisor, coordinator = supervisor_of(folder), coordinator_of(folder)
    pid_in(marks / "slow")
    if victim == "journal":
        for file in folder.path.glob("journal.db*"):
            file.unlink()
    (supervisor if victim == "supervisor" else coordinator).kill()
    (marks / "go").touch()
    until(lambda: not (alive(supervisor.pid) or alive(coordinator.pid)))
    assert [each.get("status") or each["error"]["code"] for each in told(marks)] == [outcome]


@pytest.mark.thorough
def test_a_workflow_that_refuses_after_detaching_notifies(repo, tmp_path, marks):
    (flow := tmp_path / "flow.py").write_text(
        "import asyncio, os\nasync def main(args):\n"
        f"    while not os.path.exists({str(marks / 'go')!r}):\n        await asyncio.sleep(0.02)\n"
        "    return args['word']\n"
    )
    fanfold("run", flow, "--worker", "shell", "--notify", KEEP, "--detach")
    (marks / "go").touch()
    result = report("wait", code=1)
    assert told(marks) == [result] and "--arg word" in result["reason"]["message"]


@pytest.mark.thorough
def test_a_plan_that_is_run_notifies_once(repo, marks, scripted):
    plan = '{"tasks": [{"name": "a", "prompt": "Say hello"}]}'
    scripted(lambda request: "Hello" if request.prompt.startswith("Say hello") else plan)
    arguments = ["plan", "Greet", "--model", NATIVE, "--read-only", "--notify", KEEP]
    fanfold(*arguments, "--dry-run")
    result = report(*arguments, "--run")
    assert told(marks) == [result]
