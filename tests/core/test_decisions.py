import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.names import Namer, ref_part, slug
from fanfold.core.ownership import overlaps, strays
from fanfold.core.secrets import Redactor
from fanfold.core.state import Tally
from fanfold.core.task import Task
from fanfold.core.text import Capture, inert
from fanfold.core.values import Usage


@given(st.text(min_size=1, max_size=200))
def test_any_name_makes_a_valid_ref_that_is_not_private(name):
    part = ref_part(name)
    assert part != "_" and "/" not in part and len(part.encode()) < 250
    assert subprocess.run(["git", "check-ref-format", f"refs/x/{part}"]).returncode == 0


def test_slugs_keep_any_script():
    assert slug("Fix the LOGIN form, please: now", words=5) == "fix-the-login-form-please"
    assert slug("로그인 고치기!") == "로그인-고치기"


@given(st.lists(st.sampled_from(["a", "a-2", "a-3", "a-2-2", "b"])))
def test_names_never_repeat(wanted):
    assert len(set(map(Namer().unique, wanted))) == len(wanted)


@given(st.lists(st.binary(max_size=30)), st.integers(2, 40))
def test_a_capture_holds_the_start_and_the_end(chunks, limit):
    capture, whole = Capture(limit), bytes(byte % 128 for byte in b"".join(chunks)).decode()
    for chunk in chunks:
        capture.write(bytes(byte % 128 for byte in chunk))
    if len(whole) <= limit:
        assert capture.text() == whole
    else:
        assert capture.text().startswith(whole[: limit // 2]) and capture.text().endswith(
            whole[-(limit // 2) :]
        )
        assert f"{len(whole) - limit} bytes cut" in capture.text()


@given(st.text(st.sampled_from("\x1b[]0;m\x07\x9b\r\x08a\n")))
def test_inert_text_holds_no_control_character(text):
    assert set(inert(text)) <= set("[]0;ma\n")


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


usages = st.builds(Usage, st.integers(0, 9), st.integers(0, 9), st.none() | st.integers(0, 9).map(float))


@given(st.lists(st.tuples(st.integers(0, 3), usages)))
def test_the_running_total_is_the_sum_of_the_latest_reports(reports):
    tally, latest = Tally(), {}
    for attempt, usage in reports:
        tally.replace(latest.get(attempt, Usage()), usage)
        latest[attempt] = usage
    assert tally.usage == sum(latest.values(), Usage())
    assert tally.usage.cost_usd is None or not any(usage.unpriced for usage in latest.values())


def test_overlapping_claims_warn_unless_the_tasks_are_ordered():
    claims = {"a": ("db/**",), "b": ("db/orders.py",), "c": ("docs",), "d": ("db",), "e": ("dbx/*.py",)}
    tasks = [
        Task(prompt="x", name=name, owns=owns, after=("b", "a") * (name == "d"))
        for name, owns in claims.items()
    ]
    assert list(overlaps(tasks)) == [("a", "b", "db/orders.py")]
    assert strays(["docs/", "src/**/*.py"], ["docs/a.md", "src/a.py", "src/b/c.py", "src/a.txt"]) == [
        "src/a.txt"
    ]


def test_a_secret_that_was_cut_at_either_end_is_redacted(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", secret := "/" + "".join(map(str, range(100, 130))))
    text = f"a {secret[:40]}… b …{secret[-30:]} c"
    assert Redactor()(text) == "a [redacted part:PGPASSWORD]… b …[redacted part:PGPASSWORD] c"
