"""Status comes from evidence."""

import asyncio
import hashlib
import os
import subprocess
import sys

import pytest

from fanfold import Fleet, UsageError
from fanfold.testing import Call, Refuse, Shell
from tests.repos import commit, git
from tests.running import (
    NATIVE,
    alive,
    awaiting,
    by_name,
    endings,
    eventually,
    kept,
    pid_in,
    run,
    stored_bytes,
)


async def test_a_claim_of_success_counts_for_nothing(repo):
    result = await run(
        {
            "idle": "echo All done, tests pass",
            "broken": "echo All done; touch broken",
            "exits": "echo All done; touch half; exit 3",
            "good": "echo I failed; touch good",
        },
        check="test ! -e broken",
    )
    assert endings(result) == {"idle": "unchanged", "broken": "failed", "exits": "failed", "good": "merged"}
    tasks = by_name(result)
    assert [tasks[name]["reason"]["code"] for name in ("broken", "exits")] == ["check_failed", "exit_code"]
    assert git(repo, "diff", "--name-only", "main", result["branch"]) == "good"
    assert (result["status"], result["verified"]) == ("failed", True)


async def test_a_run_that_lands_nothing_has_failed(repo):
    result = await run({"idle": "true"})
    assert (result["status"], result["branch"], result["verified"]) == ("failed", None, None)
    assert result["tasks"][0]["ok"] and result["usage"]["cost_usd"] is None


async def test_an_idle_agent_still_has_to_pass_its_own_check(repo):
    assert endings(await run({"idle": {"prompt": "true", "check": "test -e made"}})) == {"idle": "failed"}


async def test_a_denied_write_is_the_reason_whatever_the_agent_says(repo, scripted):
    write = Call("Write", file_path="/var/fanfold-test", content="")
    scripted(lambda request: "Done!" if request.turn else write)
    (task,) = (await run({"a": "Write x"}, model=NATIVE))["tasks"]
    assert (task["status"], task["reason"]["code"]) == ("failed", "denied")
    assert not os.path.lexists("/var/fanfold-test")


async def test_a_diamond_keeps_input_order_and_marks_what_failed(repo, marks):
    result = await run(
        {
            "join": {"prompt": "touch join", "after": ["left", "right"]},
            "left": {"prompt": f"{awaiting('right')}; test -e top && touch left", "after": ["top"]},
            "right": {"prompt": 'touch "$MARKS/right"; exit 1', "after": ["top"]},
            "top": "touch top",
        }
    )
    assert list(endings(result).items()) == [
        ("join", "skipped"),
        ("left", "merged"),
        ("right", "failed"),
        ("top", "merged"),
    ]
    assert "right" in result["tasks"][0]["reason"]["message"]


async def test_no_more_agents_work_than_the_limit_allows(repo, marks):
    # Each waits for the first three to start, so the limit is reached, and counts who is at work.
    work = (
        'touch "$MARKS/at-work-{0}" "$MARKS/started-{0}"; ls "$MARKS" | grep -c at-work;'
        f"{awaiting('started-0')}; {awaiting('started-1')}; {awaiting('started-2')};"
        'ls "$MARKS" | grep -c at-work; rm "$MARKS/at-work-{0}"'
    )
    result = await run({f"t{n}": work.format(n) for n in range(9)}, jobs=3, read_only=True)
    assert max(int(count) for task in result["tasks"] for count in task["summary"].split()) == 3


async def test_a_timeout_ends_the_processes_and_keeps_the_work(repo, marks):
    slow = 'echo half > half; setsid sleep 300 & echo $! > "$MARKS/pid"; sleep 300'
    (task,) = (await run({"slow": {"prompt": slow, "timeout": 2}}))["tasks"]
    assert (task["status"], task["reason"]["code"], task["files"]) == ("failed", "timeout", ["half"])
    assert not alive(pid_in(marks / "pid"))


async def test_a_crash_is_retried_from_the_work_so_far(repo):
    result = await run({"a": "if [ -e half ]; then touch whole; else touch half; kill -9 $$; fi"})
    assert result["tasks"][0]["files"] == ["half", "whole"] and result["status"] == "done"
    (task,) = (await run({"a": "echo x >> tries; kill -9 $$"}, retries=1))["tasks"]
    assert task["reason"]["code"] == "crashed" and git(repo, "show", f"{task['commit']}:tries") == "x\nx"


async def test_a_refused_key_pauses_the_run_before_more_is_tried(repo, scripted):
    model = scripted(lambda request: Refuse(401, "That key is revoked"))
    result = await run({"a": "One", "b": "Two"}, model=NATIVE, jobs=1)
    assert (result["status"], endings(result)) == ("paused", {"a": "paused", "b": "paused"})
    assert "That key is revoked" in result["tasks"][0]["reason"]["message"] and len(model.requests) == 1


async def test_a_receipt_is_bounded_and_points_at_the_whole_output(repo):
    async with Fleet(worker="shell", read_only=True) as fleet:
        receipt = await fleet.agent("seq 20000")
        whole = await fleet.read(receipt.output)
    assert len(receipt.summary) == 2_000 and receipt.output in receipt.summary
    assert whole.split()[-1] == "20000" and hashlib.sha256(whole.encode()).hexdigest() == receipt.sha256


