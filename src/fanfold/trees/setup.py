"""What a setup command did to a tree, and whether that still holds."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field

from fanfold.trees import disk
from fanfold.trees.caches import is_cache
from fanfold.trees.included import Included
from fanfold.trees.listing import Listing
from fanfold.trees.working import WorkingFiles

_MANIFEST = re.compile(
    r"""
      pyproject\.toml | setup\.(?:py|cfg) | Pipfile | (?:uv|pixi)\.toml | pylock(?:\..+)?\.toml
    | .*(?:requirements|constraints).*\.(?:txt|in) | environment\.ya?ml | tox\.ini
    | package(?:-lock)?\.json | npm-shrinkwrap\.json | pnpm-workspace\.yaml | deno\.jsonc? | bun\.lockb
    | \.npmrc | \.yarnrc(?:\.yml)? | \.nvmrc | \.(?:python|node|ruby)-version | \.tool-versions
    | Cargo\.toml | rust-toolchain(?:\.toml)? | go\.(?:mod|sum|work) | Gemfile | .+\.gemspec
    | pom\.xml | .+\.gradle(?:\.kts)? | gradle\.properties | libs\.versions\.toml | build\.sbt | deps\.edn
    | .+\.(?:cs|fs|vb)proj | Directory\..+\.props | packages\.(?:config|lock\.json) | global\.json
    | mix\.exs | rebar\.config | pubspec\.yaml | Package\.(?:swift|resolved) | Podfile | stack\.yaml
    | .+\.cabal | (?:Project|Manifest)\.toml | conanfile\.(?:txt|py) | vcpkg\.json | build\.zig\.zon
    | CMakeLists\.txt | meson\.build | (?:GNUm|M|m)akefile | [Jj]ustfile | flake\.nix | \.gitmodules
    | .+\.lock(?:file)? | .+-lock\.ya?ml | composer\.json | \.?mise\.toml
    """,
    re.VERBOSE,
)
_FOLDER = "folder"


@dataclass(frozen=True, slots=True)
class _Record:
    command: str | None = None
    inputs: str = ""
    made: dict[str, str | None] = field(default_factory=dict)
    """Every untracked path that the command left, and every file of a submodule that it changed, stamped."""
    edited: dict[str, str] = field(default_factory=dict)
    """Every tracked file that it changed or deleted, with the file's entry in the commit."""


def _stamp(path: str) -> str | None:
    """Not the change time: installers share files between trees by hard links, which move it."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return (
        _FOLDER if stat.S_ISDIR(status.st_mode) else f"{status.st_mode} {status.st_size} {status.st_mtime_ns}"
    )


def _inputs(command: str, listing: Listing, included: Included) -> str:
    """A digest of the files that `command` is taken to read."""

    def is_input(path: str) -> object:
        folder, _, name = path.rpartition("/")
        named = name in command and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", command)
        return named or _MANIFEST.fullmatch(name) or folder.endswith("requirements")

    inputs = [(path, entry) for path, entry in listing.files.items() if is_input(path)]
    inputs += [(path, listing.folders[path]) for path in listing.filled]
    inputs += [(path, str(stamp)) for path, stamp in included.sources.items()]
    return hashlib.sha256(ascii(sorted(inputs)).encode()).hexdigest()


class Setup:
    """The record of the last setup in one tree."""

    def __init__(self, files: WorkingFiles) -> None:
        self._files = files
        self.included = Included(files)
        self._path = files.state / "setup.json"
        self.copies = files.state / "setup-edits"
        """Tracked files as the setup left them. One that it deleted has no copy."""
        self._record = _Record(**json.loads(self._path.read_text())) if self._path.exists() else _Record()

    def made(self, path: str) -> bool:
        return path in self._record.made

    def intact(self, path: str) -> bool:
        return _stamp(f"{self._files.path}/{path}") == self._record.made[path]

    def tops(self) -> list[str]:
        """What it made, without the contents of folders."""
        return [path for path in self._record.made if not self.made(path.rpartition("/")[0])]

    def edited(self, listing: Listing) -> list[str]:
        """The tracked files that it changed, of those that `listing` has as they were then."""
        return [path for path, entry in self._record.edited.items() if listing.files.get(path) == entry]

    def sweep(self, listing: Listing) -> None:
        """Delete everything that `listing` does not track, the setup did not make, and was not included."""

        def stays(found: disk.Found) -> bool:
            path, entry = found
            included = self.included.folders if disk.is_folder(entry) else self.included.copies
            if path in included or path in self._record.made:
                return path not in listing.files and path not in listing.folders
            # Compiling an installed package again for every task would be slow, and it is no task's code.
            folder = path.rpartition("/")[0]
            return bool(is_cache(entry.name)) and self.made(folder) and folder not in listing.folders

        def enter(found: disk.Found) -> bool:
            return (self.made(found[0]) or found[0] in self.included.folders) and stays(found)

        for found in disk.descend(self._files.untracked(listing), enter):
            if not stays(found):
                disk.remove(found[1].path)

    def holds(self, command: str, listing: Listing) -> bool:
        record = self._record
        return (
            record.command == command
            and record.inputs == _inputs(command, listing, self.included)
            and len(self.edited(listing)) == len(record.edited)
            and all(map(self.intact, record.made))
        )

    def redo_edits(self, listing: Listing) -> None:
        """Put back its changes to tracked files, which a checkout undoes."""
        for path in self.edited(listing):
            if disk.mode_of(self.copies / path):
                disk.copy(self.copies / path, self._files.path / path)
            else:
                disk.remove(self._files.path / path)

    def forget(self, listing: Listing) -> None:
        """Drop the record and delete what the setup made."""
        if self._record.command is not None:
            self._record = _Record()
            self._path.unlink()
            self.included.forget()  # The setup may have edited the copies.
            self.sweep(listing)
            self.included.refresh(listing)

    def record(self, command: str, listing: Listing, in_submodules: Iterable[str]) -> None:
        """Take whatever differs from `listing` now as the work of `command`."""
        root = self._files.path
        found = disk.descend(self._files.untracked(listing), lambda found: not is_cache(found[1].name))
        stamps = {path: _stamp(entry.path) for path, entry in found if not is_cache(entry.name)}
        made: dict[str, str | None] = {path: stamp for path, stamp in stamps.items() if stamp}
        made |= {path: _stamp(f"{root}/{path}") for path in in_submodules}
        self.included.adopt()
        touched, gone = self._files.touched(listing)
        originals = self._files.originals("originals", touched)
        changed = [path for path in touched if not disk.same(root / path, originals / path)]
        disk.remove(self.copies)
        for path in changed:
            disk.copy(root / path, self.copies / path)
        edited = {path: listing.files[path] for path in changed + gone}
        inputs = _inputs(command, listing, self.included)
        disk.save(self._path, {"command": command, "inputs": inputs, "made": made, "edited": edited})
        self._record = _Record(command, inputs, made, edited)
