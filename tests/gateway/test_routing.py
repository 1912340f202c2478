import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold import UsageError
from fanfold.flows.config import read_gateway, read_settings
from fanfold.gateway.config import Config
from fanfold.gateway.routing import route
from tests.gateway.talking import inbound
from tests.running import fanfold

# Weakest first, so that the order in the file cannot be what decides.
MATCHES = {
    "channel": {"accountId": "*"},
    "account": {},
    "team": {"teamId": "T1"},
    "guild": {"guildId": 123},
    "role": {"guildId": "123", "roles": ["admin", "ops"]},
    "parent": {"peer": {"kind": "channel", "id": "C1"}},
    "peer": {"peer": {"kind": "group", "id": "T9"}},
}
BINDINGS = [{"agent": agent, "match": {"channel": "discord", **match}} for agent, match in MATCHES.items()]
ALL = {"peer": "channel:T9", "parent": "channel:C1", "guild": "123", "roles": ("ops", "x"), "team": "T1"}


@pytest.mark.parametrize(
    ("tier", "agent", "change"),
    [
        (1, "peer", {}),
        (2, "parent", {"peer": "channel:T8"}),
        (2, "parent", {"peer": "direct:T9"}),
        (3, "role", {"peer": "channel:T8", "parent": None}),
        (4, "guild", {"peer": "channel:T8", "parent": None, "roles": ("x",)}),
        (5, "team", {"peer": "channel:T8", "parent": None, "guild": "124"}),
        (6, "account", {"peer": "channel:T8", "parent": None, "guild": None, "team": None}),
        (7, "channel", {"account": "second"}),
        (8, "fallback", {"channel": "slack"}),
    ],
)
def test_the_first_tier_with_a_match_wins(tier, agent, change):
    config = Config.parse({"default_agent": "fallback", "bindings": BINDINGS})
    found = route(config, inbound(**{"channel": "discord", **ALL, **change}))
    assert (found.tier, found.agent) == (tier, agent)


def test_within_a_tier_the_first_binding_wins_and_every_key_must_match():
    matches = [{"guildId": "1", "teamId": "other"}, {"guildId": "1"}, {"guildId": "1"}]
    bindings = [{"agentId": f"a{n}", "match": {"channel": "Discord", **m}} for n, m in enumerate(matches, 1)]
    found = route(Config.parse({"bindings": bindings}), inbound(channel="discord", guild="1", team="t"))
    assert (found.agent, found.binding) == ("a2", 2)


@pytest.mark.parametrize(
    ("scope", "message", "key"),
    [
        ("main", {}, "main"),
        ("per-peer", {}, "direct:u1"),
        ("per-channel-peer", {}, "slack:direct:u1"),
        (None, {"thread": "1.5"}, "slack:direct:u1"),
        ("per-account-channel-peer", {}, "slack:default:direct:u1"),
        ("per-account-channel-peer", {"account": "Work"}, "slack:work:direct:u1"),
        ("main", {"peer": "channel:C1"}, "slack:channel:c1"),
        ("per-peer", {"peer": "group:G1", "thread": "1.5"}, "slack:group:g1:thread:1.5"),
        ("per-peer", {"peer": "direct:U7"}, "direct:ops"),
        ("per-peer", {"peer": "direct:42", "channel": "discord"}, "direct:ops"),
        ("per-peer", {"peer": "direct:42"}, "direct:42"),
        ("per-peer", {"peer": "direct:ops"}, "direct:id:ops"),
    ],
)
def test_session_keys(scope, message, key):
    config = Config.parse({"dmScope": scope, "identityLinks": {"Ops": ["slack:U7", "discord:42"]}})
    found = route(config, inbound(**{"peer": "direct:U1", **message}))
    assert found.session == f"agent:general-purpose:{key}"


WORDS = ["a", "b", "ops", "direct", "thread", "id", "main", "%3a", ":", "\N{KELVIN SIGN}", "k", " "]
NAMES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("".join)
MESSAGES = st.builds(
    lambda kind, name, **keys: inbound(peer=f"{kind}:{name}", **keys),
    kind=st.sampled_from(["direct", "direct", "group", "channel"]),
    name=NAMES,
    channel=st.sampled_from(["discord", "direct", "discord:direct"]),
    account=st.sampled_from(["default", "direct", "group"]),
    thread=st.none() | NAMES,
    guild=st.sampled_from([None, "123"]),
    roles=st.sampled_from([(), ("ops",)]),
)


@given(st.lists(MESSAGES, min_size=30, max_size=30), st.permutations(BINDINGS))
def test_routing_is_deterministic_and_keeps_people_apart(messages, shuffled):
    for scope in ("per-channel-peer", "per-account-channel-peer", "per-peer"):
        keys = {"dm_scope": scope, "identity_links": {"ops": ["discord:a", "direct:b"]}}
        config, other = (Config.parse({**keys, "bindings": each}) for each in (BINDINGS, shuffled))
        owners = {}
        for message in messages:
            found, peer = route(config, message), message.peer
            assert (found.agent, found.session) == ((again := route(other, message)).agent, again.session)
            who = (message.channel, peer.id)
            if peer.kind != "direct":
                who = (*who, peer.kind, message.thread)
            elif who in (("discord", "a"), ("direct", "b")):
                who = "linked"
            elif scope == "per-peer":
                who = (peer.id,)
            assert owners.setdefault(found.session, who) == who


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[gateway]\n\ndm_scop = 'main'", "fanfold.toml:3.*Did you mean 'dm_scope'"),
        ("[gateway]\nbindings = [{agent = 'a', match = {guildId = 1}}]", "Binding 1.*'channel' is missing"),
        ("[gateway]\nbindings = [{agent = 'a', match = {channel = 'x', guild = 1}}]", "mean 'guild_id'"),
        ("[gateway]\nidentity_links = {a = ['x:1'], b = ['X:1']}", "x:1 to both a and b"),
        ("[gateway]\narchive_after = 60", "with its units"),
        ("[[gateway.schedules]]\nname = 'n'\ncron = '61 * * * *'\nprompt = 'p'", "Schedule 'n'.*minute"),
        ("gateway = true", "not a table"),
    ],
)
def test_a_mistake_in_the_table_is_named(repo, text, said):
    (repo / "fanfold.toml").write_text(text)
    with pytest.raises(UsageError, match=said):
        read_gateway(repo, Config)
    assert read_settings(repo) == {}


def test_route_says_which_binding_matches_and_why(repo):
    (repo / "pyproject.toml").write_text(
        "[tool.fanfold.gateway]\nbindings = [\n"
        "{agent = 'explore', match = {channel = 'discord', accountId = '*'}},\n"
        "{agent = 'reviewer', match = {channel = 'discord', guildId = '123'}},\n"
        "{agent = 'plan', match = {channel = 'discord', guildId = '9'}}]"
    )
    said = json.loads(fanfold("route", "discord", "channel:5", "--guild", 123, "--json").stdout)
    assert (said["agent"], said["session"], said["tier"]) == (
        "reviewer",
        "agent:reviewer:discord:channel:5",
        4,
    )
    assert [each["why"] for each in said["bindings"]] == [
        "matches the channel, but another comes first",
        "matches the guild, and wins",
        "its guildId differs",
    ]
