"""How much people may ask of the gateway: messages a minute, and spend a day."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

from fanfold.core.errors import UsageError
from fanfold.core.state import Tally
from fanfold.core.values import Usage
from fanfold.gateway.config import Config
from fanfold.gateway.store import Store
from fanfold.scheduling.limits import Budget

_MINUTE = 60


class LimitError(UsageError):
    """The message was not taken. It may be sent again in `retry_after` seconds."""

    def __init__(self, code: str, message: str, retry_after: float) -> None:
        super().__init__(code, message)
        self.retry_after = retry_after


class Rate:
    """Each sender may use a minute's share at once, and gets it back evenly."""

    def __init__(self, a_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._gap = _MINUTE / a_minute
        self._clock = clock
        self._rested: OrderedDict[Hashable, float] = OrderedDict()
        """When each will have its whole share again."""

    def wait(self, sender: Hashable) -> float:
        """0, and one message counted, or else the seconds until one would be allowed."""
        now = self._clock()
        while self._rested and next(iter(self._rested.values())) <= now:
            self._rested.popitem(last=False)
        rested = max(self._rested.get(sender, now), now) + self._gap
        if (wait := round(rested - now - _MINUTE, 6)) > 0:
            return wait
        self._rested[sender] = rested
        self._rested.move_to_end(sender)
        return 0


class DailyBudget:
    """The day's spend, over all of the gateway's runs."""

    def __init__(self, store: Store, config: Config, clock: Callable[[], float] = time.time) -> None:
        remedy = f"it starts afresh at midnight ({config.timezone})"
        self._budget = Budget(config.daily_budget, config.daily_tokens, "the gateway", remedy)
        self._store = store
        self._zone = ZoneInfo(config.timezone)
        self._clock = clock
        self._day = date.min
        self._spent = Tally()

    async def load(self) -> None:
        self.add((await self._store.all("spend", Usage)).get(self._now().date().isoformat(), Usage()))

    def today(self) -> tuple[Budget, Tally]:
        if (day := self._now().date()) > self._day:  # A clock that is set back brings no fresh budget.
            self._day, self._spent = day, Tally()
        return self._budget, self._spent

    def add(self, more: Usage) -> None:
        _, spent = self.today()
        spent.replace(Usage(), more)
        if more.tokens or more.cost_usd:
            self._store.put("spend", self._day.isoformat(), Usage(spent.usage.tokens, 0, spent.known_cost))

    def vet(self) -> None:
        budget, spent = self.today()
        if reason := budget.exhausted(spent):
            midnight = datetime.combine(self._day + timedelta(days=1), datetime.min.time(), self._zone)
            said = reason.message
            raise LimitError("budget", f"{said[0].upper()}{said[1:]}.", midnight.timestamp() - self._clock())

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._clock(), self._zone)
