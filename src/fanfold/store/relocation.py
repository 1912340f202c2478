"""Reading the paths that a run recorded as they are after its checkout has moved."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from fanfold.core.events import RunOpened
from fanfold.core.values import Json

_PATHS = ("file", "output", "allow_read", "allow_write", "roles", "exchange")


def relocated(opened: RunOpened, subfolder: Path, project: Path) -> RunOpened:
    """`subfolder` is where in its checkout the run was started, and `project` where that checkout is now."""
    folder = Path(opened.folder)
    if folder == project / subfolder or len(subfolder.parts) > len(folder.parents):
        return opened
    old = (folder, *folder.parents)[len(subfolder.parts)]

    def move(value: Any) -> Any:
        if isinstance(value, list):
            return [move(item) for item in value]
        if not (isinstance(value, str) and Path(value).is_relative_to(old)):
            return value
        plain = Path(os.path.normpath(value))
        if not plain.is_relative_to(old) and os.path.lexists(plain):  # `../tasks.md` stayed behind.
            return str(plain)
        return str(project / Path(value).relative_to(old))

    def within(fields: Json) -> Json:
        moved = fields | {key: move(fields[key]) for key in _PATHS if key in fields}
        return moved | {"flags": within(fields["flags"])} if isinstance(fields.get("flags"), dict) else moved

    source = opened.source and within(opened.source)
    return replace(opened, folder=str(project / subfolder), settings=within(opened.settings), source=source)
