"""A backlog of 10,000 items in each format, from file to tasks in a fresh process."""

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from bench.measuring import environment, make_repository, measure

ITEMS, RUNS, LIMIT = 10_000, 3, 2.0
DETAIL = "Check the input, name the field that is wrong, and keep the reply's shape as it is. " * 4
CRITERIA = ["A bad value gives status 400", "A good one is stored", "The tests pass"]
TIMES = {"created_at": "2026-03-01T10:00:00Z", "updated_at": "2026-03-02T10:00:00Z"}
PROGRAM = """
import csv, json, pathlib, sys, time
from fanfold.flows.taskfile import read_task_file
began = time.perf_counter()
tasks = read_task_file(sys.argv[1]).tasks
read, path = time.perf_counter(), pathlib.Path(sys.argv[1])
parse = {
    ".json": json.loads,
    ".jsonl": lambda text: list(map(json.loads, text.splitlines())),
    ".csv": lambda text: list(csv.reader(text.splitlines(True))),
}.get(path.suffix, str.splitlines)
for each in path.iterdir() if path.is_dir() else [path]:
    parse(each.read_text())
print(len(tasks), read - began, time.perf_counter() - read)
"""


def main(scratch: Path) -> None:
    env, slow = environment(scratch), []
    for name, path, texts in _backlogs():
        files = (
            {f"{path}/task-{n}.md": text for n, text in texts} if isinstance(texts, list) else {path: texts}
        )
        repo = make_repository(scratch / name, files, env)
        runs = [measure([sys.executable, "-c", PROGRAM, path], repo, env) for _ in range(RUNS)]
        middle = sorted(runs, key=lambda run: float(run.stdout.split()[1]))[RUNS // 2]
        tasks, seconds, baseline = map(float, middle.stdout.split())
        print(
            f"  {name:12} {sum(map(len, files.values())) / 1e6:4.1f} MB, {tasks:6,.0f} tasks: "
            f"{seconds:.2f} s ({middle.wall - baseline:.2f} s with Python's start); "
            f"parsing alone {baseline:.2f} s",
            flush=True,
        )
        slow += [name] * (seconds >= LIMIT)
    if slow:
        sys.exit(f"Not read in {LIMIT:.0f} s: {', '.join(slow)}")


def _backlogs() -> Iterator[tuple[str, str, str | list[tuple[int, str]]]]:
    """All items are open. They come in tens, and each but the first of a ten waits for the one before."""
    numbers, tens = range(1, ITEMS + 1), range(1, ITEMS // 10 + 1)
    details = f"  - {DETAIL}\n"
    yield "Markdown", "plan.md", "".join(f"- [ ] {_title(n)}\n{details}" for n in numbers)
    phases = (
        f"## Phase {ten}: User Story {ten}\n\n"
        + "".join(f"- [ ] T{n:05} [P] [US{ten}] {_title(n)} in src/f{n}.py. {DETAIL}\n" for n in _ten(ten))
        for ten in tens
    )
    yield "spec-kit", "specs/001/tasks.md", "# Tasks: Shop\n\n" + "\n".join(phases)
    parents = (
        f"- [ ] {ten}. Part {ten}\n"
        + "".join(
            f"  - [ ] {ten}.{n} {_title(n)}\n  {details}    - _Requirements: 1.1_\n" for n in _ten(ten)[1:]
        )
        for ten in tens
    )
    yield "Kiro", ".kiro/specs/shop/tasks.md", "# Implementation Plan\n\n" + "\n".join(parents)
    groups = (
        f"## {ten}. Part {ten}\n\n" + "".join(f"- [ ] {ten}.{n} {_title(n)}. {DETAIL}\n" for n in _ten(ten))
        for ten in tens
    )
    yield "OpenSpec", "openspec/changes/shop/tasks.md", "\n".join(groups)
    yield "Backlog.md", "backlog/tasks", [(n, _backlog_md(n)) for n in numbers]
    yield (
        "Task Master",
        "tasks.json",
        json.dumps({"master": {"tasks": [*map(_task_master, numbers)]}}, indent=2),
    )
    yield "beads", "issues.jsonl", "".join(json.dumps(_bead(n)) + "\n" for n in numbers)
    yield (
        "Ralph",
        "prd.json",
        json.dumps({"project": "Shop", "userStories": [*map(_story, numbers)]}, indent=2),
    )
    yield "GitHub", "github.json", json.dumps([*map(_github, numbers)])
    yield "Linear JSON", "linear.json", json.dumps({"data": {"issues": {"nodes": [*map(_linear, numbers)]}}})
    header = ["ID", "Team", "Title", "Description", "Status", "Priority", "Archived", "Blocked by"]
    rows = (
        [f"S-{n}", "Shop", _title(n), DETAIL, "Todo", "High", "", "".join(_before(n, "S-"))] for n in numbers
    )
    yield "Linear CSV", "linear.csv", _table(header, rows)
    yield "Jira JSON", "jira.json", json.dumps({"issues": [*map(_jira, numbers)]})
    header = [
        "Summary",
        "Issue key",
        "Status",
        "Description",
        "Labels",
        "Labels",
        "Inward issue link (Blocks)",
    ]
    rows = ([_title(n), f"S-{n}", "To Do", DETAIL, "api", "", "".join(_before(n, "S-"))] for n in numbers)
    yield "Jira CSV", "jira.csv", _table(header, rows)


def _title(n: int) -> str:
    return f"Validate the request of endpoint {n}"


def _ten(ten: int) -> range:
    return range(ten * 10 - 9, ten * 10 + 1)


def _before(n: int, prefix: str = "") -> list[str]:
    return [] if n % 10 == 1 else [f"{prefix}{n - 1}"]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    """With twenty more columns, as exports have."""
    text = io.StringIO()
    csv.writer(text).writerow([*header, *(f"Field {n}" for n in range(20))])
    csv.writer(text).writerows([*row, *["01/Mar/26 10:00 AM", ""] * 10] for row in rows)
    return text.getvalue()


def _backlog_md(n: int) -> str:
    head = f"id: task-{n}\ntitle: {_title(n)}\nstatus: To Do\nassignee: []\ncreated_date: '2026-03-01'\n"
    boxes = "".join(f"- [ ] {each}\n" for each in CRITERIA)
    links = f"labels:\n  - api\ndependencies: [{''.join(_before(n, 'task-'))}]\n"
    return f"---\n{head}{links}---\n\n## Description\n\n{DETAIL}\n\n## Acceptance Criteria\n\n{boxes}"


def _task_master(n: int) -> object:
    words = {
        "title": _title(n),
        "description": DETAIL,
        "details": DETAIL,
        "testStrategy": ". ".join(CRITERIA),
    }
    return {
        "id": n,
        **words,
        "priority": "high",
        "dependencies": _before(n),
        "status": "pending",
        "subtasks": [],
    }


def _bead(n: int) -> object:
    links = [{"issue_id": f"s-{n}", "depends_on_id": each, "type": "blocks"} for each in _before(n, "s-")]
    words = {"title": _title(n), "description": DETAIL, "acceptance_criteria": ". ".join(CRITERIA)}
    return {
        "id": f"s-{n}",
        **words,
        "status": "open",
        "priority": 2,
        "issue_type": "task",
        **TIMES,
        "dependencies": links,
    }


def _story(n: int) -> object:
    words = {"title": _title(n), "description": DETAIL, "acceptanceCriteria": CRITERIA}
    return {"id": f"US-{n}", **words, "priority": n, "passes": False, "notes": ""}


def _github(n: int) -> object:
    labels = [{"id": "L1", "name": "api", "description": "The public API", "color": "d73a4a"}]
    author = {"id": "U1", "is_bot": False, "login": "ann", "name": "Ann"}
    words = {"title": _title(n), "body": DETAIL, "comments": [{"author": author, "body": CRITERIA[0]}]}
    url = f"https://github.com/acme/shop/issues/{n}"
    return {"number": n, **words, "state": "OPEN", "author": author, "labels": labels, "url": url}


def _linear(n: int) -> object:
    links = [{"type": "blocks", "issue": {"identifier": each}} for each in _before(n, "S-")]
    words = {"title": _title(n), "description": DETAIL, "labels": {"nodes": [{"name": "api"}]}}
    state = {"name": "Todo", "type": "unstarted"}
    return {
        "identifier": f"S-{n}",
        **words,
        "state": state,
        "priority": 2,
        "inverseRelations": {"nodes": links},
    }


def _jira(n: int) -> object:
    paragraphs = [
        {"type": "paragraph", "content": [{"type": "text", "text": each}]} for each in [DETAIL, *CRITERIA]
    ]
    fields = {
        "summary": _title(n),
        "description": {"type": "doc", "version": 1, "content": paragraphs},
        "status": {"name": "To Do", "statusCategory": {"id": 2, "key": "new", "name": "To Do"}},
        "priority": {"name": "High"},
        "labels": ["api"],
        "issuelinks": [{"type": {"name": "Blocks"}, "inwardIssue": {"key": key}} for key in _before(n, "S-")],
    }
    return {"id": str(n), "key": f"S-{n}", "fields": fields}
