"""Parsing and evaluating intervals, cron lines, time zones and ranges of hours."""

import re
from datetime import datetime, time
from difflib import get_close_matches
from functools import cache
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, PlainSerializer

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *([a-z]+) *")
_HOURS = re.compile(r"(\d\d?):([0-5]\d) *[-\N{EN DASH}] *(\d\d?):([0-5]\d)")
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def interval(given: object) -> int:
    """`given` in whole seconds."""
    text = str(given).strip().lower()
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ValueError("must be an interval with its units (s, m, h, d or w), such as 90s, 15m or 1h30m")
    total = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if not 1 <= total <= 366 * 86400:
        raise ValueError("must be from 1s to 366d")
    return round(total)


def cron_line(given: str) -> str:
    """`given` as five fields that name some time."""
    fields = _SHORTHANDS.get(given.strip().lower(), given).split()
    if len(fields) != 5:
        raise ValueError("must have five fields (minute, hour, day of month, month, day of week)")
    line = " ".join(fields)
    try:
        next(CronSim(line, datetime(2000, 1, 1)))
    except CronSimError as error:
        raise ValueError(f"has a {str(error).lower()} field") from None
    except ValueError:
        raise ValueError("has a number that is too long") from None
    except StopIteration:
        raise ValueError("names a day that never comes") from None
    return line


def zone_name(given: str) -> str:
    """The IANA name that `given` is in any letter case."""
    wanted = given.strip().lower().replace(" ", "_")
    names = _zones()
    if wanted in names:
        return names[wanted]
    cities = {name.rpartition("/")[2]: name for name in sorted(names)}
    close = get_close_matches(wanted.rpartition("/")[2], cities, n=1, cutoff=0.8)
    example = names[cities[close[0]]] if close else "Europe/Berlin"
    raise ValueError(f"must be an IANA time zone, such as {example!r}")


# Serialised with its unit, since a bare number would be refused when read back.
Interval = Annotated[int, BeforeValidator(interval), PlainSerializer(lambda seconds: f"{seconds}s")]
Zone = Annotated[str, AfterValidator(zone_name)]


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def hours(given: str) -> tuple[time, time]:
    """The start and end of a range such as `09:00-17:30`."""
    if match := _HOURS.fullmatch(given.strip()):
        start, end = (int(match[1]), int(match[2])), (int(match[3]), int(match[4]))
        if start < (24, 0) and end <= (24, 0) and start != end:
            return time(*start), time(end[0] % 24, end[1])
    raise ValueError("must be two different times on the 24-hour clock, such as 09:00-17:30")


def cron_after(line: str, zone: str, moment: float) -> float:
    """The first time of `line` that is later than `moment`."""
    # From within a repeated hour, cronsim may answer with a time in the hour's first pass, which is past.
    times = (each.timestamp() for each in CronSim(line, datetime.fromtimestamp(moment, ZoneInfo(zone))))
    return next(each for each in times if each > moment)


def within(active_hours: str, zone: str, moment: float) -> float:
    """`moment` if it is within the hours, or else the time when they next start."""
    start, end = hours(active_hours)
    while True:
        local = datetime.fromtimestamp(moment, ZoneInfo(zone)).time()
        if (start <= local < end) if start < end else (local >= start or local < end):
            return moment
        moment = cron_after(f"{start.minute} {start.hour} * * *", zone, moment)
