"""The `[gateway]` table, with its bindings, channels and schedules. OpenClaw's spellings work too."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from fanfold.core.channel import DEFAULT_ACCOUNT, Address, Peer, PeerKind
from fanfold.core.options import Amount, Count, OptionError, Options, Positive, Text
from fanfold.gateway.records import QueueMode, Thread
from fanfold.gateway.times import Interval, Zone, cron_line, hours
from fanfold.roles import DEFAULT_ROLE

ANY = "*"
HTTP = "http"


def _id(given: object) -> object:
    return str(given) if type(given) is int else given.strip() if isinstance(given, str) else given


def _word(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


Id = Annotated[Text, Field(max_length=256), BeforeValidator(_id)]
Ids = Annotated[tuple[Id, ...], BeforeValidator(lambda one: [one] if isinstance(one, str | int) else one)]
Name = Annotated[Id, AfterValidator(str.lower)]
Word = BeforeValidator(_word)


class Keys(Options):
    """`guild_id` may be written `guildId`."""

    @classmethod
    def _field(cls, key: str) -> str:
        name = super()._field(key)
        return next((field for field in cls.model_fields if field.replace("_", "") == name), name)


class PeerKeys(Keys):
    kind: Annotated[PeerKind, BeforeValidator(lambda kind: "direct" if kind == "dm" else kind), Word]
    id: Id

    @property
    def peer(self) -> Peer:
        return Peer(self.kind, self.id)


GivenPeer = Annotated[PeerKeys, BeforeValidator(PeerKeys.nested)]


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


DmScope = Literal["main", "per-peer", "per-channel-peer", "per-account-channel-peer"]


class Match(Keys):
    channel: Name
    account_id: Name = DEFAULT_ACCOUNT
    peer: GivenPeer | None = None
    guild_id: Id | None = None
    roles: Ids = ()
    team_id: Id | None = None


class Binding(Keys):
    agent: Text
    match: Annotated[Match, BeforeValidator(Match.nested)]

    @classmethod
    def _field(cls, key: str) -> str:
        return "agent" if key == "agentId" else super()._field(key)


class Chat(Keys):
    allow_from: Ids = ()
    account: Name = DEFAULT_ACCOUNT
    api_url: Text | None = None

    def allows(self, sender: str) -> bool:
        return any(allowed in (ANY, sender.lower()) for allowed in map(str.lower, self.allow_from))


def _bindings(given: object) -> object:
    if not isinstance(given, list):
        return given
    found = []
    for number, entry in enumerate(given, 1):
        try:
            found.append(Binding.parse(entry) if isinstance(entry, Mapping) else entry)
        except OptionError as error:
            raise OptionError("bindings", f"Binding {number}: {error.message}") from None
    return found


def _links(given: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    owners: dict[str, str] = {}
    for person, ids in given.items():
        for each in map(str.lower, ids):
            if not all(each.partition(":")):
                raise ValueError("should list each person's ids as CHANNEL:ID")
            if owners.setdefault(each, person) != person:
                raise ValueError(f"gives {each} to both {owners[each]} and {person}")
    return {person: tuple(map(str.lower, ids)) for person, ids in given.items()}


class Config(Keys):
    default_agent: Text = DEFAULT_ROLE
    bindings: Annotated[tuple[Binding, ...], BeforeValidator(_bindings)] = ()
    dm_scope: Annotated[DmScope, Word] = "per-channel-peer"
    identity_links: Annotated[dict[Id, Ids], AfterValidator(_links)] = {}  # noqa: RUF012 (pydantic copies it)
    queue_mode: Annotated[QueueMode, Word] = "followup"
    conversations: Positive = 4
    subagents: Positive = 8
    archive_after: Interval = 3600
    delete_after_run: bool = False
    rate_limit: Positive = 60
    daily_budget: Amount | None = None
    daily_tokens: Positive | None = None
    timezone: Zone = "UTC"
    channels: dict[Name, Annotated[Chat, BeforeValidator(Chat.nested)]] = {}  # noqa: RUF012
    schedules: Annotated[tuple[Schedule, ...], BeforeValidator(parse_schedules)] = ()

    def under(self, options: Mapping[str, Any]) -> Self:
        """Default to the run's role and limits. Limits become daily, or each message would renew them."""
        run_options = {"default_agent": "role", "daily_budget": "budget", "daily_tokens": "max_tokens"}
        unset = {own: key for own, key in run_options.items() if own not in self.model_fields_set}
        given = {own: options[key] for own, key in unset.items() if key in options}
        zoned = (
            each.model_copy(update={"timezone": each.timezone or self.timezone}) for each in self.schedules
        )
        return self.model_copy(update={**given, "schedules": tuple(zoned)})
