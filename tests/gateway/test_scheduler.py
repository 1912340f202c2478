from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from fanfold import UsageError
from fanfold.core.secrets import Redactor
from fanfold.core.values import Reason
from fanfold.gateway import replies, scheduler
from fanfold.gateway.config import Config
from fanfold.gateway.outbox import Outbox
from fanfold.gateway.records import Answer
from fanfold.gateway.store import Store
from fanfold.testing import Shell
from tests.gateway.talking import said_by_people, talking
from tests.repos import git
from tests.running import eventually, task_file

BERLIN = ZoneInfo("Europe/Berlin")
FAILED = replies.failure(Reason("x", "it broke"))


class Over(BaseException):
    pass


@pytest.fixture
def keep(tmp_path, monkeypatch):
    """`keep(start, end, **keys)` runs one schedule on a clock that only sleeping and its jobs move."""
    monkeypatch.setattr(scheduler, "LONGEST_SLEEP", 1_800)

    async def between(start, end, *, takes=0, answers=(), **keys):
        now, until = (
            datetime.fromisoformat(each).replace(tzinfo=BERLIN).timestamp() for each in (start, end)
        )
        fired, answers = [], iter(answers)

        async def sleep(seconds):
            nonlocal now
            if (now := now + seconds) > until:
                raise Over

        async def run_job(firing, thread):
            fired.append((datetime.fromtimestamp(now, BERLIN), firing.key))
            await sleep(takes)
            return next(answers, Answer("fine"))

        config = Config.parse(
            {"timezone": "Europe/Berlin", "schedules": [{"name": "s", "prompt": "p", **keys}]}
        )
        store = Store(tmp_path / "gateway.db")
        seen, outbox = await store.latest(), Outbox(store, {}, Redactor(), None)
        with pytest.raises(BaseExceptionGroup) as ended:
            await scheduler.Scheduler(
                config.under({}).schedules, store, run_job, outbox, lambda: now, sleep
            ).run()
        assert ended.group_contains(Over)
        between.told = [event for _, event in await store.events(seen)]
        between.keys = [key for _, key in fired]
        await store.aclose()
        return [moment for moment, _ in fired]

    return between


def shown(moments):
    return [moment.strftime("%d %H:%M%z") for moment in moments]


def gaps(moments):
    return [later.timestamp() - earlier.timestamp() for earlier, later in pairwise(moments)]


async def test_a_time_that_spring_skips_fires_once_at_the_change(keep):
    fired = await keep("2026-03-28 00:00", "2026-03-30 12:00", cron="30 2 * * *")
    assert shown(fired) == ["28 02:30+0100", "29 03:00+0200", "30 02:30+0200"]


async def test_a_time_that_autumn_repeats_fires_once_even_with_a_restart_between(keep):
    fired = await keep("2026-10-24 00:00", "2026-10-25 02:45", cron="30 2 * * *")
    fired += await keep("2026-10-25 02:45", "2026-10-26 12:00", cron="30 2 * * *")
    assert shown(fired) == ["24 02:30+0200", "25 02:30+0200", "26 02:30+0100"]


@pytest.mark.parametrize("timing", [{"every": "1h"}, {"cron": "@hourly"}])
@pytest.mark.parametrize(("day", "hours"), [("2026-03-29", 5), ("2026-10-25", 7)])
async def test_hourly_work_keeps_its_pace_across_a_change(keep, timing, day, hours):
    fired = await keep(f"{day} 00:00", f"{day} 06:00", **timing)
    assert gaps(fired) == [3_600] * (hours - 1)


@pytest.mark.parametrize(("missed", "first"), [("once", ["05 12:00+0100"]), ("skip", [])])
async def test_missed_times_fire_once_or_not_at_all(keep, missed, first):
    await keep("2026-01-01 00:00", "2026-01-01 01:00", cron="0 9 * * *", missed=missed)
    fired = await keep("2026-01-05 12:00", "2026-01-06 12:00", cron="0 9 * * *", missed=missed)
    assert shown(fired) == [*first, "06 09:00+0100"]


async def test_firings_never_overlap_and_one_that_a_stop_cut_off_keeps_its_key(keep):
    assert gaps(await keep("2026-01-01 00:00", "2026-01-01 01:20", every="10m", takes=1_500)) == [1_800] * 2
    cut = keep.keys[-1]
    await keep("2026-01-01 01:20", "2026-01-01 01:21", every="10m")
    assert keep.keys == [cut]