@pytest.mark.thorough
def test_endless_output_stops_at_a_stated_size_in_flat_memory(repo):
    def peak(size):
        argv = [sys.executable, "-m", "fanfold", "run", "--worker", "shell", "--read-only"]
        process = subprocess.Popen([*argv, "-t", f"yes | head -c {size}"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0
        return usage.ru_maxrss

    assert peak(500_000_000) < 1.5 * peak(20_000_000)
    stored = stored_bytes()
    assert len(stored) < 40 * 2**20
    assert (
        b"log is limited to 8,388,608 bytes" in stored and b"output is limited to 8,388,608 bytes" in stored
    )


async def test_a_secret_reaches_nothing_that_is_stored(repo, scripted, monkeypatch):
    model = scripted(lambda request: f"Found {request.results}" if request.step else Shell("env; touch made"))
    monkeypatch.setenv("DEPLOY_TOKEN", "hunter2-hunter2-hunter2")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20hunter2")
    passed = ["DEPLOY_TOKEN", "OTEL_EXPORTER_OTLP_HEADERS"]
    native = await run({"a": {"prompt": "Look", "check": "env; false"}}, model=NATIVE, repairs=1, env=passed)
    shell = await run({"a": "env; env >&2; exit 1"}, env=passed)
    everything = stored_bytes() + repr([native, shell]).encode()
    assert b"[redacted:DEPLOY_TOKEN]" in everything
    assert b"hunter2" not in everything and os.environ["OPENAI_API_KEY"].encode() not in everything
    # The repair sends the conversation back as the provider first saw it.
    assert model.requests[-1].body["messages"][:4] == model.requests[1].body["messages"]


@pytest.mark.parametrize("level", ["process", "sandbox"])
async def test_a_read_only_task_changes_nothing_and_needs_no_repository(repo, tmp_path, scripted, level):
    (task,) = (await run({"a": "touch made; cat README.md"}, read_only=True, isolation=level))["tasks"]
    assert (task["status"], task["summary"], task["commit"]) == ("done", "hello", None)
    assert not (repo / "made").exists()
    (tmp_path / "notes.txt").write_text("plain folder")
    scripted(lambda request: request.results[0] if request.turn else Call("Read", file_path="notes.txt"))
    result = await run({"a": "Read it"}, model=NATIVE, read_only=True, folder=tmp_path)
    assert "plain folder" in result["tasks"][0]["summary"] and result["base"] is None
    with pytest.raises(UsageError, match="needs a git repository"):
        await run({"a": "touch made"}, folder=tmp_path)


async def test_an_exception_stops_the_agents_and_keeps_their_work(repo, marks):
    with pytest.raises(ZeroDivisionError):
        async with Fleet(worker="shell", jobs=1) as fleet:
            working = fleet.spawn('echo half > half; echo $$ > "$MARKS/pid"; sleep 300')
            queued = fleet.spawn("touch never")
            pid = await asyncio.to_thread(pid_in, marks / "pid")
            raise ZeroDivisionError
    assert [(await handle.wait()).status for handle in (working, queued)] == ["stopped", "stopped"]
    assert not alive(pid) and kept(repo, "half") == {"half"} and fleet.report()["status"] == "stopped"


async def test_stopping_one_agent_leaves_the_others(repo, marks):
    async with Fleet(worker="shell") as fleet:
        doomed = fleet.spawn('touch "$MARKS/on"; sleep 300', name="doomed")
        fleet.spawn(f"{awaiting('go')}; touch made", name="other")
        await eventually((marks / "on").exists)
        doomed.stop()
        await doomed.wait()
        (marks / "go").touch()
    assert endings(fleet.report()) == {"doomed": "stopped", "other": "merged"}


async def test_an_agent_is_told_its_upstream_and_the_checks(repo, scripted):
    model = scripted(lambda request: "Table is called orders_v2" if request.turn else Shell("mktemp -p ."))
    tasks = {
        "schema": {"prompt": "Add the table", "owns": ["db/**"], "context": "We sell teapots."},
        "api": {"prompt": "Expose it", "after": ["schema"], "check": "test -e README.md"},
    }
    result = await run(tasks, model=NATIVE, check="test -e config.txt")
    assert model.requests[0].prompt == "We sell teapots.\n\nAdd the table"
    for fact in ("schema: Table is called orders_v2", "test -e README.md", "test -e config.txt"):
        assert fact in model.requests[-1].system
    assert any("schema changed tmp." in notice for notice in result["notices"])
    assert result["usage"]["input_tokens"] == 400 and result["usage"]["cost_usd"] > 0


async def test_work_starts_in_the_twin_of_the_users_folder(repo):
    commit(repo, {"web/app.txt": "app\n"})
    result = await run({"a": "echo more >> app.txt"}, folder=repo / "web", check="test -e app.txt")
    assert result["tasks"][0]["files"] == ["web/app.txt"] and result["verified"]
