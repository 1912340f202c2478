"""Making a borrowed Python environment hold what a change's manifests describe. It all blocks."""

import re
import shlex
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fanfold.formats.settings_file import read_toml
from fanfold.formats.textfile import FileError, TextFile, decode
from fanfold.workspace.builds import Step
from fanfold.workspace.python import Environment, normalised

_LIST = re.compile(r"(?:.*/)?(?:[^/]*requirements[^/]*|requirements/[^/]+)\.txt")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(?=\s*(?:$|[\[<>=!~;@(\\]))")
_SYNCS = {"uv.lock": "uv sync --frozen --inexact --active", "poetry.lock": "poetry install"}
_PACKAGING = ("name", "version", "scripts", "gui-scripts", "entry-points", "dynamic")
_BACKENDS = ("setuptools", "flit", "poetry", "maturin", "scikit-build")

Read = Callable[[str], bytes | None]


def steps(
    environment: Environment,
    checkout: Path,
    changed: Collection[str],
    read: Read,
    pip: Callable[[str], str | None],
) -> Iterator[Step]:
    """The commands that update `environment` for a commit. `read` gives its `changed` files."""
    installed = {
        "/".join(package.source.relative_to(checkout).parts): package
        for package in environment.packages
        if package.source.is_relative_to(checkout)
    }
    for path in sorted(changed):
        folder, _, name = path.rpartition("/")
        beside = environment.prefix.parent == checkout / folder
        is_project = folder in installed or beside or not folder
        if name in _SYNCS and is_project and shutil.which(_SYNCS[name].split()[0]):
            yield Step(folder, _SYNCS[name]) if beside else Step(folder, f"{pip('install')} --editable .")
            continue
        if not (
            _LIST.fullmatch(path) or (is_project and name in ("pyproject.toml", "setup.py", "setup.cfg"))
        ):
            continue
        own = checkout / path
        old, new = (_decoded(own.read_bytes() if own.is_file() else None), _decoded(read(path)))
        before, after = _groups(name, old), _groups(name, new)
        used = [group for group in {*before, *after} if _is_used(group, before.get(group), environment)]
        if _LIST.fullmatch(path) and not (used and (before[""] or beside)):
            continue
        wanted = sorted({line for group in used for line in after.get(group, ())})
        dropped = _names(line for group in used for line in before.get(group, ()))
        package = installed.get(folder)
        repackaged = package and _packaging(name, old) != _packaging(name, new)
        if package and repackaged:  # Use the installed metadata, since a `setup.py` cannot be parsed.
            mentioned = normalised(new)
            dropped |= {
                one for one in _names(package.requires) if one in normalised(old) and one not in mentioned
            }
        dropped = (dropped - _names(wanted)) & environment.names
        if dropped and (uninstall := pip("uninstall")):
            yield Step(folder, f"{uninstall} {shlex.join(sorted(dropped))}")
        if package and repackaged:
            yield package.install_step(folder, str(pip("install")))
        if wanted and any(before.get(group) != after.get(group) for group in used):
            what = ["-r", name] if _LIST.fullmatch(path) else wanted
            yield Step(folder, f"{pip('install')} {shlex.join(what)}")


def _decoded(data: bytes | None) -> str:
    return (decode(data or b"") or "").lstrip("\ufeff")


def _names(lines: Iterable[str]) -> set[str]:
    return {normalised(found[0]) for line in lines if (found := _NAME.match(line))}


def _is_used(group: str, before: list[str] | None, environment: Environment) -> bool:
    """Whether the user seems to have installed this group: usually the tests' is, and the docs' is not."""
    names = _names(line for line in before or () if ";" not in line)
    if group == "dependencies" or not names:
        return group in ("", "dependencies", "dev", "test", "tests")
    return len(names & environment.names) * 2 > len(names)


def _toml(text: str) -> dict[str, Any]:
    with suppress(FileError):
        return read_toml(TextFile("pyproject.toml", text))
    return {}


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := parent.get(key), dict) else {}


def _groups(name: str, text: str) -> dict[str, list[str]]:
    """The requirements that a manifest lists, by group."""
    if name.endswith(".txt"):
        return {"": [line for raw in text.splitlines() if (line := re.sub(r"(^|\s)#.*", "", raw).strip())]}
    manifest = _toml(text) if name == "pyproject.toml" else {}
    project = _table(manifest, "project")
    groups = [
        *_table(project, "optional-dependencies").items(),
        *_table(manifest, "dependency-groups").items(),
    ]
    found: dict[str, list[str]] = {}
    for group, lines in (("dependencies", project.get("dependencies")), *groups):
        if isinstance(lines, list):
            found.setdefault(group, []).extend(
                one for one in lines if isinstance(one, str) and _NAME.match(one)
            )
    return found


def _packaging(name: str, text: str) -> object:
    """What decides how the project itself is installed. A linter's settings in the same file do not."""
    if name != "pyproject.toml":
        return None if name.endswith(".txt") else re.split(r"(?m)^\[(?!options|metadata)", text)[0]
    manifest = _toml(text)
    project, tools = _table(manifest, "project"), _table(manifest, "tool")
    backends = [*map(tools.get, _BACKENDS), _table(tools, "hatch").get("build")]
    return [*map(project.get, _PACKAGING), manifest.get("build-system"), *backends]
