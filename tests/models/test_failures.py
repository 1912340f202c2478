from email.utils import formatdate
from time import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.models.failures import failure


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (400, {"error": {"message": "Your credit balance is too low"}}, "quota"),
        (402, "Pay up", "quota"),
        (403, {"detail": "Forbidden"}, "credentials"),
        (429, [{"error": {"message": "Too many tokens for your context window tier"}}], "rate_limited"),
        (400, {"message": "This model's maximum context length is 8192 tokens"}, "context_overflow"),
        (500, {"type": "exceed_context_size_error", "message": "Too big"}, "context_overflow"),
        (413, None, "context_overflow"),
        (429, {"error": {"code": "rate_limit_exceeded", "message": "See your usage limits"}}, "rate_limited"),
        (429, {"error": {"code": "rate_limit_exceeded", "message": "Request too large"}}, "context_overflow"),
        (401, "No key has a spend limit", "credentials"),
        (403, {"error": "Your team has no credits yet"}, "quota"),
        (400, {"code": "invalid-argument", "error": "Incorrect API key provided."}, "credentials"),
        (500, {"error": {"type": "invalid_request_error"}}, "bad_request"),
        (501, "", "bad_request"),
        (502, "<p>Your browser does not support frames", "unavailable"),
        (503, "No room for another context window", "unavailable"),
        (529, "", "unavailable"),
        (None, {"error": {"type": "authentication_error"}}, "credentials"),
        (None, {"error": "Something new"}, "unavailable"),
    ],
)
def test_a_failure_is_classified_by_status_and_words(status, body, code):
    assert failure(body, status).code == code


def test_retry_after_is_read_in_each_of_its_forms():
    def read(**headers):
        return failure(
            "", 429, {name.replace("_", "-"): value for name, value in headers.items()}
        ).retry_after

    assert read(retry_after="2", retry_after_ms="1500") == 1.5
    assert read(retry_after=formatdate(time() + 3600, usegmt=True)) == pytest.approx(3600, abs=200)
    assert read(retry_after="-3") == 0
    assert [read(retry_after=odd) for odd in ("soon", "nan", "inf", "")] == [None] * 4


KEYS = st.sampled_from(["error", "message", "code", "type"])


@given(st.recursive(st.none() | st.integers() | st.text(), lambda s: st.lists(s) | st.dictionaries(KEYS, s)))
def test_any_body_gives_one_bounded_line(body):
    message = failure(body, 500).message
    assert len(message) < 1100 and "\n" not in message and "\x1b" not in message
