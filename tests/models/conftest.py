import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fanfold.core.model import Request, UserMessage
from fanfold.models.connect import connect
from fanfold.models.endpoint import locate


def encoded(event):
    if isinstance(event, bytes):
        return event
    return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


class Wire:
    """A server that answers with given events or a given response, and a model that calls it."""

    key = "a-key-that-must-stay-secret"

    def __init__(self):
        self.answers, self.bodies, self.model = [], [], None
        self.pages, self.refuses = {}, lambda body: None

    async def look_up(self, request):
        page = self.pages.get(request.path)
        return web.json_response(page, status=200 if page else 404)

    async def handle(self, request):
        assert request.content_type == "application/json"
        assert self.key in str(request.headers)
        self.bodies.append(await request.json())
        self.request = request
        if isinstance(refusal := self.refuses(self.bodies[-1]), web.Response):
            return refusal
        answer = self.answers.pop(0)
        if isinstance(answer, web.Response):
            return answer
        return web.Response(body=b"".join(map(encoded, answer)), content_type="text/event-stream")

    async def ask(self, answer, *later, system=("Shared.", "Own.")):
        self.answers.append(answer)
        return await self.model.reply(Request(system, [], [UserMessage("Go."), *later]), lambda: None)


@pytest.fixture
async def wire(request, monkeypatch):
    """Speaks to the test module's MODEL, or to the one that it is given."""
    wire, app = Wire(), web.Application()
    app.router.add_post("/{path:.*}", wire.handle)
    app.router.add_get("/{path:.*}", wire.look_up)
    async with TestServer(app, host="127.0.0.1") as wire.server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for vendor in ("ANTHROPIC", "OPENAI"):
            monkeypatch.setenv(f"{vendor}_BASE_URL", str(wire.server.make_url("")))
            monkeypatch.setenv(f"{vendor}_API_KEY", wire.key)
        wire.model = connect(locate(getattr(request, "param", None) or request.module.MODEL))
        yield wire
        await wire.model.aclose()
