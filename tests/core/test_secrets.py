import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.secrets import Redactor


@pytest.mark.parametrize("secret", ["plain-0123456789", 'a"b\\c-0123456789', "é\n-0123456789"])
def test_a_secret_is_taken_out_of_json_and_of_json_within_it_and_comes_back(secret, monkeypatch):
    monkeypatch.setenv("SOME_PASSWORD", secret)
    record = {"text": secret, "arguments": json.dumps({"command": secret})}
    stored = Redactor().exactly(json.dumps(record))
    assert "0123456789" not in stored + Redactor()(json.dumps(secret, ensure_ascii=False))
    assert json.loads(Redactor().restore(stored)) == record


@pytest.mark.parametrize(
    ("value", "known"), [("hunter2pass", True), ("postgres", False), ("12345678", False), ("abc123", False)]
)
def test_a_short_value_is_a_known_secret_only_if_it_is_no_ordinary_word(value, known, monkeypatch):
    monkeypatch.setenv("DB_PASS", value)
    assert Redactor().found_in(f"a {value} b") == ("DB_PASS" if known else None)


def test_a_urls_password_is_redacted_by_itself_and_its_host_is_not(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://app:hunter2%21pass@database.example.test/app")
    text = Redactor()("hunter2%21pass hunter2!pass database.example.test/app")
    assert "hunter2" not in text and text.endswith(" database.example.test/app")


def test_a_parsed_conversation_gets_back_only_the_secrets_that_its_agent_is_passed(monkeypatch):
    monkeypatch.setenv("A_KEY", "first-0123456789")
    monkeypatch.setenv("B_KEY", "second-0123456789")
    marks = "[redacted:A_KEY] [redacted:B_KEY]"
    assert Redactor().restore(marks, ["A_KEY"]) == "first-0123456789 [redacted:B_KEY]"
    assert Redactor().restore(marks, []) == marks


def test_a_conversation_stored_by_the_first_release_is_restored(monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "plain-0123456789")
    assert Redactor().restore('"[redacted:CACHE_KEY]"') == '"plain-0123456789"'


@given(
    st.lists(
        st.sampled_from(["plain-0123456789", "[redacted:A_KEY]", "[redacted quoted:A_KEY]", "\\", '"', "["])
    )
)
def test_a_mark_that_an_agent_saw_or_wrote_never_turns_into_the_secret(parts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_KEY", "plain-0123456789")
        redact = Redactor()
    stored = redact.exactly(json.dumps("".join(parts)))
    assert "0123456789" not in stored
    assert json.loads(redact.restore(stored)) == "".join(parts)


@given(st.lists(st.integers(0, 60)))
def test_a_secret_is_redacted_wherever_a_stream_is_split(cuts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_TOKEN", "sesame-sesame-open")
        redact = Redactor()
    text, written, held = "sesame-sesame-sesame-open and sesame-sesame-open ses", "", ""
    for begin, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        safe, held = redact.split(held + text[begin:end])
        written += safe
    assert written + held == "sesame-[redacted:MY_TOKEN] and [redacted:MY_TOKEN] ses"


def test_a_secret_that_was_cut_at_either_end_is_redacted(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", secret := "/" + "".join(map(str, range(100, 130))))
    text = f"a {secret[:40]}… b …{secret[-30:]} c"
    assert Redactor()(text) == "a [redacted part:PGPASSWORD]… b …[redacted part:PGPASSWORD] c"
