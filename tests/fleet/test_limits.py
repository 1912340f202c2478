"""Limits hold for the whole tree of agents, and an agent in trouble is noticed."""

import asyncio
import json
import time
from collections import Counter

import pytest

from fanfold import Fleet, UsageError
from fanfold.core.events import Heartbeat
from fanfold.executor import watchdog
from fanfold.models import retry
from fanfold.testing import Call, Hang, Refuse, Shell, Tear
from tests.fleet.test_delegation import agent, playing
from tests.running import NATIVE, awaiting, by_name, endings, fanfold, report, run, start, task_file, until

THOUSAND = {"input_tokens": 900, "output_tokens": 100}


def busy(request):
    return Call("Write", file_path=f"{request.prompt}-{request.turn}", content="")


@pytest.mark.thorough
def test_no_call_starts_once_the_tokens_are_spent_and_a_higher_limit_goes_on(repo, tmp_path, scripted):
    model = scripted(lambda request: busy(request) if request.turn < 6 else "Done", **THOUSAND)
    path = task_file(tmp_path, {name: name for name in "abcd"}, model=NATIVE)
    result = report("run", path, "--max-tokens", "10000", code=3)
    assert 10 <= (calls := len(model.requests)) <= 13  # Three others may have been in flight.
    assert result["status"] == "paused" and "--max-tokens" in result["reason"]["message"]
    assert sum(len(task["files"]) for task in result["tasks"]) >= 9
    assert sum("80%" in notice for notice in result["notices"]) == 1
    assert report("resume", code=3)["usage"] == result["usage"] and len(model.requests) == calls
    assert (
        report("resume", "--max-tokens", "50000")["usage"]["input_tokens"]
        == 900 * 28
        == 900 * len(model.requests)
    )


async def test_a_budget_in_dollars_covers_children_and_a_resume_picks_the_wait_up_again(repo, scripted):
    looping = [*[busy] * 8, "Done"]
    model = scripted(
        playing(lead=[agent("middle"), "Done"], middle=[agent("leaf"), "Done"], leaf=looping), **THOUSAND
    )
    a_call = (900 * 0.15 + 100 * 0.6) / 1e6
    result = await run({"lead": "lead"}, model=NATIVE, budget=4.5 * a_call)
    assert set(endings(result).values()) == {"paused"} and len(model.requests) == 5
    result = await run({"lead": "lead"}, model=NATIVE, budget=1, resume=result["run"])
    assert len(result["tasks"][0]["files"]) == 8 and len(model.requests) == 13


async def test_a_subtrees_limit_holds_it_alone(repo, scripted):
    model = scripted(
        playing(
            capped=[agent("leaf")],
            free=[agent("leaf", max_tokens=2_000), lambda request: request.results[0]],
            leaf=[lambda request: Call("Glob", pattern=str(request.turn))],
        ),
        **THOUSAND,
    )
    result = await run(
        {"capped": {"prompt": "capped", "max_tokens": 4_000}, "free": "free"}, model=NATIVE, read_only=True
    )
    assert endings(result) == {
        "capped": "paused",
        "capped/leaf": "paused",
        "free": "done",
        "free/leaf": "paused",
    }
    assert len(model.requests) == 4 + 4 and "used 2,000 tokens" in by_name(result)["free"]["summary"]


async def test_dollars_cannot_limit_a_model_with_no_price(repo, scripted):
    model = scripted(
        playing(lead=[agent("child", model="openai-chat:homemade"), lambda request: request.results[0]])
    )
    with pytest.raises(UsageError, match="--max-tokens"):
        await run({"a": "a"}, model="openai-chat:homemade", budget=1)
    result = await run({"lead": "lead"}, model=NATIVE, budget=1, read_only=True)
    assert "No price is known" in result["tasks"][0]["summary"] and len(model.requests) == 2


async def test_past_the_limit_on_agents_a_list_is_refused_and_a_spawn_is_paused(repo):
    with pytest.raises(UsageError, match="--max-agents"):
        await run({"a": "true", "b": "false"}, max_agents=1)
    async with Fleet(worker="shell", read_only=True, max_agents=1) as fleet:
        receipts = [await fleet.agent(f"echo {n}") for n in range(2)]
    assert [receipt.status for receipt in receipts] == ["done", "paused"] and fleet.report()[
        "status"
    ] == "paused"


async def test_lanes_cap_the_run_and_a_role_and_time_in_the_queue_is_free(repo, scripted):
    at_work, peaks = Counter(), Counter()

    async def script(request):
        lanes = {"run", request.prompt.split()[0]}
        at_work.update(lanes)
        peaks.update({lane: max(at_work[lane] - peaks[lane], 0) for lane in lanes})
        await asyncio.sleep(1)
        at_work.subtract(lanes)
        return "Done"

    scripted(script)
    tasks = {
        f"t{n}": {"prompt": f"explore {n}", "role": "explore"} if n < 4 else f"other {n}" for n in range(12)
    }
    result = await run(tasks, model=NATIVE, read_only=True, jobs=3, timeout=3, lanes={"role:explore_": 1})
    assert result["status"] == "done" and (peaks["run"], peaks["explore"]) == (3, 1)


async def test_a_higher_priority_leaves_the_queue_first(repo, marks):
    ranks = {"first": 9, "low": -1, "plain": 0, "high": 5, "also-plain": 0}
    tasks = {
        name: {"prompt": f'echo {name} >> "$MARKS/order"', "priority": rank} for name, rank in ranks.items()
    }
    await run(tasks, jobs=1, read_only=True)
    assert (marks / "order").read_text().split() == ["first", "high", "plain", "also-plain", "low"]


