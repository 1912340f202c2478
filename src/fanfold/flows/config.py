"""Run options from the user's config and the project's settings file."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_config_path

from fanfold.core.errors import UsageError
from fanfold.core.events import RunOpened
from fanfold.core.options import OptionError, Options
from fanfold.core.settings import Settings
from fanfold.core.task import Task
from fanfold.core.text import listing
from fanfold.formats.settings_file import read_toml
from fanfold.formats.textfile import TextFile, read_text
from fanfold.store.home import project_of
from fanfold.trust.keys import settings_requests, task_requests
from fanfold.trust.record import Request, Trust
from fanfold.trust.user_baseline import Baseline
from fanfold.workers.selection import implied_worker

_OUR_TABLE = re.compile(
    r"""^[ \t\[]*+["']?tool["']?[ \t]*\.[ \t]*["']?fanfold["']?[ \t]*(?:[\].=]|$)""", re.MULTILINE
)
GATEWAY = "gateway"
T = TypeVar("T", bound=Options)


@dataclass(frozen=True, slots=True)
class _Table:
    file: TextFile
    entries: dict[str, Any]
    start: int = 0

    def key(self, name: str) -> str | None:
        """The key that is `name` in any letter case, as it was typed."""
        return next((key for key in self.entries if key.lower() == name), None)

    def within(self, name: str) -> "_Table":
        key = self.key(name) or name
        start = _key_offset(self.file, key, self.start)
        if not isinstance(self.entries[key], dict):
            raise self.file.fault(self.file.line_at(start), f"{key} is not a table. Start it with [{key}].")
        return _Table(self.file, self.entries[key], start)

    def parsed(self, kind: type[T], but: str = "") -> T:
        try:
            return kind.parse({key: value for key, value in self.entries.items() if key != self.key(but)})
        except OptionError as error:
            line = self.file.line_at(_key_offset(self.file, error.key, self.start))
            raise self.file.fault(line, error.message) from None


@dataclass(frozen=True, slots=True)
class Layer:
    """The options and tasks from one source."""

    options: Mapping[str, Any]
    file: Path | None = None
    """The project's file that they are in. None if they are the user's own."""
    tasks: Sequence[Task] = ()


@dataclass(frozen=True, slots=True)
class Vetted:
    options: dict[str, Any]
    notices: Sequence[str] = ()
    if_unconfined: Sequence[Request] = ()
    """What needs trust only once a task leaves the sandbox."""


def read_settings(folder: Path, flags: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The user's config, the project's settings over it, and `flags` over both. Refuses what lacks trust."""
    return trusted_options(folder, read_layers(folder), flags or {}).options


def stated_settings(folder: Path) -> dict[str, Any]:
    """The user's and the project's settings, trusted or not. Only for commands that start nothing."""
    return overlay(*(layer.options for layer in read_layers(folder)))


def read_layers(folder: Path) -> list[Layer]:
    """The user's config, and then the project's settings if it has any. Nothing is vetted yet."""
    user = user_config_path("fanfold") / "config.toml"
    layers = [Layer(_own_file(user).parsed(Settings, but=GATEWAY).given() if os.path.lexists(user) else {})]
    if table := _project(folder.resolve()):
        layers.append(Layer(table.parsed(Settings, but=GATEWAY).given(), Path(table.file.name)))
    return layers


def trusted_options(
    folder: Path, layers: Sequence[Layer], flags: Mapping[str, Any], earlier: RunOpened | None = None
) -> Vetted:
    """The options of `layers` and `flags` together. Raises `UsageError` if one lacks trust.

    The resume of an `earlier` run is not refused for an option: it keeps the value that the run had.
    """
    options = overlay(*(layer.options for layer in layers), flags)
    if not any(layer.file for layer in layers):
        return Vetted(options)
    if "budget" in options:  # A project's budget is a ceiling. Only the user's is consent to be billed.
        if "budget" not in overlay(*(layer.options for layer in layers if not layer.file), flags):
            options["no_extra_usage"] = True
        elif earlier and earlier.settings.get("no_extra_usage"):
            options.setdefault("no_extra_usage", False)
    trust = Trust(folder, earlier.run if earlier else None)
    if earlier:  # A resume keeps an option that no file has now, such as the isolation or the worker.
        layers = [*layers, Layer({key: kept for key, kept in earlier.settings.items() if key not in options})]
    requests = list(layer_requests(folder, layers, flags))
    lacking, changed = trust.lacking(requests), []
    if earlier:
        before = {**layers[0].options, **earlier.settings}
        by_key = [(each.key.partition(".")[0], each) for each in lacking]
        lacking = [each for key, each in by_key if key not in options]
        for key, file in {key: each.place(trust.project) for key, each in by_key if key in options}.items():
            if options.pop(key) != before.get(key):
                changed.append(f"{key} in {file}")
            if key in before:
                options[key] = before[key]
    trust.require(lacking)
    notice = f"The run keeps what it had for {listing(changed)}. To allow the new value: fanfold trust"
    return Vetted(options, [notice] if changed else [], [each for each in requests if not each.needed])


def baseline_of(folder: Path, layers: Sequence[Layer], flags: Mapping[str, Any]) -> Baseline:
    """The first layer is the user's. Of the flags only `isolation` is a limit that a task could escape."""
    options = overlay(*(layer.options for layer in layers), flags)
    return Baseline(
        folder.resolve(),
        Settings.parse(overlay(layers[0].options, {"isolation": flags.get("isolation")})),
        Settings.parse({key: value for key, value in options.items() if not callable(value)}),
        [task for layer in layers for task in layer.tasks],
    )


def layer_requests(folder: Path, layers: Sequence[Layer], flags: Mapping[str, Any]) -> Iterator[Request]:
    """What the project's files ask for, less what a later layer or a flag overrides."""
    baseline = baseline_of(folder, layers, flags)
    for place, layer in enumerate(layers):
        if not layer.file:
            continue
        later = overlay(*(each.options for each in layers[place + 1 :]), flags)
        kept = overlay(layer.options, later)
        options = {key: value for key, value in layer.options.items() if key in kept and key not in later}
        if arguments := layer.options.get("arg"):
            options["arg"] = {key: arguments[key] for key in arguments if key not in later.get("arg", ())}
        yield from settings_requests(layer.file, options, baseline)
        yield from task_requests(layer.file, layer.tasks, baseline)


def project_file(folder: Path) -> Path | None:
    """The file that holds the project's settings."""
    table = _project(folder.resolve())
    return Path(table.file.name) if table else None


def read_gateway(folder: Path, kind: type[T]) -> T | None:
    """The project's `[gateway]` table."""
    table = _project(folder.resolve())
    return table.within(GATEWAY).parsed(kind) if table and table.key(GATEWAY) else None


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and None counts as unset. Changing the worker drops an earlier layer's model."""
    merged: dict[str, Any] = {}
    for layer in layers:
        given = {key: value for key, value in layer.items() if value is not None}
        worker, lower = implied_worker(given), implied_worker(merged)
        if worker and lower and worker != lower:
            merged.pop("model", None)
        if worker:
            merged.pop("worker", None)
        if "arg" in merged and "arg" in given:
            given["arg"] = merged["arg"] | given["arg"]
        merged |= given
    return merged


def project_folders(folder: Path) -> list[Path]:
    """From `folder` up to the top of its repository."""
    folders = [folder, *folder.parents]
    # Outside a repository nothing marks where the project ends, and a file in /tmp could be anyone's.
    return folders[: folders.index(project_of(folder)) + 1]


def _project(folder: Path) -> _Table | None:
    for place in project_folders(folder):
        if os.path.lexists(place / "fanfold.toml"):
            return _own_file(place / "fanfold.toml")
        if (found := _pyproject(place / "pyproject.toml")) is not None:
            return found
    return None


def _own_file(path: Path) -> _Table:
    file = read_text(str(path))
    return _Table(file, read_toml(file))


def _pyproject(path: Path) -> _Table | None:
    header = None
    try:
        file = read_text(str(path))
        header = _OUR_TABLE.search(file.text)
        tools = read_toml(file).get("tool")
    except UsageError:
        if header:
            raise
        return None
    if not isinstance(tools, dict) or "fanfold" not in tools:
        return None
    start = header.start() if header else _key_offset(file, "fanfold", 0)
    if not isinstance(tools["fanfold"], dict):
        raise file.fault(file.line_at(start), "tool.fanfold is not a table. Start it with [tool.fanfold].")
    return _Table(file, tools["fanfold"], start)


def _key_offset(file: TextFile, key: str, start: int) -> int:
    """Where `key` is first set from `start` on. tomllib keeps no positions."""
    pattern = rf"""^(?:[^#\n]*?[.,{{\[])??[ \t]*+["']?{re.escape(key)}["']?[ \t]*[=.\]]"""
    match = re.compile(pattern, re.MULTILINE).search(file.text, start)
    return match.start() if match else start
