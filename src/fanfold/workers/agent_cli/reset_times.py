"""Finding when a limit resets in an agent CLI's words."""

import re
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

_LEAD = r"(?:resets?|(?:try again|retry)|available again)"
_EPOCH = re.compile(r"(?:limit reached\||resets_?at\W{1,4})(\d{10})(?!\d)", re.IGNORECASE)
_ISO = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:T| at | )(\d\d:\d\d(?::\d\d)?)(?:\.\d+)? ?(Z|UTC|[+-]\d\d:?\d\d)?", re.IGNORECASE
)
_ISO_LEAD = re.compile(rf"(?:{_LEAD}|regain access)(?: at| on| after)?:? (?=\d{{4}}-)", re.IGNORECASE)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = re.compile(
    rf"{_LEAD}(?: at| on)? (?:(?P<month>{'|'.join(_MONTHS)})[a-z]* (?P<day>\d\d?)(?:st|nd|rd|th)?,?"
    r"(?: (?P<year>\d{4}),?)?(?: at)? )?(?P<hour>\d\d?)(?=:\d\d|\s?[ap]m)(?::(?P<minute>\d\d))?"
    r"\s?(?P<half>[ap]m)?(?: \((?P<zone>[\w/+-]{1,60})\)| (?P<utc>UTC|GMT)(?![+-]))?",
    re.IGNORECASE,
)
_PART = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(ms|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)(?![a-z])",
    re.IGNORECASE,
)
_DURATION = re.compile(rf"{_LEAD} (?:in|after) ((?:{_PART.pattern},? ?(?:and )?){{1,4}})", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_JUST_PAST = timedelta(hours=1)
"""Times are shown cut to the minute or the hour, so one that has only just passed is not tomorrow's."""


def reset_time(words: str, now: float) -> float | None:
    """In seconds since the epoch. A time with no zone is local."""
    if found := _EPOCH.search(words):
        return float(found[1])
    if found := _DURATION.search(words):
        parts = _PART.findall(found[1].lower())
        return now + sum(float(count) * _SECONDS.get(unit, _SECONDS[unit[0]]) for count, unit in parts)
    with suppress(ValueError, OverflowError):
        if (lead := _ISO_LEAD.search(words)) and (found := _ISO.match(words, lead.end())):
            zone = (found[3] or "").upper().replace("UTC", "Z")
            return datetime.fromisoformat(f"{found[1]}T{found[2]}{zone}").timestamp()
        if found := _CLOCK.search(words):
            return _next(found, now).timestamp()
    return None


def _next(found: re.Match[str], now: float) -> datetime:
    today, hour = datetime.fromtimestamp(now, _zone(found["zone"] or found["utc"])), int(found["hour"])
    if half := found["half"]:
        hour = hour % 12 + (12 if half.lower() == "pm" else 0)
    at = today.replace(hour=hour, minute=int(found["minute"] or 0), second=0, microsecond=0)
    if not found["month"]:
        days = (at + timedelta(days=count) for count in (-1, 0, 1))
        return next(day for day in days if day > today - _JUST_PAST)
    month, day = _MONTHS.index(found["month"].lower()) + 1, int(found["day"])
    year = int(found["year"] or today.year + (month < today.month - 1))
    return at.replace(year=year, month=month, day=day)


def _zone(name: str | None) -> tzinfo | None:
    """A CLI names this machine's own zone, so local time stands in for one that is not known."""
    with suppress(LookupError, ValueError, OSError):
        return ZoneInfo(name) if name else None
    return None
