"""When a schedule fires and what it then reports, as pure functions of its state and the time."""

from dataclasses import dataclass, replace

from fanfold.gateway.config import Schedule
from fanfold.gateway.records import Answer, Thread
from fanfold.gateway.times import cron_after, within

BACKOFF = (30, 60, 300, 900, 3600)
ALERT_AFTER = 3
GRACE = 300
"""Seconds that a firing may be late before it counts as missed."""
REMEMBERED = 1000
"""How many past cron times are kept, so that they do not fire again if the clock is set back."""
QUIET = "HEARTBEAT_OK"


@dataclass(frozen=True, slots=True)
class Firing:
    key: str
    schedule: Schedule
    """A copy from when the firing began, so that later edits do not change its job."""
    deaths: int = 0
    """How often the gateway has died during it. The stored value counts the current try in advance."""


@dataclass(frozen=True, slots=True)
class Notice:
    kind: str
    to: Thread
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """A stored format, as is `Firing`: rename no field."""

    schedule: Schedule | None = None
    """None once it is removed or disabled."""

    due: float = 0
    planned: float = 0
    """When `due` was chosen. An earlier time now means that the clock was set back."""

    retry: bool = False
    """`due` is the end of a backoff, not one of the schedule's own times."""

    served: tuple[float, ...] = ()
    count: int = 0
    failures: int = 0
    firing: Firing | None = None


def after_startup(state: State, schedule: Schedule | None, now: float) -> State:
    """The state under the configuration that the gateway has started with."""
    old = state.schedule
    if schedule is None or not schedule.enabled:
        return replace(state, schedule=None, firing=None)
    if old and old.model_dump() == schedule.model_dump():
        return state
    state = replace(state, schedule=schedule, failures=0)
    if old and old.timing == schedule.timing:
        return state
    return _plan(state, schedule, after=now, anchor=now, now=now)


def at_time(state: State, now: float) -> State:
    """The state at `now`. It holds a new firing if one is to start."""
    schedule = state.schedule
    if schedule is None or state.firing:
        return state
    if now < state.planned:
        state = _set_back(state, schedule, now)
    if schedule.missed == "skip" and now - state.due > GRACE:
        state = _plan(state, schedule, after=now - GRACE, anchor=state.due, now=now)
    if now < state.due:
        return state
    if (opening := _active(schedule, now)) > now:
        return replace(state, due=opening, planned=now, retry=False)
    count, served = state.count + 1, state.served
    if schedule.cron and not state.retry:
        served = (*served, state.due)[-REMEMBERED:]
    return replace(
        state,
        # The time keeps the key unique even if the store was deleted and the count restarted.
        firing=Firing(f"schedule:{schedule.name}:{count}:{now:.0f}", schedule),
        count=count,
        served=served,
        due=state.due if now - state.due <= GRACE else now,  # An interval starts afresh from a missed time.
        planned=now,
    )


def after_firing(state: State, answer: Answer, now: float) -> tuple[State, Notice | None]:
    """The state once its firing has ended, and what to report. Times that passed meanwhile are skipped."""
    firing, schedule = state.firing, state.schedule
    assert firing and schedule
    state = replace(state, firing=None)
    if schedule.model_dump() != firing.schedule.model_dump():
        # The schedule was edited meanwhile: report the result, but count no failure.
        state = _plan(state, schedule, after=now, anchor=now, now=now)
        return state, _notice(firing.schedule, answer, 1, again=False)
    failures = 0 if answer.ok else state.failures + 1
    again, wait = 0 < failures <= schedule.retries, _backoff(failures)
    state = replace(state, failures=failures)
    if again:
        state = replace(state, due=now + wait, planned=now, retry=True)
    else:
        state = _plan(state, schedule, after=now + wait, anchor=min(state.due, now), now=now)
    return state, _notice(schedule, answer, failures, again)


def _plan(state: State, schedule: Schedule, *, after: float, anchor: float, now: float) -> State:
    """Make the schedule's first time after `after` due. An interval is counted from `anchor`."""
    if schedule.cron:
        due = cron_after(schedule.cron, schedule.zone, after)
        while due in state.served:
            due = cron_after(schedule.cron, schedule.zone, due)
    else:
        due = _active(schedule, anchor + ((after - anchor) // schedule.period + 1) * schedule.period)
    return replace(state, due=due, planned=now, retry=False)


def _set_back(state: State, schedule: Schedule, now: float) -> State:
    if state.retry:
        return replace(state, due=now + state.due - state.planned, planned=now)
    return _plan(state, schedule, after=now + _backoff(state.failures), anchor=now, now=now)


def _backoff(failures: int) -> int:
    return BACKOFF[min(failures, len(BACKOFF)) - 1] if failures else 0


def _active(schedule: Schedule, moment: float) -> float:
    return within(schedule.active_hours, schedule.zone, moment) if schedule.active_hours else moment


def _notice(schedule: Schedule, answer: Answer, failures: int, again: bool) -> Notice | None:
    name = f"Schedule {schedule.name}"
    if not answer.ok and failures == ALERT_AFTER:
        return Notice(
            "alert", schedule.alert_thread, f"{name} has failed {failures} times in a row.\n{answer.text}"
        )
    quiet = schedule.heartbeat and _is_quiet(answer.text) if answer.ok else again or failures > ALERT_AFTER
    return None if quiet else Notice("schedule", schedule.thread, f"{name}: {answer.text}")


def _is_quiet(answer: str) -> bool:
    """Markdown around the word is ignored. Any other text may matter, so it is reported."""
    return answer.strip("*_`\"'.! \n").upper() in ("", QUIET)
