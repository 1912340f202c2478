"""Installs that lead to another checkout of the same project, as when worktrees share one. It all blocks."""

import json
import re
from contextlib import suppress
from pathlib import Path

from fanfold.formats.settings_file import read_toml
from fanfold.formats.textfile import FileError, TextFile

_MANIFESTS = ("pyproject.toml", "setup.cfg", "setup.py", "package.json")
_NAME = re.compile(r"""\bname *= *["']?([\w.-]+)""")


def counterpart(path: Path, root: Path) -> Path | None:
    """The path in the checkout `root` that matches `path`, if that is in another checkout of the project."""
    folders = [path, *path.parents]
    top = next((folder for folder in folders if (folder / ".git").exists()), None)
    if not top or path.is_relative_to(root):
        return None
    for folder in folders[: folders.index(top) + 1]:
        if names := _names(folder):
            same = names & _names(root / folder.relative_to(top))
            return root / path.relative_to(top) if same else None
    return None


def _names(folder: Path) -> set[str]:
    names = set()
    for manifest in _MANIFESTS:
        with suppress(FileError, OSError, ValueError, LookupError, TypeError, RecursionError):
            text = (folder / manifest).read_text("utf-8-sig")
            if manifest == "package.json":
                names.add(f"node {json.loads(text)['name']}")
            elif manifest == "pyproject.toml":
                tables = read_toml(TextFile(manifest, text))
                names.add(str((tables.get("project") or tables["tool"]["poetry"])["name"]))
            else:
                names.add(_NAME.findall(text)[0])
    return names
