"""Which agent a message is for, and which session it belongs to. No model is called."""

from dataclasses import dataclass
from urllib.parse import quote

from fanfold.core.channel import Inbound, Peer
from fanfold.gateway.config import ANY, Config, Match

TIERS = (
    "the exact peer",
    "the thread's parent peer",
    "the guild and a role",
    "the guild",
    "the team",
    "the account",
    "the channel",
    "the default agent",
)


@dataclass(frozen=True, slots=True)
class Route:
    agent: str
    session: str
    tier: int
    binding: int | None
    """`binding` and `tier` are counted from 1."""


def route(config: Config, message: Inbound) -> Route:
    """The first tier with a match wins, and within it the first binding."""
    tiers = (tier_of(binding.match, message) for binding in config.bindings)
    matches = [(tier, number) for number, tier in enumerate(tiers, 1) if isinstance(tier, int)]
    tier, number = min(matches) if matches else (len(TIERS), None)
    agent = config.bindings[number - 1].agent if number else config.default_agent
    return Route(agent, key_of(agent, *_scope(config, message)), tier, number)


def tier_of(match: Match, message: Inbound) -> int | str:
    """The tier at which the message matches, or else the first key that it fails."""
    roles = {role.lower() for role in message.roles}
    checks = {
        "channel": _same(match.channel, message.channel),
        "accountId": match.account_id == ANY or _same(match.account_id, message.account),
        "peer": not match.peer
        or any(_same_peer(match.peer.peer, p) for p in (message.peer, message.parent_peer)),
        "guildId": not match.guild_id or _same(match.guild_id, message.guild),
        "roles": not match.roles or any(role.lower() in roles for role in match.roles),
        "teamId": not match.team_id or _same(match.team_id, message.team),
    }
    if differs := next((key for key, same in checks.items() if not same), None):
        return differs
    if match.peer:
        return 1 if _same_peer(match.peer.peer, message.peer) else 2
    if match.guild_id:
        return 3 if match.roles else 4
    if match.team_id:
        return 5
    return 7 if match.account_id == ANY else 6


def key_of(agent: str, *parts: str) -> str:
    """`parts` are escaped already."""
    return ":".join(["agent", escaped(agent), *parts])


def escaped(text: str) -> str:
    """In lower case, and with no colon, so that no id can spell another session's key."""
    return quote(text, safe="@+=!#,", errors="surrogatepass").lower()


def _scope(config: Config, message: Inbound) -> list[str]:
    channel, peer = escaped(message.channel), message.peer
    if peer.kind != "direct":
        thread = ["thread", escaped(message.thread)] if message.thread else []
        return [channel, peer.kind, escaped(peer.id), *thread]
    if config.dm_scope == "main":
        return ["main"]
    within = {
        "per-peer": [],
        "per-channel-peer": [channel],
        "per-account-channel-peer": [channel, escaped(message.account)],
    }
    return [*within[config.dm_scope], "direct", _person(config, channel, escaped(peer.id))]


def _person(config: Config, channel: str, peer: str) -> str:
    for person, ids in config.identity_links.items():
        if any([escaped(part) for part in each.split(":", 1)] == [channel, peer] for each in ids):
            return escaped(person)
    # A stranger whose id happens to be a linked person's name is not that person.
    return f"id:{peer}" if peer in map(escaped, config.identity_links) else peer


def _same(wanted: str, given: str | None) -> bool:
    return given is not None and wanted.lower() == given.lower()


def _same_peer(wanted: Peer, given: Peer | None) -> bool:
    """The kinds `group` and `channel` match each other."""
    return bool(
        given and (wanted.kind == "direct") == (given.kind == "direct") and _same(wanted.id, given.id)
    )
