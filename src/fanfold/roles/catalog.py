"""Every role that a run can use, by name."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.core.names import slug
from fanfold.core.options import suggestion
from fanfold.core.role import Role
from fanfold.core.text import one_line
from fanfold.formats.textfile import TextFile
from fanfold.roles import DEFAULT_ROLE, search_paths
from fanfold.roles.mcp_servers import ConfiguredServers
from fanfold.roles.role_files import NotARole, from_file, from_json, read_file, stem
from fanfold.roles.role_reader import read_role

FLAG = "--agents"
_NAME = re.compile(r"""^name *[:=] *["']?([^"'\n]+)""", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class Catalog:
    roles: tuple[Role, ...]
    skipped: tuple[Skipped, ...] = ()
    unusable: Mapping[str, str] = field(default_factory=dict)
    """Why the role of each name cannot run."""
    shadowed: tuple[tuple[Role, Role], ...] = ()
    """Pairs of a role and the role of the same name that it shadows."""

    def find(self, name: str | None) -> Role:
        """The role with that name in any letter case, else with that file name or unique slug."""
        name = name or DEFAULT_ROLE
        if role := self._by_name.get(_key(name)):
            return role
        if problem := self.unusable.get(_key(name)):
            raise UsageError("bad_role", f"The role {name!r} cannot run. {problem}")
        by_file = [role for role in self.roles if role.path and _key(stem(role.path)) == _key(name)]
        near = by_file or [role for role in self.roles if slug(role.name) == slug(name)]
        if len(near) == 1:
            return near[0]
        for skipped in self.skipped:
            if not near and _key(stem(skipped.path)) == _key(name):
                raise UsageError("bad_role", one_line(f"{skipped.path} was skipped. {skipped.reason}", 2000))
        known = [role.name for role in near or self.roles]
        raise UsageError("unknown_role", f"There is no role {name!r}. {suggestion(name, known)}")

    @cached_property
    def _by_name(self) -> dict[str, Role]:
        return {_key(role.name): role for role in self.roles}


def load(folder: Path, dirs: Sequence[str] = (), agents: str | None = None) -> Catalog:
    """Blocks. A bad file stops only the tasks that ask for its role; a bad option raises `UsageError`."""
    extra = extra_folders(folder, dirs)
    for each in extra:
        if not os.path.isdir(each):  # noqa: PTH112 (Path's raises where it may not look)
            raise UsageError("no_folder", f"--roles: {each} is not a folder. Name one that holds role files.")
    usual = search_paths.default_paths(folder)
    skills = [*(top / "skills" for each in extra for top in (each, each.parent)), *usual.skills]
    loader = _Loader(ConfiguredServers(usual.servers, search_paths.upwards(folder)[-1]), skills)
    loader.add_folder(search_paths.ORGANISATION / ".claude/agents")
    if agents:
        loader.add_json(agents)
    for each in (*extra, *usual.roles, search_paths.BUILT_IN):
        loader.add_folder(each)
    return loader.catalog()


def extra_folders(folder: Path, dirs: Sequence[str]) -> list[Path]:
    return [folder / os.path.expanduser(each) for each in dirs]  # noqa: PTH111 (Path's raises on ~unknown)


def _key(name: str) -> str:
    return "-".join(name.casefold().replace("_", " ").split())


class _Loader:
    """The first file with a name keeps it even if unusable, as the next one might allow more."""

    def __init__(self, servers: ConfiguredServers, skills: Sequence[Path]) -> None:
        self._servers = servers
        self._skills = skills
        self._finder = search_paths.RoleFinder(self._skip)
        self._owners: dict[str, str] = {}
        self._roles: dict[str, Role] = {}
        self._shadowed: list[tuple[Role, Role]] = []
        self._skipped: list[Skipped] = []
        self._unusable: dict[str, str] = {}

    def add_folder(self, folder: Path) -> None:
        for path in self._finder.files(folder):
            file = None
            try:
                file = read_file(path)
                self._add(read_role(from_file(file), path, self._servers, self._skills))
            except NotARole as reason:
                self._skip(path, f"Not a role: {reason}.")
            except UsageError as error:
                self._skip(path, error.message)
                named = file and _NAME.search(file.text)
                if (key := _key(named[1] if named else stem(path))) not in self._owners:
                    self._owners[key], self._unusable[key] = path, error.message

    def add_json(self, text: str) -> None:
        for document in from_json(TextFile(FLAG, text)):
            try:
                self._add(read_role(document, None, self._servers, self._skills))
            except NotARole as reason:
                self._skip(FLAG, f"{document.name} is not a role: {reason}.")

    def catalog(self) -> Catalog:
        return Catalog(
            tuple(self._roles.values()), tuple(self._skipped), self._unusable, tuple(self._shadowed)
        )

    def _add(self, role: Role) -> None:
        if owner := self._owners.get(_key(role.name)):
            self._skip(role.path or FLAG, f"The role {role.name} is shadowed by {owner}.")
            if winner := self._roles.get(_key(role.name)):
                self._shadowed.append((winner, role))
        else:
            self._owners[_key(role.name)] = role.path or FLAG
            self._roles[_key(role.name)] = role

    def _skip(self, path: str, reason: str) -> None:
        self._skipped.append(Skipped(path, reason))
