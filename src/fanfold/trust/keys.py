"""Which values of each settings key and task key widen rights. Every key has a rule."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fanfold.core.names import slug
from fanfold.core.role import LADDER
from fanfold.core.settings import Settings
from fanfold.core.task import Task
from fanfold.roles import catalog
from fanfold.roles.inheritance import stronger
from fanfold.roles.provenance import is_projects
from fanfold.trust.record import UNCONFINED, Request, digest_of, shown
from fanfold.trust.roles import role_requests
from fanfold.trust.user_baseline import Baseline, is_unconfined

_PROGRAM = re.compile(r"\b(?:acp|python):")


@dataclass(frozen=True, slots=True)
class Given:
    """One key of one of the project's files."""

    file: Path
    key: str
    value: Any
    baseline: Baseline
    within: str = ""
    """The task or table that it is in, with a closing dot."""
    task: Task | None = None

    @property
    def own(self) -> Any:
        """The user's value for this key, or None if they set none."""
        own = self.baseline.own
        return getattr(own, self.key) if self.key in own.model_fields_set else None

    def request(self, effect: str, value: object = None, **more: Any) -> Request:
        text = shown(self.value if value is None else value)
        return Request(str(self.file), self.within + self.key, text, effect, **more)


Rule = Callable[[Given], Iterable[Request]]


def harmless(given: Given) -> Iterable[Request]:
    return ()


def nested(given: Given, table: BaseModel, rules: Mapping[str, Rule]) -> Iterator[Request]:
    """The requests of each key that `table` sets."""
    for key in sorted(table.model_fields_set):
        yield from rules[key](replace(given, key=key, value=getattr(table, key)))


def _all(*rules: Rule) -> Rule:
    return lambda given: (request for rule in rules for request in rule(given))


def always(effect: str) -> Rule:
    return lambda given: [given.request(effect)]


def ceiling(given: Given, own: float | None = None) -> Iterator[Request]:
    """A limit that the user has set may only be lowered. A built-in default may be raised."""
    own = given.own if own is None else own
    if own is not None and given.value > own:
        yield given.request(f"lifts your limit of {own:,.12g}", amount=given.value)


def _pinned(given: Given) -> Iterator[Request]:
    """Values that cannot be ranked: any other than the user's may be weaker."""
    if given.own:
        yield given.request("replaces your own setting")


def _only_on(given: Given) -> Iterator[Request]:
    if given.own and not given.value:
        yield given.request("turns off your own setting")


def _only_off(given: Given) -> Iterator[Request]:
    if given.own is False and given.value:
        yield given.request("turns on what you turned off")


def _entries(effect: str) -> Rule:
    return lambda given: (given.request(effect, one) for one in given.value if one not in (given.own or ()))


def _paths(effect: str) -> Rule:
    def rule(given: Given) -> Iterator[Request]:
        own = [given.baseline.resolved(path) for path in given.own or ()]
        for path in map(given.baseline.resolved, given.value):
            if not any(map(path.is_relative_to, own)):
                yield given.request(
                    effect, str(path), implied_by=tuple(shown(str(up)) for up in path.parents)
                )

    return rule


def _sandboxed_command(given: Given) -> Iterator[Request]:
    yield given.request(UNCONFINED, needed=given.baseline.unconfined)


def _host_command(given: Given) -> Iterator[Request]:
    """A command that runs on the host. Trust in it covers the contents of the project files it names."""
    words: list[str] = []
    with suppress(ValueError):
        words = list(shlex.shlex(_PROGRAM.sub("", given.value), posix=True, punctuation_chars=True))
        words += shlex.split(_PROGRAM.sub("", given.value))
    scripts = []
    for word in dict.fromkeys(words):
        with suppress(OSError):
            path = given.baseline.resolved(word)
            if path.is_relative_to(given.baseline.project) and path.is_file():
                scripts.append(digest_of(path.read_bytes()))
    yield given.request("starts a program of the project's choosing", content=digest_of(scripts))


def _worker(given: Given) -> Iterator[Request]:
    if ":" in given.value and given.value != given.baseline.own.worker:
        yield from _host_command(given)


def _worker_or_model(given: Given) -> Iterator[Request]:
    if _PROGRAM.match(given.value):
        yield from _worker(given)


def _arguments(given: Given) -> Iterator[Request]:
    """A workflow may do anything with an argument, such as start it as a worker."""
    for name, value in given.value.items():
        if value != (given.own or {}).get(name):
            yield replace(given, key=f"arg.{name}", value=value).request("goes to a workflow, unconfined")


def _isolation(given: Given) -> Iterator[Request]:
    from fanfold.executor.plugins import available

    level, floor = given.value, given.baseline.own.isolation
    if stronger(floor, level) == level:
        return
    effect = UNCONFINED if is_unconfined(level) else f"may confine less than {floor or 'the sandbox'}"
    if level in LADDER:
        yield given.request(effect, amount=-LADDER.index(level))
    elif level in available("isolation"):  # The run reports an unknown name later.
        yield given.request(effect)


def _guest_file(given: Given) -> Iterator[Request]:
    path = given.baseline.resolved(given.value)
    with suppress(OSError):
        if path.is_file() and not path.is_relative_to(given.baseline.project):
            yield given.request("gives agents a file from outside the project", str(path))


