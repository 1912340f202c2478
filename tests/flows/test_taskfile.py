import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.flows.taskfile import read_task_file

COMMAND = r"""grep -r '\bx\*' *.py "$HOME" `pwd` <in &amp; # __note__"""
shares_files = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def tasks(save):
    return lambda name, content: read_task_file(save(name, content)).tasks


@pytest.mark.parametrize("name", ["t.md", "T.MD", "t.txt", "todo", "-"])
@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("one\n\n  two \n", ["one", "two"]),
        ("Fix this: that\nNote: and this\n", ["Fix this: that", "Note: and this"]),
        ("Tasks:\n- Fix this: that\n- Check: issue #12\n", ["Fix this: that", "Check: issue #12"]),
        ("[ ] one\n[x] done\n[bug] two\n", ["one"]),
        ('[ "$a" ] && b\n{ c; }\n', ['[ "$a" ] && b', "{ c; }"]),
        ("# Title\none\n---\ntwo\n<!--\nold\n-->\n", ["one", "two"]),
        ("Title\n=====\none\n", ["one"]),
        ("one\n\n```\n- a\n\n## b\n```\ntwo\n", ["one\n\n```\n- a\n\n## b\n```", "two"]),
        ("- a\n* b\n+ c\n\n1. d\n2) e\n• f\n-\xa0g\n-\n", list("abcdefg")),
        ("    - a\n    - b\n", ["a", "b"]),
        ("To do:\n\t- a\n\t\t- b\n\t- c\n", ["a\n- b", "c"]),
        ("- [ ] a\n  - [x] b\n\n    c\n- [X] done\n  - d\n-\te\n\t- f\n", ["a"]),
        ("- a\n  ```\n  - b\n  ## c\n  ```\n- d\n", ["a\n```\n- b\n## c\n```", "d"]),
        ("<script> is context\n- a\n<!--\n- old\n-->\n- b\n", ["a", "b"]),
        ("<!-- " + "long " * 200 + "-->\n- a\n", ["a"]),
        ("## A\n- x\n- y\n### Sub\n# z\n\n---\n## B ##\n## [x] C\nc\n", ["- x\n- y\n### Sub\n# z", "B"]),
        ("## A\n~~~\n## not\n~~~\n", ["~~~\n## not\n~~~"]),
        ("---\n- a\n---\n- b\n", ["a", "b"]),
        (f"{COMMAND}\n", [COMMAND]),
        (f"- {COMMAND}\n", [COMMAND]),
        (f"## Search\n{COMMAND}\n", [COMMAND]),
    ],
)
def test_written_tasks_keep_their_text(tasks, name, text, prompts):
    assert [task.prompt for task in tasks(name, text)] == prompts


def test_text_around_lists_is_context(tasks):
    found = tasks("t.md", "# Plan\n\n- a\n\nBack end:\n- [x] b\n- c\n- d\n\n### Docs\n- e\n\nBe brief.\n")
    assert [task.context.split("\n\n") for task in found] == [
        ["# Plan", "Be brief."],
        ["# Plan", "Back end:", "Be brief."],
        ["# Plan", "Back end:", "Be brief."],
        ["# Plan", "### Docs", "Be brief."],
    ]


def test_a_section_is_named_after_its_heading_which_ends_its_context(tasks):
    found = tasks("t.md", "Shared.\n## 로그인 수정\none\n## 로그인 수정\ntwo\n")
    assert [task.name for task in found] == ["로그인-수정", "로그인-수정-2"]
    assert found[1].context == "Shared.\n\n로그인 수정"


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("md", "---\n# options\nCheck: true\nmax-turns: 5\n---\n- 고치기\n- b\n"),
        ("yaml", "---\ncheck: true\nmax_turns: 5\ntasks:\n- 고치기\n-\n- b # a comment\n"),
        ("YML", "CHECK: 'true'\nMax-Turns: 5\nbase:\nTasks: [고치기, {Prompt: b}]\n"),
        (
            "json",
            '{"check": true, "max_turns": 5,\n\t"tasks": ["\\uace0치기", {"prompt": "b", "model": null}]}',
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp949"])
def test_every_format_gives_the_same_run_by_name_or_by_content(save, suffix, text, encoding):
    for name in (f"t.{suffix}", "-"):
        file = read_task_file(save(name, text.replace("\n", "\r\n").encode(encoding)))
        assert file.options == {"check": "true", "max_turns": 5}
        assert [(task.name, task.prompt) for task in file.tasks] == [("고치기", "고치기"), ("b", "b")]


@pytest.mark.parametrize(
    "text", ["- prompt: a\n", "- name: n\n  prompt: a\n", "- {name: n, prompt: a}", '- "a"\n']
)
def test_a_yaml_list_is_recognised_by_its_content(tasks, text):
    assert tasks("-", text)[0].prompt == "a"


@pytest.mark.parametrize("value", ["007", "3.10", "1e3", "no", "true", "2024-01-02", "12:30", "0x1F"])
def test_yaml_values_stay_as_typed(tasks, value):
    first, second = tasks("t.yaml", f"- name: {value}\n  prompt: {value}\n- prompt: b\n  after: {value}\n")
    assert (first.name, first.prompt, second.after) == (value, value, (value,))


def test_yaml_anchors_and_merges_work(tasks):
    found = tasks("t.yaml", "- &first {prompt: a, check: make, retries: 0}\n- {<<: *first, prompt: b}\n")
    assert (found[1].prompt, found[1].check, found[1].retries) == ("b", "make", 0)


def test_after_matches_a_name_however_its_accents_are_stored(tasks):
    found = tasks("t.yaml", "- cafe\u0301\n- {prompt: b, after: cafe\u0301}\n")
    assert found[1].after == (found[0].name,)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 20))
