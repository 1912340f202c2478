"""A project's instructions for every agent: its AGENTS.md or CLAUDE.md."""

import os
from collections.abc import Sequence
from pathlib import Path

from fanfold.formats.textfile import read_text
from fanfold.roles.search_paths import upwards

MAX_CHARS = 32_000
_NAMES = ("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")


def project_instructions(folder: Path, names: Sequence[str] = _NAMES) -> str:
    """One file from each folder, from the project's top down to `folder`. Blocks."""
    folders = upwards(folder)
    found = (
        next(filter(None, (_within(each / name, folders[-1]) for name in names)), None) for each in folders
    )
    paths = dict.fromkeys(filter(None, found))
    return "\n\n".join(_bounded(path, folders[-1], MAX_CHARS // len(paths)) for path in reversed(paths))


def _within(path: Path, project: Path) -> Path | None:
    """The real file, if it is in the project. A symlink to a key file must not reach the model."""
    real = Path(os.path.realpath(path))
    inside = real.is_relative_to(project) and ".git" not in real.relative_to(project).parts
    return real if inside and real.is_file() else None


def _bounded(path: Path, project: Path, limit: int) -> str:
    text = read_text(str(path)).text.strip()
    return (
        text if len(text) <= limit else f"{text[:limit]}\n[Cut. The rest is in {path.relative_to(project)}.]"
    )
