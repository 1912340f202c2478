import json
import math
import re
import shlex
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.cli.view.rows import state_text
from fanfold.core import events as ev
from fanfold.core.errors import UsageError
from fanfold.core.state import RunState
from fanfold.core.values import Reason, Usage
from fanfold.fold.patches import Hunk
from fanfold.store.runs import find_run
from fanfold.web import excerpts, export, highlight, serializers
from fanfold.web.run_view import RunView
from fanfold.web.timeline import MOST_POINTS, MOST_STEPS, Timeline
from tests.running import fanfold, run


def timeline_of(*events):
    state, timeline = RunState(), Timeline()
    for event in events:
        state.apply(event)
        timeline.note(event, state)
    return timeline


def opening(at):
    return ev.RunOpened("run", ".", {}, at=at), ev.Spawned("a", "a", {}, at=at)


def test_the_clock_leaves_out_the_time_between_a_death_and_a_resume():
    timeline = timeline_of(
        *opening(100), ev.Progressed("a", "working", at=101), ev.Heartbeat("a", at=105),
        *opening(9000), ev.Progressed("a", "landing", at=9002), ev.Ended("a", "done", at=9003),
        ev.RunClosed("done", at=9004), ev.Applied("commit", at=20_000),
    )  # fmt: skip
    assert timeline.steps["a"] == [
        (0, "queued"),
        (1, "working"),
        (5, ""),
        (5, "queued"),
        (7, "landing"),
        (8, ""),
    ]
    assert timeline.resumes == [5] and timeline.clock(30_000) == 9


@given(st.integers(1, 1200), st.floats(0, 100))
def test_a_timeline_stays_bounded_and_in_order_and_keeps_its_last_figures(turns, gap):
    events = [*opening(0)]
    for turn in range(1, turns + 1):
        phase = "working" if turn % 2 else "waiting"
        events += [ev.Spent("a", 1, Usage(turn, 0, turn), at=turn * gap)]
        events += [ev.Progressed("a", phase, at=turn * gap)] if turn > turns - 150 else []
    timeline = timeline_of(*events)
    steps, spend = timeline.steps["a"], timeline.spend
    assert len(steps) <= MOST_STEPS and steps[0] == (0, "queued") and steps[-1][1] == phase
    assert len(spend) <= MOST_POINTS and spend[-1][1:] == (turns, turns)
    assert all(one[0] <= other[0] for series in (steps, spend) for one, other in pairwise(series))


def test_a_log_is_read_from_its_end_and_a_split_character_arrives_whole(tmp_path):
    log, whole = tmp_path / "log", "\x1b[31m가나".encode()
    assert excerpts.tail(log) == {"text": "", "start": 0, "next": 0}
    log.write_bytes(whole[:-1])
    first = excerpts.tail(log)
    log.write_bytes(whole)
    assert (first["text"], excerpts.tail(log, first["next"])["text"]) == ("가", "나")
    assert excerpts.tail(log, limit=3) == {"text": "나", "start": 8, "next": 11}


def exported(repo):
    page = export.export(find_run(None, repo), state_text).decode()
    return json.loads(re.search('type="application/json">(.*)</script>', page)[1])


def text_of(part):
    return ["".join(token[0] for token in row[3]) for row in part["rows"] if row[0] != "@"]


async def test_each_file_has_its_own_limit_true_counts_and_its_author(repo):
    odd = ["a b/c b/d", 'quo"te\\é', "한글", ":(top)*"]
    tasks = {
        "lock": "seq -f %080g 6000 > Cargo.lock; head -c 400000 /dev/zero | tr '\\0' x > long",
        "odd": f"mkdir -p 'a b/c b'; echo 'diff --git a/x b/x' | tee {shlex.join(odd)}; sed -i 1d config.txt",
        "move": {"prompt": "mv README.md moved; sed -i s/c/C/ config.txt", "after": ["odd"]},
    }
    await run(tasks)
    view = RunView(find_run(None, repo), state_text)
    ids = {row["name"]: row["id"] for row in view.changes()["agents"]}
    files = {file["path"]: file for file in view.diff(None)["files"]}
    assert set(files) == {*odd, "Cargo.lock", "long", "config.txt", "moved"}
    assert list(files)[-1] == "Cargo.lock" and files["Cargo.lock"]["added"] == 6000
    assert files["moved"]["notes"] == ["renamed from README.md"]

    def lines(path, since=0):
        return view.lines(None, files[path]["key"], since)

    assert all(text_of(lines(path)) == ["diff --git a/x b/x"] for path in odd) and not lines("moved")["rows"]
    assert lines("Cargo.lock")["left"] == 5001 and int(text_of(lines("Cargo.lock", 6000))[0]) == 6000
    assert text_of(lines("long", 1))[0].endswith("more characters]")
    keys = {name: {file["path"]: file["key"] for file in view.diff(ids[name])["files"]} for name in ids}
    assert (
        keys["odd"]["한글"] == files["한글"]["key"]
        and keys["odd"]["config.txt"] != files["config.txt"]["key"]
    )
    for line, removed, name in ((1, True, "odd"), (3, True, "move"), (2, False, "move")):
        with pytest.raises(UsageError, match=f"^{name} is a command"):
            view.author(None, files["config.txt"]["key"], line, removed)
    whole = exported(repo)["answers"][f"diff/{files['Cargo.lock']['key']}"]
    assert len(text_of(whole)) == 6000 and not (whole["left"] or whole["cut"])


