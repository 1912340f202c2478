import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanfold.backlogs import Document
from fanfold.backlogs.readers import markdown
from fanfold.backlogs.ticking import by_file, reference, ticked
from fanfold.core.errors import UsageError
from fanfold.flows.taskfile import read_task_file
from fanfold.formats.textfile import TextFile


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "plan.md").write_text(text)
        return read_task_file(str(tmp_path / "plan.md"), **options)

    return read


def items(text):
    return markdown.read(Document(TextFile("plan.md", text))).items


def test_open_boxes_are_the_work_and_the_rest_is_context(read):
    found = read(
        "# Plan\nKeep the API.\n## Tasks\n### API\nUse REST.\n- [ ] Add orders\n"
        "### Web\n- [ ] Add a page #ui\n"
        "- Some day\n## Out of scope\n- Drop the legacy tables\n- [ ] Rewrite it\n## Done\n- [x] Add users\n"
    )
    assert [task.prompt for task in found.tasks] == ["Add orders", "Add a page #ui"]
    for task in found.tasks:
        assert all(each in task.context for each in ("Keep the API.", "Drop the legacy", "Rewrite it"))
        assert "Add users" not in task.context
    assert ["Use REST." in task.context for task in found.tasks] == [True, False]
    assert "'Rewrite it' (line 12)" in found.notices[0] and "'Some day' (line 9)" in found.notices[1]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("- Back end\n  - [ ] a\n  - [x] b\n- Front end\n  - [ ] c\n", ["a", "c"]),
        ("- [ ] a\n\n> - [ ] b\n>   more\n> - [x] c\n", ["a", "b\nmore"]),
        ("1. [ ] a\n2) [X] b\n[ ] c\n-[ ]d\n * [] e\n+\t[\xa0] f\n- [ x] g\n- [✓] h\n", list("acdef")),
        ("## [ ] a\nbody\n### Sub\n- [ ] b\n## [x] c\nbody\n", ["a\nbody\n### Sub\n- b"]),
        ("- [ ] a\n  - [x] b\n    c\n  - [ ] d\n    e\n  - f\n", ["a\n- f\n- d\n  e"]),
        ("- [x] a\n  - [ ] b\n", ["- b"]),
        (
            "```\n- [ ] a\n```\n<!--\n- [ ] b\n-->\n- [ ] c\n  ~~~\n  - [ ] d\n  ~~~\n",
            ["c\n~~~\n- [ ] d\n~~~"],
        ),
        ("- [ ] a\n  ```\n- [ ] b\n", ["a\n```", "b"]),
        ("- [x](url)\n- [ -f a ] && b\n- [P] c\n", ["[x](url)", "[ -f a ] && b", "[P] c"]),
        ("- [-] a\n  - [ ] b\n- [/] c\n- [ ]\n", ["c"]),
        ("# Notes\n- [ ] a\n## Notes API\n- [ ] b\n## Release notes page\n- [ ] c\n", list("abc")),
        ("- [ ] a\n\n**Won't do:**\n- [ ] b\n\n- [ ] c\n- Non-goals\n  - [ ] d\n", ["a", "c"]),
        ("To do\n-----\n- [ ] a\n\nOut of scope\n-----\n\n- [ ] b\n", ["a"]),
        ("## Background\n- [ ] a\n## ✅ Completed (2026)\n### May\n- [ ] b\n", ["a"]),
        ("## Notes API\na\n### Notes\nb\n## 3. Notes\nc\n## Background\nd\n", ["a\n### Notes\nb"]),
        ("- a\n- b\n\n## Out of scope: old data\n- c\n", ["a", "b"]),
        ("To do:\n- a\n\nOut of scope:\n- b\n", ["a"]),
        (
            "- a\n  - Notes\n  - Non-goals: b\n- Overview\n- Out\xa0of scope: c\n",
            ["a\n- Notes\n- Non-goals: b", "Overview"],
        ),
        ("a\n# done\nb\n", ["a", "b"]),
    ],
)
def test_what_is_a_task(read, text, prompts):
    assert [task.prompt for task in read(text).tasks] == prompts


