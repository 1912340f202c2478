import json
import re
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from fanfold.cli.view.rows import state_text
from fanfold.core import events as ev
from fanfold.core.state import RunState
from fanfold.core.values import Usage
from fanfold.store.runs import find_run
from fanfold.trees.repository import Repository
from fanfold.web import excerpts, export
from fanfold.web.timeline import MOST_POINTS, MOST_STEPS, Timeline
from tests.repos import git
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


def test_a_diff_names_odd_files_as_they_are_and_says_when_it_is_cut(repo):
    names = ["a b/c b/d", 'quo"te\\é', "한글"]
    for name in names:
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(f"diff --git a/x b/x\n{name}\n")
    (repo / "binary").write_bytes(b"\0\1")
    (repo / "empty").touch()
    (repo / "config.txt").rename(repo / "moved here")
    git(repo, "add", "-A")
    git(repo, "commit", "-m", "Change")
    whole = excerpts.diff(Repository.find(repo), "HEAD~", "HEAD")
    files = {file["path"]: file for file in whole["files"]}
    assert set(files) == {*names, "binary", "empty", "moved here"} and not whole["cut"]
    assert files["한글"]["hunks"] == "@@ -0,0 +1,2 @@\n+diff --git a/x b/x\n+한글\n"
    assert files["moved here"]["notes"] == ["rename from config.txt"]
    part = excerpts.diff(Repository.find(repo), "HEAD~", "HEAD", 300)
    assert part["cut"] and len(part["files"]) < len(files)


async def test_an_export_is_bounded_and_holds_no_secret(repo, monkeypatch):
    secret = "a-secret-of-some-length"
    await run({name: f"echo {secret} > {name}; seq 100000 | tee -a {name}" for name in "abc"})
    monkeypatch.setenv("SHOP_TOKEN", secret)  # A change that holds a known secret would not have landed.
    monkeypatch.setattr(export, "MOST_AGENTS", 2)
    monkeypatch.setattr(export, "ALL_TEXT_BYTES", 50_000)
    page = export.export(find_run(None, repo), state_text).decode()
    record = json.loads(re.search('type="application/json">(.*)</script>', page)[1])
    assert len(record["changes"]["agents"]) == 2 and record["changes"]["run"]["counts"] == {"ok": 3}
    assert record["answers"].pop("diff")["cut"] and len(json.dumps(record)) < 50_000
    assert "a-secret" not in page and "+[redacted:SHOP_TOKEN]" in page


def test_html_does_not_go_with_json(repo):
    assert "--html" in fanfold("show", "--html", "--json", code=2).stderr
