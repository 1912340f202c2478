"""The `[gateway]` table."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator

from fanfold.core.channel import DEFAULT_ACCOUNT
from fanfold.core.options import Amount, OptionError, Positive, Text
from fanfold.gateway.keys import GivenPeer, Id, Ids, Keys, Name, QueueMode, Word
from fanfold.gateway.schedules.config import ScheduleList
from fanfold.gateway.schedules.times import Interval, Zone
from fanfold.roles import DEFAULT_ROLE

ANY = "*"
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

    def hears(self, sender: str) -> bool:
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
    schedules: ScheduleList = ()

    def under(self, options: Mapping[str, Any]) -> Self:
        """A run's limit is also the day's, unless the day has its own. Or each message would renew it."""
        twins = {"default_agent": "role", "daily_budget": "budget", "daily_tokens": "max_tokens"}
        unset = {own: key for own, key in twins.items() if own not in self.model_fields_set}
        given = {own: options[key] for own, key in unset.items() if key in options}
        zoned = (
            each.model_copy(update={"timezone": each.timezone or self.timezone}) for each in self.schedules
        )
        return self.model_copy(update={**given, "schedules": tuple(zoned)})