def test_a_simple_list_reads_the_same_with_and_without_boxes(read):
    text = "# Plan\n\n- [ ] Add a flag\n  - Log it\n\n### Docs\n- [ ] Add a flag\n- [ ] b\n\nBe brief.\n"
    boxed, plain = (read(each).tasks for each in (text, text.replace("[ ] ", "")))
    assert [(t.name, t.prompt, t.context) for t in boxed] == [(t.name, t.prompt, t.context) for t in plain]


def test_notes_are_context_in_a_file_with_no_boxes(read):
    found = read("## Notes\nUse tabs.\n## Login\nFix it.\n")
    assert [task.context for task in found.tasks] == ["## Notes\nUse tabs.\n\nLogin"]
    assert "'Notes' (line 1)" in found.notices[0]


def test_tags_pick_items(read):
    found = read("- [ ] a #ui\n- [ ] b #12\n- [ ] c\n  - [ ] d #ui\n", only=["ui"])
    assert [task.prompt for task in found.tasks] == ["a #ui", "- d #ui"]


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("title: Fix: issue #12\ntags:\n  - a\ndate: 2026-01-02\nmode: agent", {}),
        ("name: Bug\nlabels: bug\nimage: a.png\nmodel: GPT", {}),
        ("title: Plan\ncheck: make\nMax-Turns: 5", {"check": "make", "max_turns": 5}),
        ("  model: fast", {"model": "fast"}),
    ],
)
def test_front_matter_of_other_tools_is_ignored(read, head, options):
    assert read(f"---\n{head}\n---\n- [ ] a\n").options == options


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("---\ntitle: a\nchek: make\n---\n- [ ] a\n", "3: .*Did you mean 'check'"),
        ("- [ ] a\n- [ b\n", "2: .*half written"),
        ("- [ ] a\n- [x b [P]\n", "2: .*half written"),
        ("- [ ] a\n\n```\n- [ ] b\n", "3: .*never closed"),
        ("- [ ] a\n\n<!--\n- [ ] b\n", "3: .*never closed"),
        ("".join(f"{'  ' * n}- [ ] a\n" for n in range(51)), "51: .*50 levels"),
        ("## Notes\na\n", "1: There are no tasks.*'Notes'"),
    ],
)
def test_a_fault_names_its_line(read, text, fault):
    with pytest.raises(UsageError, match=f"plan.md:{fault}"):
        read(text)


LINES = ["- [ ] a", "  - [ ] a", "- [x] a", "> 1. [ ] b", "## [ ] c", "## d", "- e", "\t* [/] f", "text", ""]


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.sampled_from(LINES), max_size=10), st.randoms())
def test_ticking_an_item_changes_only_its_state(lines, random):
    text = "\n".join([*lines, "- [ ] last"])
    before = items(text)
    picked = random.choice([item for item in before if item.state == "open"])
    after = items(ticked("plan.md", text.encode(), [picked.id]).decode())
    picked.state = "finished" if picked.tick else "open"
    assert [(i.id, i.text, i.context, i.state) for i in after] == [
        (i.id, i.text, i.context, i.state) for i in before
    ]


@pytest.mark.parametrize("steps", ["", "  - [ ] Run them\n"])
def test_an_item_is_not_ticked_for_a_twin_that_has_been_deleted(steps):
    twin = f"- [ ] Add tests\n{steps}"
    text = f"## API\n{twin}## Web\n{twin}- [ ] Add a page\n"
    boxes = [item for item in items(text) if item.tick]
    own = by_file(reference("plan.md", item) for item in [*boxes[: twin.count("[")], boxes[-1]])["plan.md"]
    whole = text.replace(twin, twin.replace("[ ]", "[x]"), 1).replace("[ ] Add a", "[x] Add a")
    assert ticked("plan.md", text.encode(), own).decode() == whole
    edited = text.replace(twin, "", 1)
    assert ticked("plan.md", edited.encode(), own).decode() == edited.replace("[ ] Add a", "[x] Add a")
