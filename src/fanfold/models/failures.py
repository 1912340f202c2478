"""Classifying a provider's errors, from an HTTP status or an error event in a stream."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

from fanfold.core.model import ModelError
from fanfold.core.text import one_line

# An exhausted quota comes as 400 or 429, and a full context as 400 or 500, so the text decides.
_QUOTA = re.compile(
    r"insufficient_quota|billing_(error|hard_limit|not_active)|credit.balance|spend.limit|usage.limit"
)
_OVERFLOW = re.compile(r"context.(length|window|size|limit)|prompt is too long|request_too_large")
# Inside a stream there is no status, only the name of the error.
_STATUS_BY_NAME = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "server_error": 500,
}
_OUR_FAULT = re.compile(r"invalid_|not_found|_policy|_mismatch")


def failure(body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for a response body or a stream's error event, in the provider's own words."""
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    error = body if isinstance(body, dict) else {"message": body}
    words = one_line(str(error.get("message") or error.get("detail") or body or "no reason given"), 1000)
    names = [str(error.get("code")), str(error.get("type"))]
    effective_status = status or _status(names)
    code = _code(effective_status, " ".join([*names, words]).lower())
    message = (
        (f"HTTP {status}: " if status else "") + words + ("" if words.endswith((".", "!", "?")) else ".")
    )
    failed = ModelError(code, message, _retry_after(headers or {}))
    failed.overloaded = effective_status in (503, 529)
    return failed


def _status(names: list[str]) -> int:
    for name in names:
        if re.fullmatch(r"[45]\d\d", name):
            return int(name)
        if name in _STATUS_BY_NAME:
            return _STATUS_BY_NAME[name]
    return 400 if _OUR_FAULT.search(" ".join(names)) else 500


def _code(status: int, words: str) -> str:
    if status == 402 or _QUOTA.search(words):
        return "quota"
    if status in (401, 403):
        return "credentials"
    if status == 429:
        return "rate_limited"
    if status == 413 or _OVERFLOW.search(words):
        return "context_overflow"
    return "unavailable" if status in (408, 409) or status >= 500 else "bad_request"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time(), 0)
    return None
