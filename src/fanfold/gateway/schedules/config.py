"""The entries of `[gateway] schedules`."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from fanfold.core.channel import DEFAULT_ACCOUNT, Address, Peer
from fanfold.core.options import Count, OptionError, Text
from fanfold.gateway.keys import GivenPeer, Id, Keys, Name, Word
from fanfold.gateway.records import Thread
from fanfold.gateway.schedules.times import Interval, Zone, cron_line, hours

HTTP = "http"


def _checked_hours(given: str) -> str:
    hours(given)
    return given


class Destination(Keys):
    channel: Name
    peer: GivenPeer
    account_id: Name = DEFAULT_ACCOUNT
    thread_id: Id | None = None

    @property
    def thread(self) -> Thread:
        address = Address(
            channel=self.channel, peer=self.peer.peer, account=self.account_id, thread=self.thread_id
        )
        return Thread(address, chat=self.channel != HTTP)


class Schedule(Keys):
    name: Text
    enabled: bool = True

    cron: Annotated[str, AfterValidator(cron_line)] | None = None
    every: Interval | None = None
    heartbeat: Interval | None = None
    timezone: Zone | None = None
    active_hours: Annotated[str, AfterValidator(_checked_hours)] | None = None
    missed: Annotated[Literal["once", "skip"], Word] = "once"
    retries: Count = 0

    prompt: Text | None = None
    agent: Text | None = None
    run: Text | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)

    to: Annotated[Destination, BeforeValidator(Destination.nested)] | None = None
    alert: Annotated[Destination, BeforeValidator(Destination.nested)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if [self.cron, self.every, self.heartbeat].count(None) != 2:
            raise ValueError("Give exactly one of 'cron', 'every' and 'heartbeat'.")
        if (self.prompt is None) == (self.run is None):
            raise ValueError("Give exactly one of 'prompt' and 'run'.")
        if self.run and (self.heartbeat or self.agent):
            raise ValueError(f"{'heartbeat' if self.heartbeat else 'agent'!r} goes with 'prompt', not 'run'.")
        if self.args and self.prompt:
            raise ValueError("'args' goes with 'run', not 'prompt'.")
        if self.cron and self.active_hours:
            raise ValueError("'active_hours' does not go with 'cron'. Put the hours in the cron line.")
        return self

    @property
    def period(self) -> int:
        """The seconds between the firings of an interval or a heartbeat."""
        return self.every or self.heartbeat or 0

    @property
    def zone(self) -> str:
        return self.timezone or "UTC"

    @property
    def thread(self) -> Thread:
        return self.to.thread if self.to else Thread(Address(channel=HTTP, peer=Peer("channel", self.name)))

    @property
    def alert_thread(self) -> Thread:
        return self.alert.thread if self.alert else self.thread

    @property
    def timing(self) -> tuple[object, ...]:
        return self.cron, self.period, self.zone, self.active_hours


def parse_schedules(given: object) -> tuple[Schedule, ...]:
    """Raises `OptionError` with the name of the schedule that is wrong."""
    if not isinstance(given, list | tuple) or not all(isinstance(one, Mapping | Schedule) for one in given):
        raise OptionError("schedules", "'schedules' must be a list of tables: [[gateway.schedules]].")
    found: dict[str, Schedule] = {}
    for number, entry in enumerate(given, 1):
        try:
            schedule = entry if isinstance(entry, Schedule) else Schedule.parse(entry)
        except OptionError as error:
            raise OptionError("schedules", f"Schedule {entry.get('name', number)!r}: {error}") from None
        if found.setdefault(schedule.name.lower(), schedule) is not schedule:
            raise OptionError("schedules", f"Two schedules are named {schedule.name!r}.")
    return tuple(found.values())


ScheduleList = Annotated[tuple[Schedule, ...], BeforeValidator(parse_schedules)]
"""The type of the `schedules` key."""
