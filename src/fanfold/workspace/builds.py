"""The commands that bring what was borrowed up to date with a change."""

import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

_NO_INPUT = re.compile(r"\.github/.*|[^/]+\.(?:md|rst)")


@dataclass(frozen=True, slots=True)
class Step:
    folder: str
    """From the top of the tree."""
    command: str

    def from_anywhere(self, root: Path) -> str:
        return f"cd {shlex.quote(str(root / self.folder))} && {self.command}"

    def is_run_by(self, command: str) -> bool:
        """Whether `from_anywhere` may have made `command`."""
        start = command.removesuffix(f" && {self.command}")
        return start != command and start.startswith("cd ") and start.rstrip("'").endswith(self.folder)


@dataclass(frozen=True, slots=True, kw_only=True)
class Build:
    """How to make the generated files of one installed or linked package."""

    step: Step
    reads: Callable[[str], bool]
    """Whether a change to this tracked file makes a rebuild necessary."""
    outputs: tuple[str, ...] = ()
    """What the user's own build has left in their checkout."""
    needs: tuple[str, ...] = ()
    """The folders of the builds that must come first."""
    always: bool = False
    """It runs in every tree, because it writes into an install that would hold the checkout's code."""


def is_in(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(f"{folder}/")


def may_be_input(path: str) -> bool:
    return not _NO_INPUT.fullmatch(path)


def outdated(builds: Sequence[Build], changed: Collection[str]) -> list[Build]:
    """The builds that read a `changed` path, and those that depend on them. `builds` are in order."""
    folders: set[str] = set()
    for build in builds:
        if folders.intersection(build.needs) or any(map(build.reads, changed)):
            folders.add(build.step.folder)
    return [build for build in builds if build.always or build.step.folder in folders]


def maker_of(path: str, builds: Sequence[Build]) -> str | None:
    """The innermost folder with a build around the generated file `path`."""
    return max(
        (build.step.folder for build in builds if is_in(path, build.step.folder)), key=len, default=None
    )
