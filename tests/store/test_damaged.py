"""A damaged record gets a clear message from every command, and can be cleaned."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from fanfold.cli import execute
from tests.running import fanfold, kept, pid_in, run, start

DAMAGE = [
    "UPDATE events SET body = '{\"at\": 1' WHERE kind = 'Landed'",
    "UPDATE events SET body = x'ff00' WHERE kind = 'Ended'",
    "UPDATE events SET body = '[]' WHERE kind = 'RunClosed'",
    "UPDATE events SET kind = 'Unheard' WHERE kind = 'Landed'",
    "UPDATE events SET kind = 'Event' WHERE kind = 'Landed'",
    "UPDATE events SET body = json_remove(body, '$.name') WHERE kind = 'Spawned'",
    "UPDATE events SET body = json_remove(body, '$.task.prompt') WHERE kind = 'Spawned'",
    "UPDATE events SET body = json_set(body, '$.agent', 'nobody') WHERE kind = 'Ended'",
    "UPDATE events SET body = json_set(body, '$.agent', 'nobody') WHERE kind = 'Landed'",
    "UPDATE events SET body = json_set(body, '$.at', 1e300) WHERE seq = 1",
    "UPDATE events SET body = json_set(body, '$.run', 'another') WHERE seq = 1",
    "DELETE FROM events WHERE seq = 1",
    "DELETE FROM events WHERE kind = 'Landed'",
    "DELETE FROM events",
    "DROP TABLE events",
    b"",
    b"not a database" * 100,
    5000,
]
READERS = ["resume", "apply", "show", "show --html", "logs", "diff", "audit", "wait", "stop"]


def damage(folder, how):
    journal = folder / "journal.db"
    if isinstance(how, str):
        with closing(sqlite3.connect(journal)) as database, database:
            database.execute(how)
    else:
        journal.write_bytes(how if isinstance(how, bytes) else journal.read_bytes()[:how])


@pytest.fixture
def folder(repo, home, unconfined):
    return home / "fanfold/runs" / asyncio.run(run({"a": "echo work > a"}))["run"]


@pytest.fixture
def say(capfd):
    def command(line, code=0):
        exited, said = execute(line.split()), "".join(capfd.readouterr())
        assert exited == code, f"{line}: {said}"
        return said

    return command


def test_every_command_explains_a_damaged_journal(folder, say):
    whole, summary = (folder / "journal.db").read_bytes(), folder / "summary.json"
    summary.write_text(summary.read_text().replace('"done"', '"running"'))
    for how in DAMAGE:
        (folder / "journal.db").write_bytes(whole)
        damage(folder, how)
        for line in READERS:
            assert f"fanfold clean {folder.name} --force" in say(line, 2), (how, line)
        assert "unreadable" in say("ps") and "Kept the record" in say("clean")


@pytest.mark.parametrize("summary", [None, "{"])
def test_a_damaged_run_hides_no_other_and_is_cleaned_without_its_work(repo, folder, say, summary):
    damage(folder, DAMAGE[0])
    if summary:
        (folder / "summary.json").write_text(summary)
    other = asyncio.run(run({"b": "touch b"}))["run"]
    assert {each["run"] for each in json.loads(say("ps --json"))["runs"]} == {folder.name, other}
    assert f"Kept refs/fanfold/{folder.name}/" in say("clean --all --force")
    assert not folder.exists() and kept(repo, "a") == {"work"}


def test_a_run_whose_record_names_no_real_commit_is_cleaned(folder, say):
    damage(folder, f"UPDATE events SET body = json_set(body, '$.commit', '{'1' * 40}') WHERE kind = 'Landed'")
    assert f"Kept {folder.name}" in say("clean --all")
    assert "Removed the record" in say("clean --force") and not folder.exists()


def test_the_journal_stands_in_for_a_damaged_summary(folder, say):
    path, listed = folder / "summary.json", json.loads(say("ps --json"))
    good = json.loads(path.read_text())
    wrong = [good | {key: [1]} for key in good] + [
        good | {"opened_at": 1e300},
        good | {"usage": {}},
        [],
        {},
        3,
    ]
    for text in ("", "{", *map(json.dumps, wrong)):
        path.write_text(text)
        assert json.loads(say("ps --json")) == listed
    path.unlink()
    assert "Fast-forwarded" in say("apply")


@pytest.mark.parametrize("record", ["{", "[]"])
def test_a_resume_refuses_a_damaged_memory_and_the_result_still_applies(folder, say, record):
    damage(folder, f"INSERT INTO memory (agent, record) VALUES ('a', '{record}')")
    assert "memory record 1 is damaged" in fanfold("resume", code=2).stderr
    assert "Fast-forwarded" in say("apply")


def test_a_run_whose_journal_is_damaged_as_it_goes_can_be_stopped(repo, home, marks, say):
    with start("run", "--worker", "shell", "-t", 'echo $$ > "$MARKS/pid"; sleep 300') as process:
        try:
            pid_in(marks / "pid")
            damage(next(home.glob("fanfold/runs/*")), "UPDATE events SET body = '{' WHERE seq = 1")
            assert "Stopped" in say("stop")
        finally:
            process.terminate()
