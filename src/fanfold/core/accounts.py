"""What a run knows of each account at a provider, and whether its agents must wait. Folded from events."""

import time
from dataclasses import dataclass, field

from fanfold.core.codes import PAUSES_RUN, Code
from fanfold.core.events import AttemptStarted, Held
from fanfold.core.values import Reason

PLAN_SPENT = Reason(
    Code.QUOTA,
    "The subscription is used up, and more calls would be billed. "
    "To allow that, give a --budget and no --no-extra-usage.",
)


@dataclass(slots=True)
class Account:
    """Whoever pays a provider for some of the run's agents. They meet its limits and outages together."""

    hold: Held | None = None
    answered_at: float = 0
    """When a model last answered one of its agents."""
    asked_at: float = 0
    """A call that began at this time or later has been answered."""
    released_at: float = 0
    last_hold: Held | None = None
    """The one that ended at `released_at`."""
    served: set[str] = field(default_factory=set)
    """The agents that have ever been answered."""
    was_limited: bool = False
    """The provider has told of a limit, so its address is right."""
    failing: dict[str, float] = field(default_factory=dict)
    """The agents whose calls have failed since their last answer, each with the time of the first failure."""

    def held(self, hold: Held) -> None:
        self.hold, self.was_limited = hold, self.was_limited or not is_outage(hold)

    def answered(self, attempt: AttemptStarted, asked_at: float, at: float) -> None:
        self.answered_at, self.asked_at = at, max(self.asked_at, asked_at)
        self.failing.pop(attempt.agent, None)
        self.served.add(attempt.agent)
        # Calls that were under way, and those billed past a plan, are answered while a limit lasts.
        if (hold := self.hold) and (is_outage(hold) or (hold.until and attempt.at >= hold.until)):
            self.hold, self.last_hold, self.released_at = None, hold, at


def is_outage(hold: Held) -> bool:
    return hold.reason.code not in PAUSES_RUN and hold.resets_at is None


def awaited(hold: Held) -> str:
    """What the agents wait for, in words that follow "waiting for"."""
    until = local_time(hold.until or hold.at)
    if is_outage(hold):
        next_try = f"next try at {until}" if (hold.until or 0) > time.time() else "trying now"
        return f"{hold.provider} to answer again; {next_try}"
    return f"{hold.provider}'s limit to reset, until {until}"


def local_time(when: float) -> str:
    """With the date unless it is within half a day."""
    near = abs(when - time.time()) < 12 * 3600
    return time.strftime("%H:%M" if near else "%b %d %H:%M", time.localtime(when))
