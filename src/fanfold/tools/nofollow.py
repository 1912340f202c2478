"""Opening a resolved path without following symlinks.

File tools run outside the sandbox, and an agent's background process could swap a folder for a symlink
between the check of a path and its use. `search_program.py` imports this, so it uses only the standard
library.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# O_PATH passes through a folder that cannot be listed.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def folder_of(path: Path, *, make_below: Path | None = None) -> Iterator[int]:
    """A descriptor of the folder that holds `path`. Folders that are missing under `make_below` are made."""
    folder = os.open(path.anchor, _FOLDER)
    try:
        for step in list(reversed(path.parents))[1:]:
            if make_below and make_below in step.parents:
                with suppress(FileExistsError):
                    os.mkdir(step.name, dir_fd=folder)
            folder, above = os.open(step.name, _FOLDER, dir_fd=folder), folder
            os.close(above)
        yield folder
    finally:
        os.close(folder)
