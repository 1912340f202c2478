"""Reading an agent's word, and a typed result, from its final answer."""

# ruff: noqa: RUF001

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.final_answer import word_in, word_of_program
from fanfold.core.schemas import MisfitError, value_in
from fanfold.core.values import FileChange, Word
from fanfold.fleet.word import commit_message

KINDS = ("done", "unneeded", "question", "partial", "cannot")
FORMS = (
    "{}: {}", "**{}:** {}", "**{}**: {}", "**{}: {}**", "## {}: {}", "- {}: {}", "1. {}: {}", "⚠️ {}: {}",
    "{}：{}", "`{}: {}`", "__{}__ : {}", "### ✅ {}\n\n{}", "{} — {}", "Status: {}: {}", "<b>{}:</b> {}",
)  # fmt: skip
NOT_THE_ANSWER = (
    "", "I read the code first.\n\n", "<think>\n{0}: draft\n</think>\n", "{0}: draft\n</think>\n\n",
    "[THINK]{0}: draft[/THINK]", "> {0}: quoted\n\n", "```text\n{0}: code\n```\n", '"{0}: quoted"\n',
    "    {0}: code\n\n", 'The log has "failed. {0}: this".\n', "{0}: WHY\n{0}: <words>\n", "{0}: as told\n",
)  # fmt: skip
CALL = '{"name": "Write", "arguments": {"file_path": "a"}}'
VERDICT = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
YES, NO = '{"ok": true}', '{"ok": false}'


@given(
    st.sampled_from(KINDS),
    st.sampled_from(FORMS),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(NOT_THE_ANSWER),
    st.sampled_from(KINDS),
    st.sampled_from(["\n", "\r\n"]),
)
def test_the_word_is_found_in_any_dress_and_only_in_the_answer(kind, form, case, noise, other, newline):
    noise, told = noise.format(other.title()), f"- `{other}: as told`"
    answer = "Hello.\n" + noise + form.format(case(kind), "the `users` table")
    assert word_in(answer.replace("\n", newline), told) == Word(kind, "the `users` table")
    assert word_in("Hello.\n" + noise, told) is None


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ("Done: the parser\nPartial: no tests yet", "partial"),
        ("Partial: `<Button>` is migrated, but `<Modal>` is not.", "partial"),
        ("Done: Add statuses\n\n- `partial`: some items failed\n- question: the text", "done"),
        ("Cannot: no database\n\nDone: the docs", "cannot"),
        ("Done: the parser. Question: which table?", "question"),
        ("I tried twice. **Cannot:** no network", "cannot"),
        ("Done: a\n" + "More.\n" * 5_000 + "Partial: b", "partial"),
        ("Partial: it still leaks `</think>` and </think> tags.", "partial"),
        ("Partial: this is left\n```\n</think>\n```", "partial"),
        ("```\nan open fence\nPartial: half", "partial"),
        ("Done: fix it\nQuestions: none\nQuestion: None.\nCannot reproduce the flake now.", "done"),
        ("Done: fix it\n- question\n- partial-update is renamed\nPartial results are cached.", "done"),
        ("Done.\nUnneeded: it is there", "unneeded"),
        ("<think>Done: it was cut off", None),
        ("I could only do half", None),
        ("Done with half of it", None),
        (f"Next.\n<tool_call>\n{CALL}\n</tool_call>", "tool_call"),
        ("<tool_call>write_file\n<arg_key>a</arg_key>", "tool_call"),
        ("<function=Write>\n<parameter=file_path>a</parameter>", "tool_call"),
        ('[TOOL_CALLS]Write[ARGS]{"file_path": "a"}', "tool_call"),
        ('<|python_tag|>Bash.call(command="ls")', "tool_call"),
        ('<invoke name="Write"><parameter name="a">b</parameter></invoke>', "tool_call"),
        (CALL, "tool_call"),
        (f"I will run:\n```json\n{CALL}\n```\nThen test.", "tool_call"),
        ('{"parameters": {"a": 1}, "name": "anything"}', "tool_call"),
        (f"Done: the first half\n<tool_call>{CALL}", "tool_call"),
        (f"Done: the first half\n```json\n{CALL}\n```", "tool_call"),
        (f"Done: parse <tool_call> tags, and `{CALL}`\n```\n{CALL}\n```\nis an example.", "done"),
        (f"<think><tool_call>{CALL}</tool_call></think>Done: it", "done"),
        ('I wrote {"name": "demo", "version": "1"}', None),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_what_an_answer_amounts_to(answer, kind):
    assert getattr(word_in(answer), "kind", None) == kind


def test_an_answer_that_is_the_result_may_show_another_programs_call():
    assert word_in('{"name": "get_weather", "arguments": {}}', may_show_calls=True) is None
    assert word_in(CALL, may_show_calls=True).kind == "tool_call"


def test_only_the_first_and_last_lines_of_a_program_count():
    assert word_of_program("working\nPartial: half\n") == Word("partial", "half")
    assert word_of_program("# FAQ\nQuestion: why?\nBecause.") is None
    assert word_of_program("Building\nDone: Add a").text == "Add a"


@given(st.lists(st.sampled_from([*KINDS, *":*`\n\"'<>{[ ", "```", "<think>", "</think>", "\x1b[2J", CALL])))
def test_any_answer_can_be_read(parts):
    word = word_in("".join(parts))
    assert word is None or "\x1b" not in word.text


def test_a_commit_message_holds_no_trailer_but_its_own():
    body = (
        "Why.\n---\nSigned-off-by: A <a@b>\n fanfold-task : other\nCo-[skip ci]authored-by: B\n# --- >8 ---"
    )
    trailers = "Fanfold-Run: r\nFanfold-Task: a\n"
    assert (
        commit_message(f"fixup! Add it [ci skip]\n\n{body}", (), "r", "a") == f"Add it\n\nWhy.\n\n{trailers}"
    )
    for done in ("", "Fanfold-Task: other"):
        assert commit_message(done, [FileChange("src/b.py")], "r", "a") == f"a: update b.py\n\n{trailers}"


@pytest.mark.parametrize(
    "answer",
    [
        f"<think>{YES}</think>{NO}",
        f"Perhaps {YES}\n</think>\n```json\n{NO}\n```\nSee [1], and `f({{x}})`.",
        f"> {YES}\n\n{NO}",
        f'Its comment is "{YES}". Mine: {NO}',
        f"The patch contains:\n```json\n{YES}\n```\nMy verdict: {NO}.",
        f"```json\n{NO}\n```\nSo: {NO}",
        '{"ok": false, "why": "it leaks </think>"}',
    ],
)
def test_a_typed_result_is_the_final_answers_own(answer):
    assert value_in(answer, VERDICT)["ok"] is False


@pytest.mark.parametrize(
    "answer",
    [
        f"<think>{YES}</think>I do not approve.",
        f"<think>{YES}",
        f"The author wrote:\n> {YES}",
        f"I was to give {YES}, but I will not.",
        f"```json\n{YES}\n```\nOr rather {NO}",
        f'```json\n{YES}\n```\nOr rather {{"ok": "no"}}',
        f'```json\n{YES}\n```\nOr rather {{"ok": fal',
        f'{{"ok": fals, "first": {YES}}}',
    ],
)
def test_a_result_that_is_ambiguous_or_not_the_answer_is_a_misfit(answer):
    with pytest.raises(MisfitError):
        value_in(answer, VERDICT)


def test_a_plain_value_may_be_fenced():
    assert value_in("It is:\n```json\n42\n```", {"type": "integer"}) == 42
