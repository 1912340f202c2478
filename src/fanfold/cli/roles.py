import asyncio
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.flags import FileName
from fanfold.cli.output import print_json, say
from fanfold.core.errors import FanfoldError
from fanfold.core.role import Enforcement, Role, limits_of
from fanfold.core.settings import Settings
from fanfold.core.text import listing, one_line
from fanfold.core.values import Json
from fanfold.executor import plugins
from fanfold.executor.role_limits import enforcement, refuses
from fanfold.flows.config import overlay, stated_settings
from fanfold.roles import catalog
from fanfold.roles.search_paths import BUILT_IN
from fanfold.roles.tool_grants import usable_tools


def command(
    name: str | None = None,
    /,
    *,
    roles: Annotated[list[FileName] | None, Parameter(metavar="DIR")] = None,
    agents: Annotated[str | None, Parameter(metavar="JSON")] = None,
    json: bool = False,
) -> None:
    """
    Parameters
    ----------
    name
        A role to show, with how each worker enforces its limits. Default: list them all.
    roles
        Another folder of role files. May be repeated.
    agents
        Roles as JSON, in Claude Code's form.
    json
        Print one JSON object.
    """
    settings = Settings.parse(overlay(stated_settings(Path.cwd()), {"roles": roles, "agents": agents}))
    found = catalog.load(Path.cwd(), settings.roles, settings.agents)
    if name:
        role = found.find(name)
        workers = {worker: _enforcement(worker, role, settings) for worker in plugins.available("worker")}
        if json:
            limits = {worker: list(map(asdict, entries)) for worker, entries in workers.items()}
            print_json({"roles": [_json(role) | {"workers": limits}], "skipped": []})
        else:
            say("\n".join([*_describe(role), *_by_worker(workers)]))
    elif json:
        print_json({"roles": list(map(_json, found.roles)), "skipped": list(map(asdict, found.skipped))})
    else:
        say("\n".join(_list(found)))


def _json(role: Role) -> Json:
    return {
        "name": role.name,
        "path": role.path,
        "tools": usable_tools(role),
        "model": next(iter(role.models), None),
        "warnings": list(role.warnings),
    }


def _list(found: catalog.Catalog) -> Iterator[str]:
    width = min(32, max((len(role.name) for role in found.roles), default=0))
    folder = None
    for role in found.roles:
        if folder != _folder(role):
            folder = _folder(role)
            yield folder
        yield f"  {role.name:{width}}  {one_line(role.description, 100 - width)}".rstrip()
        yield from (f"    ! {warning}" for warning in role.warnings)
    if found.skipped:
        yield "\nSkipped"
    for skipped in found.skipped:
        named = skipped.reason.startswith(skipped.path)
        yield f"  {one_line(skipped.reason if named else f'{skipped.path}: {skipped.reason}', 2000)}"
    yield "\nfanfold roles NAME"


def _folder(role: Role) -> str:
    folder = Path(role.path).parent if role.path else catalog.FLAG
    return "Built in" if folder == BUILT_IN else one_line(str(folder), 2000)


def _describe(role: Role) -> Iterator[str]:
    tools = usable_tools(role)
    facts = {
        "from": role.path or catalog.FLAG,
        "tools": "all" if tools is None else ", ".join(tools) or "none",
        "never": ", ".join(str(rule) for each in role.rights.lists for rule in each.denied),
        "changes": "nothing: it is read-only" if role.read_only else "",
        "model": ", else ".join(role.models),
        "effort": role.effort,
        "max turns": role.max_turns,
        "isolation": role.isolation or (role.own_tree and "a tree of its own"),
        "background": role.background and "yes",
        "servers": listing([server.name for server in role.servers], 20),
    }
    hooks = [("hook", f"{hook.moment} {hook.matcher}".strip() + f": {hook.command}") for hook in role.hooks]
    yield f"{role.name}: {one_line(role.description, 500)}"
    for label, value in [*facts.items(), *hooks, *(("warning", text) for text in role.warnings)]:
        if value:
            yield f"  {label:11}{one_line(str(value), 2000)}"


def _enforcement(name: str, role: Role, settings: Settings) -> list[Enforcement]:
    """No worker is prepared, so this holds for those that are not installed too."""
    if not limits_of(role):
        return []
    options = replace(plugins.worker_options(settings), argument="COMMAND" if name == "acp" else None)
    try:
        worker = plugins.load("worker", name)(options)
    except (FanfoldError, ImportError) as error:
        return [Enforcement(limit, f"the worker does not load: {error}", False) for limit in limits_of(role)]
    try:
        return enforcement(worker, role)
    finally:
        asyncio.run(worker.aclose())


def _by_worker(workers: dict[str, list[Enforcement]]) -> Iterator[str]:
    if not any(workers.values()):
        yield "\nIt sets no limit that a worker has to enforce."
        return
    for worker, entries in workers.items():
        refused = any(map(refuses, entries))
        yield f"\n{worker}{': refuses its tasks' if refused else ''}"
        for entry in entries:
            yield f"  {'✓' if entry.holds else '✗'} {entry.limit:10} {one_line(entry.how, 500)}"
