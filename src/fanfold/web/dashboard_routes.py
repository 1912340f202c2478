"""The dashboard's routes. Each reads a `RunView`, or passes a command to `RunClient`."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.text import one_line
from fanfold.core.values import Json
from fanfold.runs.client import RunClient
from fanfold.store.runs import RunFolder, list_runs
from fanfold.web import commands
from fanfold.web.http import as_bad_request, json_response, read_body
from fanfold.web.page import page
from fanfold.web.run_view import RunView, StateText

MOST_RUNS = 200
_POLL_SECONDS = 0.25
_CACHED_VIEWS = 32


class _Query(BaseModel):
    """What a request's path and query may hold."""

    agent: str | None = None
    file: str = ""
    command: str = ""
    since: int = Field(0, ge=0, lt=2**62)
    line: int = Field(1, gt=0)
    side: Literal["old", "new"] = "new"


class DashboardRoutes:
    def __init__(self, state_text: StateText) -> None:
        self._cached_view = lru_cache(_CACHED_VIEWS)(partial(RunView, state_text=state_text))
        self._page = page()
        list_runs(seen_from=_here())  # Find a moved checkout's runs now: a link may skip the list.

    def routes(self) -> list[Route]:
        run, agent = "/api/runs/{run}", "/api/runs/{run}/agents/{agent}"
        reads: dict[str, Callable[[RunView, _Query], Json]] = {
            f"{run}/consequences": lambda view, q: view.consequences(q.command, q.agent),
            f"{run}/grouped": lambda view, _: view.grouped(),
            agent: lambda view, q: view.details(str(q.agent)),
            f"{agent}/output": lambda view, q: view.output(str(q.agent)),
            f"{agent}/log": lambda view, q: view.log(str(q.agent), q.since),
        }
        for diff in (f"{run}/diff", f"{agent}/diff"):
            reads |= {
                diff: lambda view, q: view.diff(q.agent),
                f"{diff}/{{file}}": lambda view, q: view.lines(q.agent, q.file, q.since),
                f"{diff}/{{file}}/author": lambda view, q: view.author(
                    q.agent, q.file, q.line, q.side == "old"
                ),
            }
        return [
            Route("/", lambda _: HTMLResponse(self._page)),
            Route("/api/runs", self._runs),
            Route(f"{run}/events", self._events),
            Route(f"{run}/orders", self._command, methods=["POST"]),
            *(Route(path, self._reading(read)) for path, read in reads.items()),
        ]

    def _view(self, request: Request) -> RunView:
        run = request.path_params["run"]
        folder = RunFolder.of(run)
        if not (run.replace("-", "").isalnum() and len(run) < 100 and folder.journal.is_file()):
            raise UsageError("no_run", f"There is no run {one_line(run)}.")
        view = self._cached_view(folder)
        view.refresh()
        return view

    def _reading(self, read: Callable[[RunView, _Query], Json]) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:  # Starlette gives a plain function a thread.
            with as_bad_request():
                query = _Query.model_validate({**request.query_params, **request.path_params})
            return json_response(read(self._view(request), query))

        return endpoint

    def _runs(self, _: Request) -> Response:
        found = list_runs(seen_from=_here())
        return json_response({"runs": [self._listed(*each) for each in found[:MOST_RUNS]], "all": len(found)})

    def _listed(self, folder: RunFolder, summary: Json) -> Json:
        try:
            if summary["status"] == "running":
                summary = self._cached_view(folder).summary() | {"project": summary["project"]}
        except (FanfoldError, OSError):  # One damaged run must not hide the others.
            summary = {**summary, "status": "unreadable"}
        return {**summary, "name": one_line(Path(summary["project"]).name)}

    async def _events(self, request: Request) -> Response:
        return EventSourceResponse(_change_stream(await in_thread(self._view, request)), sep="\n")

    async def _command(self, request: Request) -> Response:
        body = await read_body(request)
        text = await in_thread(lambda: commands.run_command(RunClient(self._view(request).folder), body))
        return json_response({"text": text})


def _here() -> Path | None:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


async def _change_stream(view: RunView) -> AsyncIterator[str]:
    """The whole run, and from then on only the parts and the agents that change."""
    sent: Json = {"version": 0}

    def next_change() -> str | None:
        if not (changes := view.changes(sent["version"])):
            return None
        same = {part for part in ("run", "overview", "spend") if sent.get(part) == changes[part]}
        sent.update(changes, agents=None)
        return json.dumps({key: value for key, value in changes.items() if key not in same})

    while True:
        try:
            text = await in_thread(next_change)
        except (FanfoldError, OSError):  # The run was cleaned. The page reconnects, and gets the error.
            return
        if text:
            yield text
        await asyncio.sleep(_POLL_SECONDS)
