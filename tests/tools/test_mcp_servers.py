import asyncio
import os
import re
import shutil
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanfold.core.errors import FanfoldError
from fanfold.core.role import Server
from fanfold.isolation.process import ProcessPlace
from fanfold.testing import Call
from fanfold.tools.mcp_servers import connect, expand_variables, parameters, tool_name
from tests.agent_clis import TOOLS
from tests.repos import commit, git
from tests.running import NATIVE, fanfold, run

COMMAND = (sys.executable, "-IS", str(Path(__file__).with_name("mcp_server.py")))
SECRET = "hunter2-hunter2"


@pytest.fixture
async def place(tmp_path):
    place = ProcessPlace(tmp_path, tmp_path)
    yield place
    await place.aclose()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def refusal(servers, place):
    with pytest.raises(FanfoldError) as caught:
        async with connect(servers, place, lambda _: None):
            pass
    assert caught.value.code == "server_failed"
    return caught.value.message


def pid_in(log):
    return int(re.search(r"Listening as (\d+)", "".join(log))[1])


async def test_a_stdio_server_lends_its_tools_however_it_behaves(place, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-model-key")
    monkeypatch.setenv("MINE", SECRET)
    log = []
    server = Server("db", COMMAND, {"DB_TOKEN": "${MINE}", "MODE": "${NOT_SET:-fast}"})
    async with connect([server], place, log.append) as connected:
        names = [spec.name for spec in connected.specs]
        assert len(set(names)) == 10
        assert connected.specs[0].parameters == {"type": "object", "properties": {}}
        assert [await connected.call(name, {}) for name in names[1:4]] == ["dot", "slash", "long"]

        async def call(tool, **arguments):
            return await connected.call(f"mcp__db__{tool}", arguments)

        seen = await asyncio.gather(*(call("env", name=n) for n in ("MODE", "ANTHROPIC_API_KEY", "DB_TOKEN")))
        assert seen == ["fast", "unset", "[redacted]"]
        assert await call("data") == '{"rows": 3}'
        assert await call("mixed") == "[image not shown: image/png]\ninside\n[link: b, file:///b]"
        big = await call("big", size=10**6)
        assert len(big) < 31_000 and big.endswith("end") and "bytes cut" in big
        with pytest.raises(FanfoldError, match="its answer is over 16,777,216 bytes"):
            await call("big", size=2**24)
        with pytest.raises(FanfoldError, match=r"^no such row$"):
            await call("fail")
        with pytest.raises(FanfoldError, match="No MCP server has a tool"):
            await call("other")

        hanging = asyncio.create_task(call("hang"))
        await until(lambda: "[db] hanging\n" in log)
        hanging.cancel()
        await until(lambda: "[db] notifications/cancelled\n" in log)
        with monkeypatch.context() as patch, pytest.raises(FanfoldError, match="did not finish hang"):
            patch.setattr("fanfold.tools.mcp_client.CALL_SECONDS", 0.01)
            await call("hang")

        for tool in ("die", "data"):
            with pytest.raises(FanfoldError, match=r"(?s)exited with code 1.*out of cheese"):
                await call(tool)
    assert log[0] == f"[db] Listening as {pid_in(log)} with [redacted]\n"


async def test_a_server_that_does_not_start_says_why(place, monkeypatch):
    broken = Server("db", ("sh", "-c", 'echo "bad login $KEY" >&2; exit 3'), {"KEY": SECRET})
    assert await refusal([Server("good", COMMAND), broken], place) == (
        "The MCP server db did not start: it exited with code 3. Its last words: bad login [redacted]"
    )
    assert "no-such-program" in await refusal([Server("db", ("no-such-program",))], place)
    assert "${NOT_SET}, which is not set" in await refusal([Server("db", ("${NOT_SET}",))], place)
    assert "a model key" in await refusal([Server("db", ("x", "${OPENAI_API_KEY:-y}"))], place)
    assert "did not start" in await refusal([Server("db", url="no address")], place)
    monkeypatch.setattr("fanfold.tools.mcp_client.START_SECONDS", 0.05)
    assert "no answer in 0.05 s" in await refusal([Server("db", ("sleep", "100"))], place)


@pytest.mark.parametrize("command", [COMMAND, ("sh", "-c", "echo Listening as $$; exec sleep 100")])
async def test_cancelling_ends_a_server_that_is_busy_or_starting(place, command):
    log = []

    async def use():
        async with connect([Server("db", command)], place, log.append) as connected:
            await connected.call("mcp__db__hang", {})

    using = asyncio.create_task(use())
    await until(lambda: "[db] hanging\n" in log if command == COMMAND else log)
    using.cancel()
    await asyncio.wait([using])
    assert using.cancelled()
    assert not psutil.pid_exists(pid_in(log))


@asynccontextmanager
async def http_server(sse):
    import uvicorn
    from mcp.server.mcpserver import MCPServer
    from starlette.responses import Response

    tools = MCPServer("sums", log_level="CRITICAL")

    @tools.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    app = tools.sse_app() if sse else tools.streamable_http_app()

    async def guarded(scope, receive, send):
        known = scope["type"] != "http" or (b"authorization", f"Bearer {SECRET}".encode()) in scope["headers"]
        await (app if known else Response(status_code=401))(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = uvicorn.Server(uvicorn.Config(guarded, log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listening]))
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}/{'sse' if sse else 'mcp'}"
        finally:
            server.should_exit = True
            await serving


