"""How many changes to check together, and how long to wait for them. It has no I/O and no clock."""

from collections import deque

MOST_IN_A_BATCH = 256
_FAILURES_REMEMBERED = 4
_OFTEN = 0.3
_BENEFIT_OF_DOUBT = 3
"""Passes that are assumed, so that one early failure does not decide."""
_QUIET, _PATIENCE = 0.5, 8
"""The longest that a batch waits for the next change, and in all, as multiples of a check's time."""


class FailureRate:
    """The share of changes that fail, over the last few failures."""

    def __init__(self) -> None:
        self._passes = deque([0], maxlen=_FAILURES_REMEMBERED + 1)
        """Before each failure, and since the last."""

    def note(self, *, passed: int = 0, failed: int = 0) -> None:
        self._passes[-1] += passed
        self._passes.extend([0] * failed)

    @property
    def seen(self) -> int:
        return sum(self._passes) + len(self._passes) - 1

    @property
    def rate(self) -> float:
        return (len(self._passes) - 1) / (self.seen + _BENEFIT_OF_DOUBT)

    @property
    def is_high(self) -> bool:
        """Whether a batch would cost more checks than one for each change."""
        return self.rate > _OFTEN

    @property
    def batch_size(self) -> int:
        """One that fails about half the time, so that its check tells the most."""
        return max(1, min(int(0.7 / self.rate), MOST_IN_A_BATCH)) if self.rate else MOST_IN_A_BATCH

    def wait(self, arrivals: list[float], now: float, check_seconds: float) -> float:
        """How much longer the changes that came at these times should wait for more.

        They wait for no more than have been seen so far, so a run's first change is checked at once.
        """
        if len(arrivals) >= min(self.batch_size, self.seen):
            return 0
        until = min(max(arrivals) + _QUIET * check_seconds, min(arrivals) + _PATIENCE * check_seconds)
        return max(until - now, 0)
