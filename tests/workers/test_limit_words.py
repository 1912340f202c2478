"""What agent CLIs say of a limit or an outage, and when it ends."""

import time
from datetime import UTC, datetime

import pytest

from fanfold.workers.agent_cli.events import failure_code
from fanfold.workers.agent_cli.reset_times import reset_time

NOW = datetime(2026, 12, 31, 20, 10, 30, tzinfo=UTC).timestamp()
VERTEX = "429 Quota exceeded for aiplatform.googleapis.com/input_tokens_per_minute_per_base_model"


@pytest.fixture
def in_new_york():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("words", "code", "resets"),
    [
        ("You've hit your 5-hour limit · resets 11pm (Europe/Paris)", "quota", "2026-12-31T22:00"),
        ("You've hit your session limit · resets 12:30am (UTC)", "quota", "2027-01-01T00:30"),
        ("5-hour limit reached ∙ resets 1pm", "quota", "2027-01-01T18:00"),
        ("You've hit your weekly limit · resets Jan 3, 9am (Mars/Olympus)", "quota", "2027-01-03T14:00"),
        ("You've hit your usage limit. Try again at 3:10 PM.", "quota", "2026-12-31T20:10"),
        ("Your usage limit: try again at Jan 2nd, 2027 12:05 PM.", "quota", "2027-01-02T17:05"),
        ("Your usage limit: try again in 1 day 2 hours 3 minutes.", "quota", "2027-01-01T22:13:30"),
        ("Your quota will reset after 2h3m4s.", "quota", "2026-12-31T22:13:34"),
        ("API usage limits. You will regain access on 2027-02-01 at 00:00 UTC.", "quota", "2027-02-01T00:00"),
        ("Claude AI usage limit reached|1798761600", "quota", "2027-01-01T00:00"),
        ("You've hit your limit · resets Feb 31, 77:00", "quota", None),
        ("You're out of usage credits", "quota", None),
        ("You're out of extra usage", "quota", None),
        ("You've hit your org's monthly spend limit", "quota", None),
        ("Your usage allocation has been disabled by your admin", "quota", None),
        ("Your workspace is out of credits.", "quota", None),
        ("You hit your spend cap.", "quota", None),
        (VERTEX, "rate_limited", None),
        ("Rate limit reached. Try again in 1.5s.", "rate_limited", "2026-12-31T20:10:31.5"),
        ("Reconnecting... 2/5 (workspace routing discovery failed)", "unavailable", None),
        ("API Error: Unable to connect to API (ECONNREFUSED)", "unavailable", None),
        ("Reconnecting... 1/5 (unexpected status 404 Not Found)", None, None),
    ],
)
def test_the_code_and_the_reset(words, code, resets, in_new_york):
    expected = resets and datetime.fromisoformat(f"{resets}Z").timestamp()
    assert (failure_code(words), reset_time(words, NOW)) == (code, expected)
