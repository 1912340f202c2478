"""The public interface is a promise. interface.txt lists it, one fact a line."""

import asyncio
import dataclasses
import inspect
import json
from importlib.metadata import distribution
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

import fanfold
import fanfold.testing
from fanfold.cli import COMMANDS, INSIDE, build
from fanfold.core.settings import Settings
from fanfold.core.values import Merge, RunStatus, Status
from fanfold.gateway.config import Config
from fanfold.gateway.http_message import HttpMessage
from fanfold.mcp import reports, server
from fanfold.store.runs import find_run
from fanfold.web.gateway_routes import GatewayRoutes
from fanfold.web.server import application
from tests.formats.keeping import KEPT, restore
from tests.in_process import command
from tests.running import NATIVE

PINNED = Path(__file__).with_name("interface.txt")


def python():
    for module in (fanfold, fanfold.testing):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))


def _described(name, value):
    if inspect.isfunction(value):
        yield f"{name}{_signature(value)}{' async' * inspect.iscoroutinefunction(value)}"
        return
    yield name
    if not inspect.isclass(value) or not value.__module__.startswith("fanfold"):
        return
    members = {}
    for kind in reversed([kind for kind in value.__mro__ if kind.__module__.startswith("fanfold")]):
        members |= dict.fromkeys(inspect.get_annotations(kind)) | vars(kind)
    generated = dataclasses.is_dataclass(value) or getattr(value, "_is_protocol", False)
    for member, inner in members.items():
        special = member in ("__aenter__", "__enter__", "__await__") or (
            member == "__init__" and not generated
        )
        if special or not member.startswith(("_", "model_")):
            yield from _described(f"{name}.{member}", inner if inspect.isfunction(inner) else None)


def _signature(function):
    """Without annotations, whose text differs between versions of Python."""

    def plain(one):
        simple = one.default is one.empty or isinstance(one.default, str | int | float | tuple | None)
        return one.replace(annotation=one.empty, default=one.default if simple else ...)

    return str(inspect.Signature(map(plain, inspect.signature(function).parameters.values()))).replace(
        "Ellipsis", "..."
    )


def commands():
    for place, app, names in (("", build(), COMMANDS), ("(in an agent) ", build(inside=True), INSIDE)):
        for name in names:
            taken = [one for one in app[name].assemble_argument_collection() if one.name != "*"]
            words = [one.name if one.required else f"[{one.name}]" for one in taken if one.name[0] != "-"]
            yield " ".join([f"{place}{name}", *words])
            for one in taken if not place else ():
                # The run options are listed once, under `run`.
                if one.name[0] == "-" and (name == "run" or not one.keys):
                    yield from (f"{name} {flag}{' VALUE' * (not one.is_flag())}" for flag in one.positives)
            if not place and any(one.keys for one in taken):
                yield f"{name} takes the run options"


def keys():
    tables = {"settings": Settings, "task": fanfold.Task, "gateway": Config, "message": HttpMessage}
    for name, model in tables.items():
        yield from _fields(name, model)


def _fields(name, hint):
    if inspect.isclass(hint) and issubclass(hint, BaseModel):
        for key, field in hint.model_fields.items():
            yield f"{name}.{key}{' required' * field.is_required()}"
            yield from _fields(f"{name}.{key}", field.annotation)
    for inner in get_args(hint):
        yield from _fields(name, inner)


def printed():
    old = json.loads((KEPT[-1] / "reports.json").read_text())
    team, tasks = old["team"]["run"], old["tasks"]["run"]
    Path("fanfold.toml").write_text("[gateway]\nbindings = [{agent = 'own', match = {channel = 'slack'}}]")
    Path(".claude/agents/README.md").write_text("No role.")
    asked = {
        "report": ["show", tasks],
        "ps": ["ps"],
        "roles": ["roles"],
        "roles NAME": ["roles", "judge"],
        "route": ["route", "slack", "direct:u1"],
        "run --dry-run": ["run", "-t", "Anything", "--model", NATIVE, "--dry-run"],
        "plan": ["plan", "Anything", "--model", NATIVE],
    }
    found = {name: set(_paths(json.loads(command(*words, "--json")))) for name, words in asked.items()}
    found["error"] = set(_paths(json.loads(command("show", "nothing", "--json", code=2))))
    found["mcp report"] = set(_paths(reports.bounded(find_run(tasks, Path.cwd()).read())))
    for name in ("run --dry-run", "plan", "mcp report"):
        found[name] -= found["report"]
    yield from (f"{name}: {path}" for name, paths in found.items() for path in paths)
    for run in (team, tasks):
        command("audit", run, "-o", "audit.jsonl")
        for line in map(json.loads, Path("audit.jsonl").read_text().splitlines()):
            shared = ("line", "prev", "event", "hash", "at", "agent", "name")
            yield from (f"audit{'' if key in shared else ' ' + line['event']}: {key}" for key in line)
            yield f"audit: event = {line['event']}"
    for name, words in {"status": RunStatus, "tasks[].status": Status, "tasks[].merge": Merge}.items():
        yield from (f"report: {name} = {word}" for word in get_args(words))


def _paths(value, above=""):
    """Keys that are data, such as those of a task's own value, are left out."""
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{above}[]")
    elif isinstance(value, dict) and above not in (".tasks[].value", ".value.tasks[]", ".counts"):
        for key, item in value.items():
            yield (path := f"{above}.{'*' if above.endswith('.workers') else key}")[1:]
            yield from _paths(item, path)


def mcp():
    for tool in map(server._describe, server._TOOLS):
        yield tool.name
        required = tool.input_schema.get("required", ())
        yield from (
            f"{tool.name} {key}{' required' * (key in required)}" for key in tool.input_schema["properties"]
        )


def http():
    (mount,) = application("", (), None, GatewayRoutes(None, asyncio.Event())).routes
    return (f"{method} {route.path}" for route in mount.routes for method in route.methods - {"HEAD"})


def plugins():
    return (f"{point.group} {point.name}" for point in distribution("fanfold").entry_points)


def test_the_public_interface_is_as_listed(tmp_path, monkeypatch, scripted):
    restore(KEPT[-1], tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    scripted(lambda request: '{"tasks": [{"name": "a", "prompt": "a"}]}')
    parts = (python, commands, keys, printed, mcp, http, plugins)
    now = {f"{part.__name__:9}{line}" for part in parts for line in part()}
    pinned = set(PINNED.read_text().splitlines())
    if now != pinned:
        (proposed := tmp_path / PINNED.name).write_text("".join(f"{line}\n" for line in sorted(now)))
        changes = {"Removed or changed, which breaks users": pinned - now, "Added": now - pinned}
        told = ["\n  ".join([f"{what}:", *sorted(lines)]) for what, lines in changes.items() if lines]
        pytest.fail("\n".join([*told, f"If that is meant: cp {proposed} {PINNED}"]), pytrace=False)
