"""The Glob and Grep tools.

They run `search_program.py` as a process: a thread cannot be stopped, and one stuck in a regular expression
would hold the GIL against the whole run.
"""

import asyncio
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from fanfold.core.path_view import view_of
from fanfold.core.protocols import Place
from fanfold.core.secrets import WITHOUT_MODEL_KEYS
from fanfold.core.text import Capture
from fanfold.core.values import Json
from fanfold.tools.files import on_disk, readable
from fanfold.tools.search_program import RESULTS
from fanfold.tools.tool import RESULT_CHARS, ToolError, tool

SECONDS = 30
OUTPUT_BYTES = 25_000

_PROGRAM = [sys.executable, "-I", "-S", str(Path(__file__).with_name("search_program.py"))]


class GlobArguments(BaseModel):
    pattern: str = Field(min_length=1, description="Such as src/**/*.{js,ts}")
    path: str = Field(".", description="The folder to search.")


class GrepArguments(BaseModel):
    pattern: str = Field(description="A Python regular expression, tried on each line.")
    path: str = Field(".", description="The file or folder to search.")
    glob: str = Field("", description="Search only files that match, such as *.py")
    ignore_case: bool = Field(False, alias="-i", description="Ignore letter case.")
    output_mode: Literal["content", "files_with_matches"] = "content"


@tool("Glob", "List files by name. Skips what git ignores.", GlobArguments, "reads")
async def glob(arguments: GlobArguments, place: Place) -> str:
    return await _find(place, {"path": arguments.path, "glob": arguments.pattern})


@tool("Grep", "Search the text of files. Skips what git ignores.", GrepArguments, "reads")
async def grep(arguments: GrepArguments, place: Place) -> str:
    names = arguments.glob if "/" in arguments.glob else f"**/{arguments.glob or '*'}"
    return await _find(place, {**arguments.model_dump(), "glob": names})


class FilteredPlace:
    """A place in which a search shows only the files that a role may see."""

    def __init__(self, place: Place, shows: Callable[[Path], bool]) -> None:
        self.folder, self.root, self.view = place.folder, place.root, view_of(place)
        self.inner, self._shows = place, shows

    async def run(self, argv: Sequence[str], **how: Any) -> int:
        return await self.inner.run(argv, **how)

    def may_read(self, path: Path) -> bool:
        return self.inner.may_read(path) and self._shows(self.view.inside(path))


class _Results:
    """Collects the results, less files that the place may not read: the search runs outside a container."""

    def __init__(self, place: Place, enough: Callable[[], object]) -> None:
        self.lines: list[str] = []
        self.full = False
        self._place, self._enough = place, enough
        self._rest, self._room = b"", OUTPUT_BYTES

    def _found(self, path: Path) -> Path:
        view = view_of(self._place)
        return path if view.guest else view.outside(path)

    def write(self, data: bytes) -> None:
        *pairs, self._rest = (self._rest + data).split(b"\n")
        for path, result in map(json.loads, pairs):
            if self.full or not self._place.may_read(self._found(Path(path))):
                continue
            line = result.encode(errors="replace")
            self._room -= len(line) + 1
            self.full = len(self.lines) == RESULTS or self._room < 0
            self.lines.append(
                "[There is more. Narrow the pattern or the path.]" if self.full else line.decode()
            )
            if self.full:
                self._enough()


async def _find(place: Place, query: Json) -> str:
    whole = (
        place.inner if isinstance(place, FilteredPlace) else place
    )  # A search may start above its results.
    start = await on_disk(query["path"], lambda: readable(query["path"], whole))
    if view_of(place).guest and query["path"].startswith("/"):
        query = {**query, "path": str(start)}
    limit, errors = asyncio.timeout(SECONDS), Capture(RESULT_CHARS)
    results = _Results(place, lambda: None if limit.expired() else limit.reschedule(0))
    try:
        async with limit:
            code = await place.run(
                _PROGRAM,
                stdout=results.write,
                stderr=errors.write,
                stdin=json.dumps(query).encode(),
                env=WITHOUT_MODEL_KEYS,
                own=True,
            )
    except TimeoutError:
        if not results.full:
            said = f"The search was stopped after {SECONDS} s. Simplify the pattern or narrow the path."
            raise ToolError(said) from None
    if not results.full and code:
        raise ToolError(errors.text().rstrip() or f"The search failed with exit code {code}.")
    return "\n".join(results.lines).rstrip() or "No matches."