async def test_a_firing_that_keeps_killing_the_gateway_is_given_up(keep):
    for _ in range(scheduler.MOST_CRASHES):
        assert await keep("2026-01-01 00:00", "2026-01-01 00:11", every="10m", takes=9_999)
    assert await keep("2026-01-01 00:11", "2026-01-01 00:12", every="10m") == []
    assert "died 4 times" in keep.told[0]["text"]


async def test_failures_back_off_and_the_third_alerts_once(keep):
    alert = {"channel": "slack", "peer": {"kind": "channel", "id": "ops"}}
    fired = await keep(
        "2026-01-01 00:00", "2026-01-01 02:21:40", every="1s", answers=[FAILED] * 6, alert=alert
    )
    assert gaps(fired)[:7] == [31, 61, 301, 901, 3_601, 3_601, 1]
    assert [(event["type"], event["to"]["peer"]["id"]) for event in keep.told[:4]] == [
        *[("schedule", "s")] * 2,
        ("alert", "ops"),
        ("schedule", "s"),
    ]
    assert "3 times in a row" in keep.told[2]["text"] and keep.told[3]["status"] == "done"


async def test_retries_come_at_the_end_of_the_backoff(keep):
    fired = await keep(
        "2026-01-01 08:00", "2026-01-01 23:00", cron="0 9 * * *", retries=1, answers=[FAILED] * 9
    )
    assert (gaps(fired), len(keep.told)) == ([30], 1)


async def test_a_heartbeat_keeps_its_hours_and_speaks_only_with_news(keep):
    answers = [Answer("**HEARTBEAT_OK**"), Answer("HEARTBEAT_OK, but CI is red"), Answer("HEARTBEAT_OK")]
    keys = {"heartbeat": "4h", "active_hours": "09:00-18:00", "answers": answers}
    fired = await keep("2026-01-01 00:00", "2026-01-02 08:00", **keys)
    assert shown(fired) == ["01 09:00+0100", "01 13:00+0100", "01 17:00+0100"]
    assert [event["text"] for event in keep.told] == ["Schedule s: HEARTBEAT_OK, but CI is red"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"run": "missing.md"}, "no such task file"),
        (
            {"prompt": "p", "to": {"channel": "slack", "peer": {"kind": "dm", "id": 1}}},
            "gateway.channels.slack",
        ),
    ],
)
def test_a_schedule_that_could_not_work_is_refused(repo, keys, said):
    with pytest.raises(UsageError, match=said):
        scheduler.check_schedules(
            Config.parse({"schedules": [{"name": "s", "every": "1h", **keys}]}).schedules, repo, ()
        )


async def test_a_schedule_runs_a_prompt_a_task_file_a_workflow_or_a_heartbeat(repo, tmp_path, scripted):
    def script(request):
        if request.prompt.startswith("beat"):
            return f"beat {len(said_by_people(request))}"
        return "Done." if request.step else Shell("touch prompted")

    scripted(script)
    (tmp_path / "flow.py").write_text("async def main(args):\n    return f\"got {args['n']}\"\n")
    schedules = [
        {"name": "prompt", "every": "1s", "prompt": "work"},
        {"name": "file", "every": "1s", "run": str(task_file(tmp_path, {"a": "touch listed"}))},
        {"name": "flow", "every": "1s", "run": str(tmp_path / "flow.py"), "args": {"n": 7}},
        {"name": "beat", "heartbeat": "1s", "prompt": "beat"},
    ]
    async with talking({"check": "true"}, schedules=schedules) as talk:
        told = []
        while len({e["schedule"] for e in told}) < 4 or not any("beat 2" in e["text"] for e in told):
            told = await talk.events("schedule", len(told) + 1)
    first = {event["schedule"]: event for event in reversed(told)}
    assert first["flow"]["text"].endswith("> got 7")
    for name, file in [("prompt", "prompted"), ("file", "listed")]:
        assert (
            first[name]["verified"]
            and git(repo, "diff", "--name-only", "HEAD", first[name]["branch"]) == file
        )


async def test_a_scheduled_run_is_resumed_and_repeats_no_finished_task(repo, tmp_path, marks):
    slow = 'touch "$MARKS/began"; until [ -e "$MARKS/end" ]; do sleep 0.02; done; touch b'
    tasks = {"a": 'echo x >> "$MARKS/a"; touch a', "b": {"prompt": slow, "after": ["a"]}}
    schedule = {"name": "s", "every": "1s", "run": str(task_file(tmp_path, tasks))}
    async with talking(schedules=[schedule]):
        await eventually((marks / "began").exists)
    (marks / "end").touch()
    async with talking(schedules=[schedule]) as talk:
        told, *_ = await talk.events("schedule", 1)
    assert "2 of 2 tasks succeeded" in told["text"] and (marks / "a").read_text() == "x\n"
