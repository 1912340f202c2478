"""The dashboard's routes. Each reads a `RunView`, or passes a command to `RunClient`."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from functools import lru_cache, partial
from pathlib import Path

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
from fanfold.web.http import json_response, read_body
from fanfold.web.page import page
from fanfold.web.run_view import RunView, StateText

MOST_RUNS = 200
_POLL_SECONDS = 0.25
_CACHED_VIEWS = 32


class DashboardRoutes:
    def __init__(self, state_text: StateText) -> None:
        self._cached_view = lru_cache(_CACHED_VIEWS)(partial(RunView, state_text=state_text))
        self._page = page()
        list_runs(seen_from=_here())  # Find a moved checkout's runs now: a link may skip the list.

    def routes(self) -> list[Route]:
        run, agent = "/api/runs/{run}", "/api/runs/{run}/agents/{agent}"
        return [
            Route("/", lambda _: HTMLResponse(self._page)),
            Route("/api/runs", self._runs),
            Route(f"{run}/events", self._events),
            Route(f"{run}/orders", self._command, methods=["POST"]),
            Route(f"{run}/diff", self._reading(lambda view, agent, _: view.diff(None))),
            Route(agent, self._reading(lambda view, agent, _: view.details(agent))),
            Route(f"{agent}/diff", self._reading(lambda view, agent, _: view.diff(agent))),
            Route(f"{agent}/output", self._reading(lambda view, agent, _: view.output(agent))),
            Route(f"{agent}/log", self._reading(RunView.log)),
        ]

    def _view(self, request: Request) -> RunView:
        run = request.path_params["run"]
        folder = RunFolder.of(run)
        if not (run.replace("-", "").isalnum() and len(run) < 100 and folder.journal.is_file()):
            raise UsageError("no_run", f"There is no run {one_line(run)}.")
        view = self._cached_view(folder)
        view.refresh()
        return view

    def _reading(self, read: Callable[[RunView, str, int], Json]) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:  # Starlette gives a plain function a thread.
            since = request.query_params.get("since", "0")
            if not (since.isdecimal() and len(since) < 20):
                raise UsageError("bad_request", "`since` is a count of bytes.")
            return json_response(read(self._view(request), request.path_params.get("agent", ""), int(since)))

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
        return json_response(
            await in_thread(lambda: commands.run_command(RunClient(self._view(request).folder), body))
        )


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
