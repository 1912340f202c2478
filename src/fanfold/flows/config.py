"""Run options from the user's config and the project's settings file."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_config_path

from fanfold.core.errors import UsageError
from fanfold.core.options import OptionError, Options
from fanfold.core.settings import Settings
from fanfold.core.tables import read_toml
from fanfold.core.textfile import TextFile, read_text
from fanfold.models import is_native
from fanfold.store.home import project_of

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
        """As it was typed."""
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


def read_settings(folder: Path) -> dict[str, Any]:
    """The options that the user's config and the project around `folder` set; the project wins."""
    user = user_config_path("fanfold") / "config.toml"
    tables = [_own_file(user) if os.path.lexists(user) else None, _project(folder.resolve())]
    return overlay(*(table.parsed(Settings, but=GATEWAY).given() for table in tables if table))


def read_gateway(folder: Path, kind: type[T]) -> T | None:
    """The project's `[gateway]` table."""
    table = _project(folder.resolve())
    return table.within(GATEWAY).parsed(kind) if table and table.key(GATEWAY) else None


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and None is not given. A model is dropped with the worker that it was meant for."""
    merged: dict[str, Any] = {}
    for layer in layers:
        given = {key: value for key, value in layer.items() if value is not None}
        worker, lower = _worker(given), _worker(merged)
        if worker and lower and worker != lower:
            merged.pop("model", None)
        if worker:
            merged.pop("worker", None)
        merged |= given | (
            {"arg": merged["arg"] | given["arg"]} if "arg" in merged and "arg" in given else {}
        )
    return merged


def _worker(layer: Mapping[str, Any]) -> str | None:
    """The worker that `layer` selects, by name or by its model."""
    return layer.get("worker") or ("native" if "model" in layer and is_native(layer["model"]) else None)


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