@pytest.mark.parametrize("sse", [False, True])
async def test_an_http_server_gets_its_headers(place, monkeypatch, sse):
    monkeypatch.setenv("MINE", SECRET)
    async with http_server(sse) as url:
        server = Server("sums", url=url, headers={"Authorization": "Bearer ${MINE}"}, sse=sse)
        async with connect([server], place, lambda _: None) as connected:
            (spec,) = connected.specs
            assert (spec.description, list(spec.parameters["properties"])) == ("Add two numbers.", ["a", "b"])
            assert await connected.call("mcp__sums__add", {"a": 2, "b": 40}) == "42"
            with pytest.raises(FanfoldError, match="valid integer"):
                await connected.call("mcp__sums__add", {"a": "x", "b": 1})
        words = await refusal([Server("sums", url=f"{url}?x=${{MINE}}", sse=sse)], place)
        assert "HTTP 401" in words and SECRET not in words


LIBRARIAN = """\
---
name: librarian
description: Keeps notes.
tools: mcp__memory
disallowedTools: mcp__memory__delete_entities
mcpServers:
  memory:
    command: sh
    args: [-c, 'MEMORY_FILE_PATH=$PWD/notes.jsonl exec node "$SERVER"']
    env: {SERVER: "${MEMORY_SERVER}"}
---
Keep notes.
"""


async def test_a_native_agent_uses_a_published_server_within_its_role(repo, scripted, monkeypatch):
    server = TOOLS / "others/node_modules/.bin/mcp-server-memory"
    if not (server.exists() and shutil.which("node")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run scripts/install-agent-clis.")
    monkeypatch.setenv("MEMORY_SERVER", str(server))
    commit(repo, {".claude/agents/librarian.md": LIBRARIAN})
    fanfold("trust", "--yes")
    entity = {"name": "door", "entityType": "thing", "observations": ["is teal"]}
    replies = [
        Call("mcp__memory__create_entities", entities=[entity]),
        Call("mcp__memory__delete_entities", entityNames=["door"]),
        Call("mcp__memory__search_nodes", query="door"),
        "Noted.",
    ]
    model = scripted(lambda request: replies[request.step])
    tasks = {"note": {"prompt": "Note it.", "role": "librarian"}}
    result = await run(tasks, model=NATIVE, allow_read=[TOOLS / "others"])
    assert "is teal" in model.requests[-1].results[0]
    assert "mcp__memory__delete_entities" not in model.requests[0].tools
    assert "is teal" in git(repo, "show", f"{result['branch']}:notes.jsonl")


NAMES = st.text("a_./답", max_size=3) | st.text("ab", min_size=58, max_size=70)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(NAMES, NAMES), max_size=12))
def test_names_suit_every_model_api_and_never_collide(pairs):
    taken = []
    for server, tool in pairs * 2:
        name = tool_name(server, tool, taken)
        assert re.fullmatch(r"mcp__[A-Za-z0-9_-]{2,59}", name) and name not in taken
        taken.append(name)


def test_secrets_are_found_by_name_and_inside_addresses():
    server = Server("db", ("serve", "${DSN}", "${REGION}"), url="https://x/?api_key=${K}&page=12345678")
    environ = {"DSN": "postgres://me:long-password@db/x", "REGION": "eu-central-1", "K": "abcdefghi"}
    assert expand_variables(server, environ)[1] == ["long-password", "abcdefghi"]


def test_a_union_at_the_top_of_a_schema_becomes_one_object():
    schema = {"anyOf": [{"properties": {"id": {}}}, {"properties": {"name": {}}}]}
    assert parameters(schema) == {"type": "object", "properties": {"id": {}, "name": {}}}
