"""The lock files that are made again after a conflict: the command for each, and whether it kept the pins."""

import posixpath
import re
import shlex
from collections import Counter

_COMMANDS = {
    "package-lock.json": "npm install --package-lock-only --ignore-scripts --no-audit --no-fund",
    "npm-shrinkwrap.json": "npm install --package-lock-only --ignore-scripts --no-audit --no-fund",
    "pnpm-lock.yaml": "pnpm install --lockfile-only --no-frozen-lockfile --ignore-scripts",
    "yarn.lock": "yarn install --ignore-scripts --non-interactive",
    "uv.lock": "uv lock",
    # Poetry 1 upgrades everything without this option, and Poetry 2 refuses it.
    "poetry.lock": "poetry lock $(poetry lock --help | grep -om1 -e --no-update)",
    "Cargo.lock": "cargo update --workspace",
    "go.sum": "go mod tidy",
}
_YARN_BERRY = "YARN_ENABLE_IMMUTABLE_INSTALLS=false yarn install --mode=update-lockfile"
_MANIFESTS = ("package.json", "pnpm-workspace.yaml", "pyproject.toml", "Cargo.toml", "go.mod")
_VERSION = re.compile(rb"(?<![\d.])\d++\.\d++\.\d++")


def is_lock_file(path: str) -> bool:
    return posixpath.basename(path) in _COMMANDS


def is_manifest_of(lock: str, path: str) -> bool:
    """A workspace's lock file is made from the manifests below it too."""
    folder = posixpath.dirname(lock)
    return posixpath.basename(path) in _MANIFESTS and (not folder or path.startswith(f"{folder}/"))


def command_for(path: str, text: bytes = b"") -> str:
    """It changes only what the manifests require, and is run from the top of the repository."""
    folder, name = posixpath.split(path)
    command = _YARN_BERRY if name == "yarn.lock" and b"\n__metadata:" in text else _COMMANDS[name]
    return f"cd {shlex.quote(f'./{folder}')} && {command}" if folder else command


def keeps_pins(base: bytes, ours: bytes, theirs: bytes, result: bytes) -> bool:
    """Whether `result` has the versions that either side brought in. An upgrade may leave no other trace."""
    old, left, right, new = (Counter(_VERSION.findall(text)) for text in (base, ours, theirs, result))
    removed = (old - left) + (old - right)
    return all(new[each] > max(old[each] - removed[each], 0) for each in (left - old) | (right - old))