FAULTS = [
    ("t.md", " \n", 1, "empty"),
    ("t.md", "# Only a title\n", 1, "no tasks"),
    ("t.md", "## a\n```\nx\n## b\n", 2, "never closed"),
    ("t.md", "- a\n\n<!-- x\n- b\n", 3, "never closed"),
    ("t.md", "---\ncheck: x\n- a\n", 1, "never closed"),
    ("t.md", "---\ncheck: x\njbos: 2\n---\n- a\n", 3, "Did you mean 'jobs'"),
    ("t.md", "".join(f"{'  ' * n}- a\n" for n in range(51)), 51, "50 levels"),
    ("t.md", "x" * 2**20 + "\n" + "- a\n" * 300, 258, "256 MiB"),
    ("t.txt", "a\n" * 100_001, 100_001, "100,000 tasks"),
    ("t.yaml", "# nothing\n", 1, "no tasks"),
    ("t.yaml", "check: x\ntask: [a]\n", 1, "'tasks' is missing"),
    ("t.yaml", "check: x\ntasks: a\n", 2, "list of tasks"),
    ("t.yaml", "- a\n- Fix this: that\n", 2, "in quotes"),
    ("t.yaml", "- a\n- prompt: Fix this: that\n", 2, "quote text"),
    ("t.yaml", "- 한글 한글\n- Fix issue #12\n", 2, "#12 as the start of a comment"),
    ("t.yaml", "- prompt: a\n  check: ! grep x\n", 2, "as a tag"),
    ("t.yaml", "- a\n- *glob\n", 2, "in quotes"),
    ("t.yaml", "- a\n- [b]\n", 2, "in quotes"),
    ("t.yaml", '- a\n- "b\n- c\n', 2, "close quotes"),
    ("t.yaml", "check: x\njobs:\xa02\ntasks: [a]\n", 2, "no-break space"),
    ("t.yaml", "- a\n- \x1b[0m\n", 2, "cannot hold"),
    ("t.yaml", "- a\n---\n- b\n", 3, "second document"),
    ("t.yaml", "- prompt: a\n  prompt: b\n", 2, "twice, first on line 1"),
    ("t.yaml", "- prompt: a\n  Prompt: b\n", 2, "twice"),
    ("t.yaml", "- prompt: a\n  afer:\n  - b\n", 2, "Did you mean 'after'"),
    ("t.yaml", "- a\n- name: b\n  check: c\n", 2, "'prompt' is missing"),
    ("t.yaml", "tasks: [a]\njobs: many\n", 2, "'jobs' should be a valid integer"),
    ("t.yaml", "- a\n- {prompt: b, after: z}\n", 2, "no task"),
    ("t.yaml", "- a\n- {prompt: b, after: c}\n- {prompt: c, after: b}\n", 2, "cycle"),
    ("t.yaml", "- {name: a, prompt: x}\n- {name: a, prompt: y}\n", 2, "Two tasks are named"),
    ("t.yaml", BOMB, 7, "Aliases expand"),
    ("t.yaml", "- &loop [*loop]\n", 1, "unknown alias"),
    ("t.yaml", "[" * 51 + "]" * 51, 1, "50 levels"),
    ("t.yaml", "- a\n" * 100_001, 100_001, "100,000"),
    ("t.json", "[" * 100_000, 1, "50 levels"),
    ("t.json", '[\n"a"\n"b"]', 2, "',' or ']' is missing"),
    ("t.json", '[\n"a,\n"b"]', 2, "quote is not closed"),
    ("t.json", '[\n"C:\\x"]', 2, "bad escape"),
    ("t.json", '[\n"\\ud800"]', 2, "bad escape"),
    ("t.json", '[{"prompt": "a",\n"prompt": "b"}]', 2, "twice"),
    ("t.json", '[\n"a",\nnull]', 3, "'prompt' is missing"),
    ("t.json", '```json\n["a"]\n```\n', 1, "Markdown code fence"),
]


@pytest.mark.parametrize(("name", "text", "line", "cause"), FAULTS, ids=[fault[3] for fault in FAULTS])
def test_a_fault_names_its_line_and_cause(tasks, name, text, line, cause):
    with pytest.raises(UsageError, match=f"^{name}:{line}: .*{re.escape(cause)}"):
        tasks(name, text)


@shares_files
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")).filter(str.strip), min_size=1))
def test_json_gives_back_the_prompts_that_were_written(tasks, prompts):
    assert [task.prompt for task in tasks("t.json", json.dumps(prompts, indent=1))] == prompts


PIECES = [
    "\n",
    "\n",
    "- ",
    "## ",
    "---\n",
    "```",
    "a",
    "prompt: ",
    "tasks:",
    "<!--",
    "&a ",
    "*a",
    "<<: ",
    "1. ",
    "[x] ",
]


@shares_files
@given(
    st.sampled_from(["t.md", "t.yaml", "t.json", "t"]),
    st.lists(st.sampled_from([*PIECES, *"[]{},:\"'\\ \t#>•\xa0\x0c\x85"]), max_size=20).map("".join),
)
def test_any_text_gives_named_tasks_or_a_fault_with_a_line(tasks, name, text):
    try:
        names = [task.name for task in tasks(name, text)]
    except UsageError as error:
        assert re.match(rf"{name}:[1-9]\d*: ", error.message)
    except FanfoldError as error:
        assert "[x]" in text and error.code == "nothing_open"
    else:
        assert names and all(names) and len(set(names)) == len(names)
