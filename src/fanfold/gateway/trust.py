"""Which values of the `[gateway]` table need trust. Every key has a rule."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fanfold.flows.config import Layer, baseline_of, overlay, project_file, read_layers
from fanfold.flows.trust import task_file_requests
from fanfold.flows.workflow_code import code_of
from fanfold.flows.workflow_lookup import locate, needs_trust
from fanfold.gateway.config import ANY, Config
from fanfold.roles.provenance import is_projects
from fanfold.trust.keys import Given, Rule, always, ceiling, harmless, nested, role
from fanfold.trust.record import Request
from fanfold.trust.user_baseline import Baseline

_NOT_WHAT_OR_HOW_OFTEN = {"name", "enabled", "timezone", "missed"}


def _capped_by(key: str) -> Rule:
    """The rule for a gateway key that replaces the run option `key`: the user's value is its ceiling."""

    def rule(given: Given) -> Iterator[Request]:
        if (own := replace(given, key=key).own) is not None:
            yield from ceiling(given, own)

    return rule


BINDING: Mapping[str, Rule] = {"agent": role, "match": harmless}


def _bindings(given: Given) -> Iterator[Request]:
    for binding in given.value:
        yield from nested(replace(given, within="gateway.bindings."), binding, BINDING)


def _dm_scope(given: Given) -> Iterator[Request]:
    if given.value in ("main", "per-peer"):
        yield given.request("lets different senders share one conversation")


def _identity_links(given: Given) -> Iterator[Request]:
    for person, ids in given.value.items():
        linked = replace(given, key=f"identity_links.{person}")
        yield from (linked.request("lets that sender into this person's conversation", each) for each in ids)


def _senders(given: Given) -> Iterator[Request]:
    for sender in given.value:
        effect = f"lets {'anyone' if sender == ANY else 'that sender'} use your agents"
        yield given.request(effect, sender, implied_by=(ANY,))


CHAT: Mapping[str, Rule] = {
    "account": harmless,
    "api_url": always("sends your tokens to that server"),
    "allow_from": _senders,
}


def _channels(given: Given) -> Iterator[Request]:
    for name, chat in given.value.items():
        yield given.request("signs in with your tokens", name)
        yield from nested(replace(given, within=f"gateway.channels.{name}."), chat, CHAT)


def _schedules(given: Given) -> Iterator[Request]:
    for schedule in (each for each in given.value if each.enabled):
        keys = {key: value for key, value in schedule.given().items() if key not in _NOT_WHAT_OR_HOW_OFTEN}
        yield replace(given, key=f"schedules.{schedule.name}").request("starts agents unattended", keys)
        if schedule.run:
            yield from _scheduled_file(schedule.run, given.baseline)


def _scheduled_file(name: str, baseline: Baseline) -> Iterator[Request]:
    folder = baseline.folder
    if script := locate(name, folder):
        if needs_trust(script, name, folder, by_project=True):
            yield from code_of(script).requests
    elif (folder / name).is_file() and is_projects(folder / name, folder):
        yield from task_file_requests(folder / name, folder, [Layer(baseline.run.given())])


GATEWAY: Mapping[str, Rule] = {
    **dict.fromkeys(("queue_mode", "archive_after", "delete_after_run", "rate_limit", "timezone"), harmless),
    **dict.fromkeys(("conversations", "subagents"), _capped_by("jobs")),
    "daily_budget": _capped_by("budget"),
    "daily_tokens": _capped_by("max_tokens"),
    "default_agent": role,
    "bindings": _bindings,
    "dm_scope": _dm_scope,
    "identity_links": _identity_links,
    "channels": _channels,
    "schedules": _schedules,
}


def gateway_requests(folder: Path, config: Config | None, flags: Mapping[str, Any]) -> Iterator[Request]:
    if not (config and (file := project_file(folder))):
        return
    layers = read_layers(folder)
    # The table wins over the flags of `serve`, so the limits among those count as the user's own.
    limits = {key: flags.get(key) for key in ("jobs", "budget", "max_tokens")}
    baseline = baseline_of(folder, [Layer(overlay(layers[0].options, limits)), *layers[1:]], flags)
    yield from nested(Given(file, "", None, baseline, "gateway."), config, GATEWAY)
