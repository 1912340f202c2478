"""The link's socket, with real clients and a link that only records."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from fanfold.cli import execute
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.model import ToolSpec
from fanfold.executor.link.client import MESSAGE_BYTES, TASKS_BYTES, ask
from fanfold.executor.link.server import LinkServer
from fanfold.testing.worker_conformance import RecordingLink
from tests.running import eventually


class EchoLink(RecordingLink):
    def __init__(self, name="one"):
        super().__init__(tools=[ToolSpec("Echo", "Say it back.", {"type": "object"})])
        self.name, self.waiting, self.asked = name, 0, []

    async def call(self, tool, arguments):
        if tool == "Refuse":
            raise UsageError("refused", "Not now.")
        if tool == "Wait":
            self.waiting += 1
            try:
                await asyncio.Future()
            finally:
                await asyncio.sleep(0.01)  # Cleaning up takes a moment.
                self.waiting -= 1
        return f"{self.name} {tool} {json.dumps(arguments)}"

    async def run_tasks(self, tasks, plan):
        self.asked.append((tasks, plan))
        return {"status": "failed" if tasks[0]["prompt"] == "fail" else "done", "text": "Receipts."}


@asynccontextmanager
async def served(converses=True):
    async with LinkServer() as server, server.serving(link := EchoLink(), converses=converses) as access:
        yield link, access


def call(access, tool, **arguments):
    return asyncio.to_thread(ask, access.env["FANFOLD_LINK"], {"tool": tool, "arguments": arguments})


def folder_of(access):
    return Path(access.env["FANFOLD_LINK"].partition("#")[0]).parent


async def test_a_token_reaches_its_own_link_and_only_during_its_attempt():
    async with LinkServer() as server, server.serving(EchoLink("one"), converses=True) as one:
        async with server.serving(link := EchoLink("two"), converses=True) as two:
            assert [await call(one, "Echo"), await call(two, "Echo")] == [
                {"text": "one Echo {}"},
                {"text": "two Echo {}"},
            ]
            token = two.env["FANFOLD_LINK"].partition("#")[2]
            assert token not in f"{two} {two.mcp_server}"
            assert folder_of(two).stat().st_mode & 0o777 == 0o700
            in_flight = asyncio.create_task(call(two, "Wait"))
            await eventually(lambda: link.waiting)
        assert not link.waiting
        with pytest.raises(FanfoldError, match="ended before the answer"):
            await in_flight
        with pytest.raises(UsageError, match="has ended"):
            await call(two, "Echo")
        assert await call(one, "Echo")
    assert not folder_of(one).exists()
    with pytest.raises(UsageError, match="use the Agent tool"):
        await call(one, "Echo")


@pytest.mark.parametrize("kind", ["ask", "mcp"])
async def test_a_client_that_hangs_up_cancels_its_call(kind):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    messages = {
        "ask": [{"tool": "Wait", "arguments": {}}],
        "mcp": [
            {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello},
            {"jsonrpc": "2.0", "method": "notifications/initialized"},
            {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "Wait"}},
        ],
    }
    async with served() as (link, access):
        address, _, token = access.env["FANFOLD_LINK"].partition("#")
        _, writer = await asyncio.open_unix_connection(address)
        writer.write("\n".join([f"{token} {kind}", *map(json.dumps, messages[kind]), ""]).encode())
        await eventually(lambda: link.waiting)
        writer.close()
        await eventually(lambda: not link.waiting)


async def test_an_oversize_or_malformed_request_is_refused():
    async with served() as (link, access):
        address = access.env["FANFOLD_LINK"]
        with pytest.raises(UsageError, match="limit is 1,048,576"):
            await call(access, "Echo", text="x" * MESSAGE_BYTES)
        with pytest.raises(UsageError, match="limit is 33,554,432"):
            await asyncio.to_thread(ask, address, {"tasks": [{"prompt": "x" * TASKS_BYTES}], "plan": None})
        with pytest.raises(UsageError, match="does not understand"):
            await asyncio.to_thread(ask, address, {"tasks": [1], "plan": None})
        await asyncio.to_thread(ask, address, {"tasks": [{"prompt": "x" * 2 * MESSAGE_BYTES}], "plan": None})
        assert len(link.asked) == 1


async def test_an_mcp_client_gets_tools_errors_and_mail_while_another_call_waits():
    async with served() as (link, access):
        command, *arguments = access.mcp_server
        async with Client(StdioServerParameters(command=command, args=arguments, env=access.env)) as client:

            async def use(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return result.is_error, result.content[0].text

            assert [tool.name for tool in (await client.list_tools()).tools] == ["Echo"]
            waiting = asyncio.create_task(use("Wait"))
            await eventually(lambda: link.waiting)
            link.inbox.append("You have mail.")
            assert await use("Refuse") == (True, "Not now.\n\nYou have mail.")
            failed, text = await use("Echo", text="x" * MESSAGE_BYTES)
            assert failed and "limit" in text
            assert await use("Echo", n=1) == (False, 'one Echo {"n": 1}')
            waiting.cancel()
            await eventually(lambda: not link.waiting)


async def test_only_a_model_finds_stand_ins_for_the_agent_clis():
    async with served(converses=False) as (_, access):
        assert [path.name for path in Path(access.env["PATH"].split(os.pathsep)[0]).iterdir()] == ["fanfold"]
    async with served() as (_, access):
        for name in ("claude", "codex"):
            stand_in = Path(access.env["PATH"].split(os.pathsep)[0], name)
            done = subprocess.run([stand_in, "-p", "Go."], capture_output=True, text=True)
            assert done.returncode == 2 and "Agent tool" in done.stderr


async def test_a_killed_runs_folder_is_removed_by_the_next_and_a_live_ones_is_not():
    script = (
        "import os; from fanfold.executor.link.server import LinkFolder;"
        "print(LinkFolder().socket.parent, flush=True); os.kill(os.getpid(), 9)"
    )
    async with served() as (_, live):
        left = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip()
        assert left.startswith(os.path.realpath(f"/tmp/fanfold-{os.getuid()}") + "/")
        async with served():
            await eventually(lambda: not Path(left).exists())  # Another test's run may be removing it.
            assert await call(live, "Echo")


@pytest.fixture
async def typed(monkeypatch, capsys, tmp_path):
    """`await typed(*words)` is fanfold in the shell of an agent whose link is `typed.link`."""
    async with served(converses=False) as (link, access):
        monkeypatch.setenv("FANFOLD_LINK", access.env["FANFOLD_LINK"])
        monkeypatch.chdir(tmp_path)

        async def run(*words):
            code = await asyncio.to_thread(execute, list(words))
            return code, *capsys.readouterr()

        run.link = link
        yield run


async def test_inside_flags_and_file_options_fold_into_tasks_and_run_options_are_ignored(typed, tmp_path):
    (tmp_path / "fanfold.toml").write_text("retries = 9")
    tasks = [{"name": "a", "prompt": "A"}, {"name": "b", "prompt": "B", "worker": "codex", "timeout": 5}]
    options = {"worker": "claude", "model": "haiku", "jobs": 50, "timeout": 7}
    (tmp_path / "tasks.json").write_text(json.dumps({**options, "tasks": tasks}))
    code, out, err = await typed("run", "tasks.json", "--timeout", "9", "--setup", "x", "--plan", '{"a": 1}')
    assert (code, out) == (0, "Receipts.\n") and "Ignored --jobs, --setup" in err
    assert typed.link.asked == [
        ([tasks[0] | {"worker": "claude", "model": "haiku", "timeout": 9}, tasks[1]], {"a": 1})
    ]
    assert await typed("run", "-t", "fail", "--json") == (1, '{"status": "failed"}\n', "")


async def test_inside_map_quotes_items_for_commands_only(typed):
    await typed("map", "echo {item}", "a; b")
    await typed("map", "echo {item}", "a; b", "--worker", "claude")
    assert [tasks[0]["prompt"] for tasks, _ in typed.link.asked] == ["echo 'a; b'", "echo a; b"]


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("ps", 0, "ListAgents {}"),
        ("show agent://abc", 0, 'ReadOutput {"agent": "agent://abc"}'),
        ("send otter hi", 0, 'SendMessage {"to": "otter", "message": "hi"}'),
        ("stop otter", 0, 'Interrupt {"agent": "otter"}'),
        ("--help", 0, "Delegate a list"),
        ("run --help", 0, "--plan"),
        ("resume --budget 100", 2, "refused in an agent's shell"),
        ("apply", 2, "refused in an agent's shell"),
        ("stop", 2, "fanfold stop --help"),
        ("run -t x --plan [1]", 2, "JSON object"),
        ("run -t x --dry-run", 2, "no dry run"),
        ("run -t x --max-turns 0", 2, "max_turns"),
    ],
)
async def test_inside_each_other_command_is_a_tool_call_or_is_refused(typed, words, code, said):
    got, out, err = await typed(*words.split())
    assert got == code and said in out + err and not typed.link.asked
