"""The files that an agent wrote with a file tool, recorded so that a rescue knows them too."""

import json
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fanfold.core.rights import WRITES
from fanfold.trees.git import joined
from fanfold.trees.working_files import WorkingFiles

_PATH_KEYS = ("file_path", "notebook_path")
_SAVER = ThreadPoolExecutor(1)  # Calls are reported on the event loop, which must not wait for the disk.


class WrittenFiles:
    def __init__(self, files: WorkingFiles) -> None:
        self._files = files
        self._record = files.state / "written"
        self._names: set[str] = set()
        """Absolute paths."""

    def reset(self, paths: Collection[str]) -> None:
        """Start again from `paths`, which are relative to the top of the tree."""
        self._names = {f"{self._files.path}/{path}" for path in paths}
        self._record.unlink(missing_ok=True)
        if paths:
            self._save(self._names)

    def note(self, tool: str, arguments: str) -> None:
        if tool not in WRITES:
            return
        with suppress(ValueError, AttributeError):  # A model may send anything.
            for name in map(json.loads(arguments).get, _PATH_KEYS):
                if isinstance(name, str) and b"\0" not in os.fsencode(name):
                    # A rescue does not know which folder the run was started in.
                    path = str(self._files.path / self._files.repo.prefix / name)
                    if path not in self._names:
                        self._names.add(path)
                        _SAVER.submit(self._save, [path])

    def paths(self) -> set[str]:
        """The written paths, relative to the tree. The agent may have seen it at the checkout's path."""
        top, checkout, found = self._files.path, self._files.repo.root, set()
        saved = os.fsdecode(self._record.read_bytes()).split("\0")[:-1] if self._record.exists() else []
        for name in self._names.union(saved):
            path = Path(os.path.normpath(name))
            if path.is_relative_to(checkout) and not path.is_relative_to(top):
                path = top / path.relative_to(checkout)
            if (path := Path(os.path.realpath(path))).is_relative_to(top):
                found.add(str(path.relative_to(top)))
        return found

    def _save(self, names: Collection[str]) -> None:
        with self._record.open("ab") as file:
            file.write(joined(names))
