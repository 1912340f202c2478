"""`RunClient`, against a real control socket whose replies the test decides."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack

import pytest

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.revision import Message, Revision
from fanfold.runs.client import NotGoing, RunClient
from fanfold.store import control
from fanfold.store.runs import find_run
from tests.running import run


@pytest.fixture
async def folder(repo):
    """That of a run which has ended."""
    return find_run((await run({"a": "touch a"}))["run"], repo)


def test_importing_it_imports_no_engine():
    code = "import sys, fanfold.runs.client; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.split(".")[1] for name in imported if name.startswith("fanfold.")}
    assert packages == {"core", "store", "runs"}


async def test_commands_reach_the_coordinator_and_are_repeated_until_it_is_ready(folder):
    requests, replies = [], [{"later": True}, {"outcome": "started"}, {"outcome": "sent"}, {}, {}]
    (agent,) = folder.read().agents

    async def handle(request):
        requests.append(request)
        if not replies:
            raise UsageError("not_going", "That agent is not going.")
        return replies.pop(0)

    def act(client):
        assert [client.approve("a"), client.send(agent, "Hello.", "host")] == ["started", "sent"]
        client.stop("a")
        client.pause()
        with pytest.raises(FanfoldError, match="That agent") as refused:
            client.stop("a")
        assert type(refused.value) is FanfoldError  # So the command exits with 1.

    with folder.lock():
        async with control.serve(folder, handle):
            await asyncio.to_thread(act, RunClient(folder))
    revisions = [Revision.from_json(request["revision"]) for request in requests[:3]]
    assert revisions == [
        *[Revision(approve=(agent,))] * 2,
        Revision(messages=(Message(agent, "Hello.", "host"),)),
    ]
    assert requests[3:] == [stop := {"command": "stop", "agent": agent}, {"command": "pause"}, stop]


async def test_an_ended_run_refuses_commands_and_needs_no_waiting(folder):
    client = RunClient(folder)
    for command in (client.stop, client.pause):
        with pytest.raises(NotGoing):
            command()
    with pytest.raises(UsageError, match="has no task"):
        client.approve("nobody")
    assert not folder.halted() and not client.send_to_teammate("*", "Hello.")
    assert client.wait(0) and client.state.status == "done"
    with folder.lock():
        assert not (client.wait(0) or client.wait_for_exit(0) or await client.wait_async(0))
        assert client.wait(0, next(iter(client.state.agents)))


async def test_a_run_has_died_only_if_it_is_unclosed_and_nobody_held_it_while_it_was_read(folder):
    assert [folder.liveness(lambda: "done"), folder.liveness(lambda: "running")] == ["ended", "died"]
    with ExitStack() as coordinator:
        assert folder.liveness(lambda: coordinator.enter_context(folder.lock()) or "running") == "live"
        assert folder.liveness(lambda: coordinator.close() or "running") == "live"
