import json
import re

import pytest

from fanfold.backlogs import Document, reading
from fanfold.backlogs.ticking import ticked
from fanfold.core.errors import UsageError
from fanfold.flows.taskfile import read_task_file
from fanfold.formats.textfile import TextFile

SPEC_KIT = """---
description: "Tasks: orders"
---
# Tasks: Orders
## Phase 1: Setup
- [x] T001 sA
- [ ] T002 [P] sB in `src/app.py`, and/or GET /api/a.json at https://a.org/b/c.html
## Phase 2: Foundational
- [X] T003 sC
## Phase 3: User Story 1 - Buy
**Goal**: People can pay.
### Tests for User Story 1
- [ ] **T004** [US1] sD, a test that must fail first
### Implementation for User Story 1
- [ ] T005 [US1] sE (depends on T003-T004)
## Phase 4: User Story 2
- [ ] T006 [US2] sF
## Phase 5: User Story 3
- [ ] T007 [US3] sG (depends on T006)
## Phase 6: User Story 4
- [ ] T008 [US4] sH
## Phase 7: Polish
- [ ] T009 sI
## Dependencies
- **User Story 2 (P2)**: Can start after Phase 2 - May integrate with US1
- **User Story 4 (P3)**: Depends on US1 - can run in parallel with US2
## Validation Checklist
- [ ] sJ
"""
KIRO = """# Implementation Plan
- [ ] 1. sA
  - [x] 1.1 sB
  - [-] 1.2 sC
    - _Requirements: 1.1_
  - [ ]* 1.3 sD
- [ ] 2. Checkpoint - sE
- [ ] 3. sF
- [ ] 3.1 sG
- [ ] 4. sH
  - [ ] 4.1 sI
- [ ] 5. Checkpoint store sJ
"""
OPENSPEC = (
    "## 1. Data\n- [ ] 1.1 sA\n  - [x] 1.1.1 sB\n## 2. Done already\n- [x] 2.1 sC\n## 3. API\n- [ ] 3.1 sD\n"
)


def waves(*steps):
    return KIRO + f"```json\n{json.dumps({'waves': [{'tasks': each.split()} for each in steps]})}\n```\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="renamed", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return read_task_file(str(tmp_path / name), **options)

    return read


def graph(found):
    """Each task as the letters of its steps, then `<` and the first letters of those that it comes after."""
    steps = {task.name: "".join(re.findall(r"\bs([A-Z])\b", task.prompt)) for task in found.tasks}
    return " ".join(
        f"{steps[task.name]}<{''.join(steps[each][0] for each in task.after)}".rstrip("<")
        for task in found.tasks
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEC_KIT, "B DE<B F<B G<BF H<BD I<DFGH"),
        (
            "## Phase 3.1: Setup\n- [ ] T001 sA\n## Phase 3.2: Tests First (TDD)\n- [ ] T002 sB\n"
            "## Phase 3.3: Core Implementation (ONLY after tests are failing)\n- [ ] T003 sC\n"
            "## Phase 3.4: Endpoints\n- [ ] T004 sD\n## Phase 3.5: Polish\n- [ ] T005 sE\n",
            "A BCD<A E<B",
        ),
        (
            "## Phase 1: US1\n- [ ] T001 sA\n## Phase 2: US2\n- [ ] T002 sB\n## Phase 3: US3\n- [ ] T003 sC\n"
            "## Order\n```\n├─ Phase 1\n│  └─ Phase 3\n└─ Phase 2\n```\n",
            "A B C<A",
        ),
        (
            "# Tasks: a\n## Phase 1\n### T001: sA ✅\n### T002: sB\n- [x] sC\n- [ ] sD\n"
            "## Phase 2\n### T003: sE\n- [x] sF\n### T004: sG\n",
            "BD G<B",
        ),
        (KIRO, "ACE FG<A HI<F J<H"),
        (waves("1.1", "1.2", "3.1 4.1", "5 1.3"), "ACE FG<A HI<A J<FH"),
        (waves("4.1", "1.2", "3.1"), "ACE<H FG<A HI J<F"),
        (KIRO + '\n{"waves": [[1, 4], [3, 5]]}', "ACE FG<AH HI J<AH"),
        (waves("1.2 3.1", "4.1", "3"), "ACE FG<A HI<F J<H"),
        (
            "- [ ] 1. sA\n- [ ] 2. (P) sB\n- [ ] 3. (P) sC\n- [ ] 4. (P) sD\n  - _Depends: 2_\n- [ ] 5. sE\n",
            "A B<A C<A D<AB E<BCD",
        ),
        ("## 1. a\n- [ ] 1.1 (P) sA\n- [ ] 1.2* (P) sB\n## 2. b\n- [ ] 2.1 (P) sC\n", "A C<A"),
        (
            "# Implementation Plan\n- [ ] 1. Write a test sA\n  - It MUST FAIL on unfixed code\n"
            "- [ ] 2. Write more tests sB\n- [ ] 3. Fix sC\n- [ ] 4. sD\n",
            "ABC D<A",
        ),
        (OPENSPEC, "A D<A"),
        (
            "# Tasks\n- [ ] 1.1 sA\n- [ ] 1.2 sB\n- [ ] sC\n- [ ] 2.1 sD\n## Out of scope\n- [ ] 3.1 sE\n",
            "ABC D<A",
        ),
        ("## 1. a\n- [ ] 1.1 Add failing tests sA\n## 2. b\n- [ ] 2.1 sB\n## 3. c\n- [ ] 3.1 sC\n", "AB C<A"),
        ("## 1. a\n- [ ] 1.1 Test that it should fail with no key sA\n## 2. b\n- [ ] 2.1 sB\n", "A B<A"),
    ],
)
def test_steps_are_grouped_and_ordered_as_their_tool_means(read, text, expected):
    assert graph(read(text)) == expected


