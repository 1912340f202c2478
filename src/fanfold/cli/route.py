from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.output import print_json, say
from fanfold.core.errors import UsageError

_Id = Annotated[str | None, Parameter(metavar="ID")]


def command(
    channel: str,
    peer: str,
    /,
    *,
    account: _Id = None,
    parent_peer: Annotated[str | None, Parameter(metavar="PEER")] = None,
    thread: _Id = None,
    guild: _Id = None,
    roles: Annotated[list[str] | None, Parameter(name="--role", metavar="ID")] = None,
    team: _Id = None,
    json: bool = False,
) -> None:
    """
    Parameters
    ----------
    channel
        Such as slack or discord.
    peer
        direct:ID, group:ID or channel:ID.
    account
        The bot's account. Default: default.
    parent_peer
        For a thread that is a peer of its own, the peer that it is in.
    thread
        For a thread within the peer, its id.
    guild
        The Discord server's id.
    roles
        The id of one of the sender's Discord roles. May be repeated.
    team
        The Slack workspace's id.
    json
        Print it as JSON.
    """
    from fanfold.flows.config import read_gateway, stated_settings
    from fanfold.gateway.config import Config
    from fanfold.gateway.http_message import HttpMessage
    from fanfold.gateway.routing import TIERS, route, tier_of

    config = (read_gateway(Path.cwd(), Config) or Config()).under(stated_settings(Path.cwd()))
    keys = {"account_id": account, "thread_id": thread, "guild_id": guild, "roles": roles, "team_id": team}
    peers = {"peer": _peer(peer), "parent_peer": _peer(parent_peer) if parent_peer else None}
    message = HttpMessage.parse({"channel": channel, "text": "-", **peers, **keys}).inbound()
    found, reasons = route(config, message), []
    for number, binding in enumerate(config.bindings, 1):
        tier = tier_of(binding.match, message)
        wins = "and wins" if number == found.binding else "but another comes first"
        why = f"its {tier} differs" if isinstance(tier, str) else f"matches {TIERS[tier - 1]}, {wins}"
        reasons.append({"binding": number, "agent": binding.agent, "why": why})
    if json:
        chosen = {
            "agent": found.agent,
            "session": found.session,
            "tier": found.tier,
            "binding": found.binding,
        }
        return print_json({**chosen, "bindings": reasons})
    say(f"agent    {found.agent}\nsession  {found.session}")
    say(f"by       tier {found.tier}, {TIERS[found.tier - 1]}")
    for each in reasons:
        say(f"  binding {each['binding']} ({each['agent']}): {each['why']}")
    return None


def _peer(text: str) -> dict[str, str]:
    kind, _, name = text.partition(":")
    if not name:
        raise UsageError("bad_usage", f"Give a peer as direct:ID, group:ID or channel:ID, not {text!r}.")
    return {"kind": kind, "id": name}