def test_syntax_follows_the_whole_file_and_changed_words_hide_nothing():
    lines = [' if """', "-x = old(1)\r", "+x = new(1)\r", " ", "-same\r", "+same", " ", "+a\u202e😀 = 2"]
    rows = list(highlight.rows_of([Hunk(2, 2, "", lines)]))
    highlight.mark_words(rows, math.inf)
    highlight.mark_syntax(rows, "a.py", lambda: {"new": '"""', "old": '"""'}, math.inf)
    tokens = [row.json()[3] for row in rows]
    assert tokens[1] == [['if """', "string"]]
    assert tokens[3] == [["x = ", ""], ["new", "changed"], ["(", ""], ["1", "number"], [")", ""]]
    assert tokens[5] == [["same", ""], ["\\r", "changed"]]
    assert tokens[8] == [["a\\u202e😀 = ", ""], ["2", "number"]]


@given(st.lists(st.integers(0, 100)), st.integers(0, 1000))
def test_an_export_cuts_no_sooner_than_it_must(sizes, room):
    limit = export.fair_limit(sizes, room)
    assert sum(min(size, limit) for size in sizes) <= room
    assert max(sizes, default=0) <= limit or sum(min(size, limit + 1) for size in sizes) > room


async def test_an_export_is_bounded_and_holds_no_secret(repo, monkeypatch):
    secret = "a-secret-of-some-length"
    await run({name: f"echo {secret} > {name}.py; seq 20000 | tee {name}" for name in "abc"})
    monkeypatch.setenv("SHOP_TOKEN", secret)  # A change that holds a known secret would not have landed.
    monkeypatch.setattr(export, "MOST_AGENTS", 2)
    monkeypatch.setattr(export, "ALL_TEXT_BYTES", 50_000)
    record = exported(repo)
    assert len(record["changes"]["agents"]) == 2 and record["changes"]["run"]["tasks"] == {"ok": 3}
    parts = {
        file["path"]: record["answers"][f"diff/{file['key']}"] for file in record["answers"]["diff"]["files"]
    }
    assert parts["a"]["left"] and text_of(parts["c.py"]) == ["[redacted:SHOP_TOKEN]"]
    assert "a-secret" not in json.dumps(record) and len(json.dumps(record)) < 70_000


def test_a_reviewer_that_refuses_and_an_arbiter_that_gives_up_get_no_tick():
    state = RunState()
    for event in opening(0):
        state.apply(event)
    for duty, value in (("review", {"approved": False}), ("arbitrate", None)):
        state.apply(ev.Spawned(duty, duty, {}, "a", duty=duty))
        state.history[duty].answer = SimpleNamespace(value=value)
        state.apply(ev.Ended(duty, "done"))
        assert serializers.row(state, state.history[duty])["tone"] == "declined"
    assert serializers.heading(state)["tasks"] == {"queued": 1}


def test_a_failed_check_of_the_run_leads_with_its_output_and_a_next_step():
    state = RunState()
    state.apply(ev.RunOpened("run", ".", {}))
    state.apply(ev.RunClosed("failed", Reason("final_check_failed", "it fails:\nfirst\nsecond")))
    ((item,),) = serializers.overview(state, [])["attention"][0]["groups"]
    assert (item["text"], item["detail"], item["verbs"]) == ("it fails:", "first\nsecond", ["resume"])


def test_html_does_not_go_with_json(repo):
    assert "--html" in fanfold("show", "--html", "--json", code=2).stderr