async def test_against_a_provider_that_admits_two_all_finish_and_no_tool_is_repeated(repo, marks, scripted):
    admitted, refused_at, early = [], {}, []

    async def script(request):
        if request.prompt in refused_at and time.monotonic() - refused_at.pop(request.prompt) < 0.3:
            early.append(request.prompt)
        if len(admitted) >= 2:
            refused_at[request.prompt] = time.monotonic()
            return Refuse(429, retry_after=0.3)
        admitted.append(request)
        await asyncio.sleep(0.1)
        admitted.pop()
        return "Unneeded: ran" if request.turn else Shell(f'echo {request.prompt} >> "$MARKS/ran"')

    model = scripted(script)
    result = await run({f"t{n}": f"t{n}" for n in range(8)}, model=NATIVE)
    assert all(task["ok"] for task in result["tasks"]) and not early
    assert len((marks / "ran").read_text().split()) == 8 and len(model.requests) < 2 * 16


async def test_silence_a_broken_stream_and_a_loop_end_with_reasons_of_their_own(repo, scripted, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF", 0.001)
    parts = {
        "one": ["1"],
        "two": ["2"],
        "mute": [Hang()],
        "halting": [["Half a reply", Hang()]],
        "torn": [["Half a reply", Tear()]],
        "looping": [Call("Read", file_path="README.md")],
    }
    scripted(playing(**parts))
    result = await run({name: name for name in parts}, model=NATIVE, read_only=True, stall=2, retries=0)
    said = [task["reason"]["code"] if task["reason"] else task["summary"] for task in result["tasks"]]
    assert said == ["1", "2", "stalled", "stream_stalled", "unavailable", "repeating"]


async def test_tool_calls_output_and_waiting_for_a_child_are_no_stall(repo, scripted, monkeypatch):
    monkeypatch.setattr(watchdog, "HEARTBEAT_SECONDS", 0.5)
    quiet = [lambda request: Shell(f"sleep 0.3; echo {request.turn} >> log")] * 8
    chatty = Shell("for n in 1 2 3 4 5 6 7 8; do sleep 0.3; echo $n; done")
    scripted(
        playing(
            lead=[[agent("quiet"), agent("chatty")], "Done"], quiet=[*quiet, "Done"], chatty=[chatty, "Done"]
        )
    )
    events = []
    result = await run({"lead": "lead"}, model=NATIVE, stall=2, retries=0, on_event=events.append)
    assert all(task["ok"] for task in result["tasks"]) and any(
        isinstance(event, Heartbeat) for event in events
    )


async def test_a_stalled_agent_is_retried_from_its_last_turn_and_then_falls_back(repo, scripted):
    def script(request):
        if not request.turn:
            return Shell("echo once >> log")
        return "Done" if request.model == "gpt-4o" else Hang()

    model = scripted(script)
    result = await run({"a": "a"}, model=NATIVE, stall=1.5, retries=1, fallback="openai:gpt-4o")
    assert [(request.api, request.turn) for request in model.requests] == [
        ("chat", 0),
        ("chat", 1),
        ("chat", 1),
        ("responses", 1),
    ]
    assert result["tasks"][0]["files"] == ["log"] and any(
        "falls back" in notice for notice in result["notices"]
    )


async def test_an_empty_quota_pauses_the_run_and_another_model_repeats_nothing(repo, scripted):
    def script(request):
        empty = request.prompt == "b" and request.model == "gpt-4o-mini"
        return Refuse(429, "No credit", code="insufficient_quota") if empty else "Done"

    model, tasks = scripted(script), {name: name for name in "abc"}
    result = await run(tasks, model=NATIVE, read_only=True, jobs=1)
    assert endings(result) == {"a": "done", "b": "paused", "c": "paused"}
    assert (await run(tasks, model="openai-chat:gpt-4o", resume=result["run"]))["status"] == "done"
    assert [request.prompt[0] for request in model.requests] == ["a", "b", "b", "c"]


async def test_three_failures_in_a_row_alert_once(repo, marks):
    commands = ["exit 1", "exit 2", "true", "exit 3", "exit 4", "echo '$(touch owned)' >&2; exit 5", "exit 6"]
    alert = 'cat >> "$MARKS/json"; echo "$FANFOLD_ALERT" >> "$MARKS/text"'
    result = await run(
        {f"t{n}": text for n, text in enumerate(commands)}, jobs=1, read_only=True, alert=alert
    )
    assert [failure["task"] for failure in json.loads((marks / "json").read_text())["failures"]] == [
        "t3",
        "t4",
        "t5",
    ]
    assert (marks / "text").read_text().strip() in result["notices"] and not (repo / "owned").exists()


@pytest.mark.thorough
def test_pause_lets_the_turn_finish_and_resume_goes_on(repo, marks, scripted):
    work = Shell(f'touch "$MARKS/on"; {awaiting("go")}; echo once >> log')
    model = scripted(playing(a=[work, "Done"], b=[Shell("touch b"), "Done"]))
    process = start("run", "--model", NATIVE, "-j", "1", "-t", "a", "-t", "b", "--json")
    until((marks / "on").exists)
    fanfold("pause")
    (marks / "go").touch()
    paused = json.loads(process.communicate()[0])
    assert process.returncode == 3 and len(model.requests) == 1
    assert [(task["status"], task["files"]) for task in paused["tasks"]] == [
        ("paused", ["log"]),
        ("paused", []),
    ]
    assert report("resume")["status"] == "done" and len(model.requests) == 4