def role(given: Given) -> Iterator[Request]:
    if (own := given.baseline.own.role) and slug(given.value) != slug(own):
        yield given.request(f"leaves the limits of your role {own}")
    elif given.baseline.is_unconfined_role(given.value):
        yield given.request(UNCONFINED)


def _role_folders(given: Given) -> Iterator[Request]:
    """The roles in a folder that is the project's own are vetted one by one, with all others."""
    baseline = given.baseline
    for path in map(baseline.resolved, given.value):
        if not path.is_relative_to(baseline.project) or (
            path.is_dir() and not is_projects(path, baseline.folder)
        ):
            yield given.request("takes roles from a folder that the project does not track", str(path))


def _inline_roles(given: Given) -> Iterable[Request]:
    found = catalog.load(given.baseline.folder, given.baseline.run.roles, given.value)
    requests = role_requests(found, given.baseline, inline=given.file)
    return (replace(each, key=f"agents.{each.key}") for each in requests if each.file == str(given.file))


def _routes(given: Given) -> Iterator[Request]:
    if any(route.role for route in given.own or ()):
        yield given.request("replaces the rules that choose your roles", [r.given() for r in given.value])
    for route in given.value:
        yield from nested(replace(given, within="routes."), route, ROUTE)


def _lanes(given: Given) -> Iterator[Request]:
    """The project's table replaces the user's whole."""
    for lane, limit in (given.own or {}).items():
        if lane in given.value:
            yield from ceiling(replace(given, key=f"lanes.{lane}", value=given.value[lane]), limit)
        else:
            dropped = replace(given, key=f"lanes.{lane}")
            yield dropped.request(f"drops your limit of {limit}", "none", amount=float("inf"))


def _labels(given: Given) -> Iterator[Request]:
    if not set(given.own or ()) <= set(given.value):
        yield given.request("lets work go to nodes that lack your labels")


ROUTE: Mapping[str, Rule] = {"when": harmless, "model": harmless, "worker": _worker, "role": role}

SETTINGS: Mapping[str, Rule] = {
    **dict.fromkeys(("model", "tiers", "context_window", "base", "results"), harmless),
    **dict.fromkeys(("check", "setup"), _sandboxed_command),
    **dict.fromkeys(("jobs", "budget", "max_tokens", "max_agents", "max_delegated", "max_depth"), ceiling),
    **dict.fromkeys(("max_turns", "timeout", "stall", "max_wait", "retries", "repairs"), ceiling),
    **dict.fromkeys(("memory", "cpus", "cpu_time"), ceiling),
    **dict.fromkeys(("withhold_key", "no_network", "read_only", "gate", "dry_run"), _only_on),
    "no_extra_usage": _only_on,
    **dict.fromkeys(("baseline", "expect_failing", "edits_tests", "include_dirty"), _only_off),
    **dict.fromkeys(("image", "kernel"), _all(_pinned, _guest_file)),
    **dict.fromkeys(("review_with", "arbiter"), _all(_pinned, _worker_or_model)),
    "worker": _worker,
    "fallback": _worker_or_model,
    "arg": _arguments,
    "role": role,
    "roles": _all(_pinned, _role_folders),
    "agents": _all(_pinned, _inline_roles),
    "routes": _routes,
    "review": _pinned,
    "lanes": _lanes,
    "labels": _labels,
    "isolation": _isolation,
    "allow_write": _paths("lets agents and checks write there"),
    "allow_read": _paths("lets agents and checks read there"),
    "env": _entries("gives agents and checks that variable"),
    "allow_fetch": _entries("lets agents fetch from that private host"),
    "searxng": always("sends agents' searches to that server"),
    "cluster": always("sends the work to other machines"),
    "exchange": always("pushes your code to that remote"),
    "alert": _host_command,
    "notify": _host_command,
}


def _task_command(given: Given) -> Iterator[Request]:
    level = given.task.isolation if given.task else None
    if is_unconfined(level) or (not level and given.baseline.unconfined_by_default):
        yield given.request(UNCONFINED)


def _prompt(given: Given) -> Iterator[Request]:
    run, own = given.baseline.run, given.task and given.task.worker
    if "shell" in ([own] if own else [run.worker, *(route.worker for route in run.routes)]):
        yield from _task_command(given)


TASK: Mapping[str, Rule] = {
    **dict.fromkeys(("name", "context", "after", "owns", "model", "land", "schema", "priority"), harmless),
    # A task cannot loosen the run's value for these.
    **dict.fromkeys(("labels", "read_only", "timeout", "max_turns", "retries", "repairs"), harmless),
    **dict.fromkeys(("budget", "max_tokens", "closes", "needs_model"), harmless),
    "branch": always("brings one of your branches into the result"),
    "edits_tests": _only_off,
    "prompt": _prompt,
    "check": _task_command,
    "role": role,
    "worker": _worker,
    "isolation": _isolation,
}


def settings_requests(file: Path, options: Mapping[str, Any], baseline: Baseline) -> Iterator[Request]:
    settings = Settings.parse(options)
    for key in options:
        given = Given(file, key, getattr(settings, key), baseline)
        if given.value != given.own:
            yield from SETTINGS[key](given)


def task_requests(file: Path, tasks: Iterable[Task], baseline: Baseline) -> Iterator[Request]:
    for task in tasks:
        yield from nested(Given(file, "", None, baseline, f"tasks.{task.name}.", task), task, TASK)
