"""What earlier versions have stored must always open. If a test here fails, add a migration."""

import json
import sqlite3
from contextlib import closing

import pytest

from fanfold.gateway import store
from fanfold.gateway.records import Letter
from fanfold.gateway.schedule_state import State
from fanfold.store import journal
from fanfold.store.runs import list_runs
from tests.formats.keeping import KEPT, ROOT, restore
from tests.gateway.talking import said_by_people, talking
from tests.in_process import command
from tests.repos import git
from tests.running import by_name, endings, report


@pytest.fixture(params=KEPT, ids=lambda folder: folder.name)
def reports(request, tmp_path, monkeypatch):
    """Restores a project. Gives its runs' reports as they were."""
    restore(request.param, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return json.loads((request.param / "reports.json").read_text().replace(ROOT, str(tmp_path)))


def as_far_as(old, new):
    """`new` without the keys that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


@pytest.mark.parametrize(
    ("pattern", "migrations"), [("*-*.sql", journal.MIGRATIONS), ("gateway.sql", store.MIGRATIONS)]
)
def test_the_current_format_has_been_recorded(pattern, migrations):
    dumps = [dump.read_text() for folder in KEPT for dump in folder.glob(pattern)]
    current = f"PRAGMA user_version = {len(migrations)};\n"
    assert any(dump.endswith(current) for dump in dumps), "See tests/formats/recording.py"


def test_no_field_of_a_stored_event_is_lost_on_reading(reports, tmp_path):
    query = "SELECT kind, body FROM events ORDER BY seq"
    for folder, _ in list_runs():
        with closing(journal.open_for_writing(tmp_path / f"{folder.run}.db")) as copy:
            for event in journal.Follower(folder.journal).read():
                journal.add_event(copy, event)
            again = [[kind, json.loads(body)] for kind, body in copy.execute(query)]
        with closing(sqlite3.connect(folder.journal)) as original:
            stored = [[kind, json.loads(body)] for kind, body in original.execute(query)]
        assert stored and as_far_as(stored, again) == stored


def test_runs_are_listed_shown_and_exported_as_they_were(reports):
    listed = {run["run"]: run["status"] for run in json.loads(command("ps", "--json"))["runs"]}
    for old in reports.values():
        run = old["run"]
        assert listed[run] == old["status"]
        assert as_far_as(old, json.loads(command("show", run, "--json"))) == old
        assert old["branch"] in command("show", run) and run in command("show", run, "--html")
        command("audit", run, "-o", "audit.jsonl")
        assert "intact" in command("audit", "--verify", "audit.jsonl")
    assert command("show", by_name(old)["typed"]["output"]) == '{"count": 2}'
    assert "a/child b/child" in command("diff", run) and "WebFetch" in command("logs", run, "lead")


def test_a_resume_repeats_nothing_that_finished_and_goes_on_from_the_last_turn(reports, scripted):
    model = scripted(lambda request: "Done." if request.step else '{"approved": true}')
    old = reports["tasks"]
    tip = git(".", "rev-parse", old["branch"])
    new = report("resume", old["run"], code=1)
    assert endings(new) == endings(old) | {"cut": "merged", "cut/review": "done"}
    going_on, _review = model.requests
    assert (going_on.prompt, going_on.turn) == ("echo once >> log", 1)
    assert git(".", "show", f"{new['branch']}:log") == "once"
    assert git(".", "rev-parse", f"{new['branch']}^") == tip


async def test_the_gateway_goes_on_with_its_sessions(reports, scripted, monkeypatch):
    monkeypatch.setattr("fanfold.gateway.gateway.KEPT_SECONDS", 10**10)
    model = scripted(lambda request: "Welcome back.")
    async with talking() as talk:
        cut = await talk.ask("This is unanswered.", "direct:u2", id="cut")
        repeated = await talk.ask("My name is Ada.", id="first")
        assert (cut.text, repeated.text, len(model.requests)) == ("Welcome back.", "Noted.", 1)
        assert (await talk.ask("Who am I?")).text == "Welcome back."
        assert said_by_people(model.requests[-1])[:2] == ["My name is Ada.", "Start a job."]
        (result,) = await talk.events("result", 1)
        assert git(".", "diff", "--name-only", "HEAD", result["branch"]) == "job"
        assert [letter.text for letter in (await talk.gateway.store.all("letter", Letter)).values()] == [
            "Noted."
        ]
        assert list(await talk.gateway.store.all("schedule", State)) == ["weekly"]
