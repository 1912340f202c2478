"""`StagedReader`, the base class that checks and reports a staged CLI's tool calls under native names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, cast

from fanfold.core.path_view import seen_root
from fanfold.core.rights import WRITES
from fanfold.core.text import one_line
from fanfold.core.values import Json
from fanfold.workers.agent_cli.events import Reader
from fanfold.workers.agent_cli.shell_reads import Calls
from fanfold.workers.agent_cli.staged_worker import Stage
from fanfold.workers.scratch_files import is_scratch

_SUBJECTS = ("command", "file_path", "pattern", "url", "query", "description")


@dataclass
class StagedReader(Reader):
    config_names: ClassVar[tuple[str, ...]]
    """Names of files and folders in a tree from which the CLI may load code or variables as it runs."""

    _unwritten: str | None = None

    @property
    def stage(self) -> Stage:
        return cast(Stage, self.assignment.place)

    def began(self, calls: Calls) -> None:
        self.progressed()
        for tool, arguments in calls:
            self.link.calling(tool, json.dumps(arguments))
            self.calling(tool, _subject(arguments))

    async def vet(self, calls: Calls) -> str | None:
        for tool, arguments in calls:
            if why := await self.link.vet(tool, arguments):
                return why
            path = Path(str(arguments.get("file_path")).casefold())
            if path.is_relative_to(root := str(seen_root(self.stage)).casefold()):
                path = path.relative_to(root)
            if tool in WRITES and (names := {*path.parts} & {*self.config_names}):
                return self.refuse(
                    tool, f"{self.program} obeys {min(names)}, so your role may not change it."
                )
        return None

    def refuse(self, tool: str, why: str) -> str:
        self.link.denied(tool, why)
        return why

    async def follow(self, calls: Calls, result: str) -> str | None:
        said = [await self.link.follow(tool, arguments, result) for tool, arguments in calls]
        return "\n\n".join(filter(None, said)) or None

    def ended(self, calls: Calls, result: str, *, failed: bool, refused: bool, vetoed: bool) -> None:
        """`refused`: the CLI would not make the call. `vetoed`: fanfold's hook denied it."""
        self.returned(result)
        self.link.doing("Thinking")
        for tool, arguments in calls:
            self.link.called(tool, json.dumps(arguments), result)
            subject = _subject(arguments)
            words = f"{tool} {one_line(subject)}: {one_line(result, 500)}"
            if refused and not vetoed:
                self.link.denied(tool, result)
            harmless = tool in WRITES and is_scratch(arguments.get("file_path"), self.assignment)
            if (refused or vetoed) and tool in WRITES and not harmless:
                self.denied_write = words
                self._unwritten = None if vetoed or self.assignment.read_only else Path(subject).name
            elif refused or vetoed:
                self.denied_other = words
            elif tool == "Bash":
                self.failed_command = words if failed else None
            # A file that the CLI's own tools refuse may be written by a command instead.
            by_command = tool == "Bash" and self._unwritten and self._unwritten in subject
            if not failed and (tool in WRITES or by_command):
                self.denied_write = None


def renamed(given: Json, names: Mapping[str, str]) -> Json:
    """Give arguments their native names. One that came under a native name is dropped: the CLI ignores it."""
    return {names.get(name, name): value for name, value in given.items() if name not in names.values()}


def _subject(arguments: Json) -> str:
    return next((str(arguments[key]) for key in _SUBJECTS if key in arguments), "")