def test_a_task_has_its_paths_its_goal_and_the_spec_beside_it(read, tmp_path):
    (tmp_path / "plan.md").write_text("We use SQLite.")
    found = read(SPEC_KIT)
    setup, story, other, *_ = found.tasks
    assert setup.owns == ("src/app.py",) and "We use SQLite." in setup.context
    assert "People can pay." in story.context and "People can pay." not in other.context
    assert "'sJ' (line 28)" in found.notices[0]


@pytest.mark.parametrize(
    ("text", "only", "expected"), [(SPEC_KIT, "US2", "F"), (KIRO, "1.3", "D"), (OPENSPEC, "3", "D")]
)
def test_only_picks_a_story_an_optional_step_or_a_group(read, text, only, expected):
    assert graph(read(text, only=[only])) == expected


def test_a_list_that_only_its_folder_marks_as_a_spec_can_still_be_ticked(read):
    text = "## Data\n- [ ] sA\n- [ ] sB\n## API\n- [ ] sC\n"
    found = read(text, "openspec/changes/a/tasks.md")
    assert graph(found) == "AB C<A"
    ids = [each.rpartition("#")[2] for each in found.tasks[0].closes]
    assert ticked("tasks.md", text.encode(), ids).decode() == text.replace("[ ]", "[x]", 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "- [ ] 1. a\n- [ ] 2. b\n"),
        ("a.md", "## Release\n- [ ] 2.0 notes\n- [ ] T800 support\n"),
        ("a.md", "---\nid: plan\nstatus: draft\n---\n- [ ] a\n"),
        ("a.md", "---\nid: decision-1\ntitle: a\nstatus: accepted\n---\nb\n"),
        ("a", "# Mine\ntasks:\n- prompt: |\n    - [ ] 1.1 a\n    - [ ] T001 b\n"),
        ("a", 'Name,Text\na,"b\n## 1. c\n- [ ] 1.1 d\n"\n'),
    ],
)
def test_other_files_are_not_taken_for_specs(name, text):
    assert reading.of_a_tool(Document(TextFile(name, text))) is None


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (SPEC_KIT.replace("on T006", "on T060"), "19: .*'T060'"),
        (SPEC_KIT.replace("sF", "sF (depends on T007)"), "1[79]: .*cycle"),
        (SPEC_KIT.replace("[ ] T006", "[ T006"), "17: .*half written"),
        (SPEC_KIT.replace("T009 sI", "T009"), "23: .*no text"),
        (KIRO.replace("_Requirements: 1.1", "_Depends: 9.9"), "4: .*'9.9'"),
        (waves("1.1").replace("]}\n", "\n"), "15: .*not valid JSON"),
        (waves("1.1").replace("tasks", "steps"), "14: .*list of ids"),
    ],
)
def test_a_fault_names_its_line(read, text, fault):
    with pytest.raises(UsageError, match=f"renamed:{fault}"):
        read(text)


def backlog_file(number, status, more=""):
    body = "## Acceptance Criteria\n<!-- AC:BEGIN -->\n- [ ] #1 It works\n<!-- AC:END -->\n"
    title = "s" + "ABCDE"[number - 1]
    return f"---\nid: task-00{number}\ntitle: {title}\nstatus: {status}\nassignee: [@me]\n{more}\n---\n{body}"


def test_backlog_md_has_a_task_for_each_open_file(read, tmp_path):
    keys = [
        "",
        "dependencies:\n  - TASK-3\n  - task-9",
        "priority: high\ndependencies: [1]",
        "",
        "parent_task_id: 4",
    ]
    for number, more in enumerate(keys, 1):
        folder = tmp_path / "backlog/tasks"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"task-{number} - a.md").write_text(
            backlog_file(number, "To Do" if number > 1 else "Done", more)
        )
    found = read_task_file(str(tmp_path))
    assert graph(found) == "B<C C D<E E"
    assert found.tasks[1].prompt == "task-003: sC\n\n## Acceptance Criteria\n- #1 It works"
    assert found.tasks[1].priority > found.tasks[0].priority

    (tmp_path / "backlog/config.yml").write_text("statuses: [New, Shipped]\n")
    (folder / "task-2 - a.md").write_text(backlog_file(2, "Shipped"))
    found = read_task_file(str(tmp_path))
    assert graph(found) == "C D<E E" and "will not be written" in found.notices[0]


def test_backlog_md_is_ticked_by_its_status():
    before = backlog_file(1, "'In Progress'").encode()
    assert ticked("a.md", before, ["TASK-1"]) == before.replace(b"In Progress", b"Done")
