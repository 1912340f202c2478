"""Where each ecosystem keeps roles, skills and MCP servers. Every list has the highest precedence first."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fanfold.store.home import project_of

BUILT_IN = Path(__file__).parent / "builtin"
ORGANISATION = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)

_VENDORS = (".claude", ".codex", ".gemini", ".opencode", ".github")
_SERVER_FILES = (
    ".mcp.json",
    ".codex/config.toml",
    ".gemini/settings.json",
    "opencode.json",
    "opencode.jsonc",
    ".github/mcp.json",
    ".vscode/mcp.json",
)


@dataclass(frozen=True, slots=True)
class SearchPaths:
    roles: list[Path]
    skills: list[Path]
    servers: list[Path]


def upwards(folder: Path) -> list[Path]:
    """`folder` and those above it, up to the top of its project."""
    folder, top = folder.resolve(), project_of(folder)
    return [each for each in (folder, *folder.parents) if each.is_relative_to(top)]


def default_paths(folder: Path) -> SearchPaths:
    """The project's, nearest folder first, then the user's."""
    theirs, own = project_paths(folder), _user_paths()
    return SearchPaths(theirs.roles + own.roles, theirs.skills + own.skills, theirs.servers + own.servers)


def project_paths(folder: Path) -> SearchPaths:
    """The project's paths, without the user's even if the project's top is the home folder."""
    project, own = upwards(folder), _user_paths()
    vendors = [each / vendor for each in project for vendor in _VENDORS]
    users = {os.path.realpath(path.parent) + f"/{path.name}" for path in (*own.roles, *own.servers)}
    return SearchPaths(
        roles=[each for each in _role_folders(vendors) if str(each) not in users],
        skills=[each / "skills" for each in (*vendors, *(each / ".agents" for each in project))],
        servers=[each / name for each in project for name in _SERVER_FILES if f"{each}/{name}" not in users],
    )


def _user_paths() -> SearchPaths:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises for a user without one)

    def named(variable: str, usual: Path) -> Path:
        return Path(os.environ.get(variable) or usual)

    codex = named("CODEX_HOME", home / ".codex")
    gemini = named("GEMINI_CLI_HOME", home) / ".gemini"
    opencode = named("XDG_CONFIG_HOME", home / ".config") / "opencode"
    copilot = named("COPILOT_HOME", home / ".copilot")
    vendors = [named("CLAUDE_CONFIG_DIR", home / ".claude"), codex, gemini, opencode, copilot]
    return SearchPaths(
        roles=_role_folders(vendors),
        skills=[each / "skills" for each in (*vendors, home / ".agents")],
        servers=[
            named("CLAUDE_CONFIG_DIR", home) / ".claude.json",
            codex / "config.toml",
            gemini / "settings.json",
            opencode / "opencode.json",
            opencode / "opencode.jsonc",
            copilot / "mcp-config.json",
        ],
    )


def _role_folders(vendors: list[Path]) -> list[Path]:
    return [
        vendor / name
        for vendor in vendors
        for name in (("agents", "agent") if vendor.name.endswith("opencode") else ("agents",))
    ]


class RoleFinder:
    """Finds role files. Links are followed, but no file or folder is visited twice."""

    def __init__(self, skip: Callable[[str, str], None]) -> None:
        self._skip = skip
        self._seen: set[tuple[int, int]] = set()

    def files(self, top: Path) -> Iterator[str]:
        """By name, with a folder's own files before those in its subfolders."""
        if not os.path.lexists(top):
            return
        for folder, inner, names in os.walk(top, onerror=self._failed, followlinks=True):
            if not self._is_new(folder):
                inner.clear()
                continue
            inner[:] = sorted(set(inner) - {".git", "node_modules"})
            for name in sorted(names):
                if name.lower().endswith((".md", ".toml")) and self._is_new(path := f"{folder}/{name}"):
                    if os.path.isfile(path):  # noqa: PTH113 (a Path for each file is slow)
                        yield path
                    else:
                        self._skip(path, "Not a role: it is not a regular file.")

    def _is_new(self, path: str) -> bool:
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError as error:
            self._failed(error)
            return False
        known = len(self._seen)
        self._seen.add((status.st_dev, status.st_ino))
        return len(self._seen) > known

    def _failed(self, error: OSError) -> None:
        self._skip(str(error.filename), f"It cannot be read: {error.strerror}.")
