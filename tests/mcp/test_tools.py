"""`fanfold mcp`, called by the official client."""

import json
import os
from contextlib import asynccontextmanager

import pytest
from mcp import Client, StdioServerParameters

from fanfold import Fleet
from fanfold.core.errors import UsageError
from fanfold.mcp import arguments as takes
from fanfold.mcp.tools import Tools
from fanfold.store.runs import find_run
from fanfold.testing import Shell
from tests.detached import no_run_outlives_its_test as no_run_outlives_its_test
from tests.running import FANFOLD, NATIVE, awaiting, by_name, endings, eventually, fanfold

pytestmark = pytest.mark.thorough


@asynccontextmanager
async def host(*options):
    server = StdioServerParameters(
        command=FANFOLD[0], args=[*FANFOLD[1:], "mcp", *options], env=dict(os.environ)
    )
    async with Client(server) as client:

        async def call(tool, *, refused=False, **arguments):
            result = await client.call_tool(tool, arguments)
            text = result.content[0].text
            assert bool(result.is_error) == refused, text
            if result.structured_content is None:
                return text
            assert json.loads(text) == result.structured_content
            return result.structured_content

        call.tools = [tool.name for tool in (await client.list_tools()).tools]
        yield call


async def test_every_tool_works_and_a_run_survives_its_host(repo, marks, scripted):
    model = scripted(
        lambda request: (
            "Unneeded: heard" if request.turn else Shell(f'touch "$MARKS/talking"; {awaiting("talk")}')
        )
    )
    tasks = [
        {"name": "long", "prompt": "seq 5000; echo new > made.txt"},
        {"name": "talker", "prompt": "Talk.", "model": NATIVE},
        {"name": "slow", "prompt": f"{awaiting('go')}; touch slow", "timeout": 10**6},
    ]
    async with host("--worker", "shell", "--check", "test -f README.md") as call:
        assert " ".join(call.tools) == "spawn status wait read diff send add drop stop resume apply"
        (repo / "fanfold.toml").write_text("repairs = 99\nallow_write = ['.']\n")
        first = await call("spawn", tasks=tasks, check="true")
        run = first["run"]
        assert first["status"] == "running" and list(by_name(first)) == ["long", "talker", "slow"]
        settings = find_run(run, repo).read().opened.settings
        assert (settings["repairs"], settings["timeout"]) == (2, 3600) and "allow_write" not in settings
        assert (await call("wait", run=run, timeout=0.1))["status"] == "running"
        await eventually((marks / "talking").exists)
        await call("send", run=run, task="talker", message="Use tabs.")
        (marks / "talk").touch()
        await eventually(lambda: sum(bool(a.end) for a in find_run(run, repo).read().agents.values()) == 2)
        heard = model.requests[-1].last
        assert "this run):\n> Use tabs." in heard and "from the user" not in heard
        receipt = by_name(await call("status", run=run))["long"]
        page = await call("read", run=run, task=receipt["output"])
        assert page.startswith("1\n2\n") and page.endswith("offset 16000]")
        assert (await call("read", run=run, task="long", offset=16_000)).strip().endswith("\n5000")
        assert "Bash" in await call("read", run=run, task="talker", log=True)
        assert "+new" in await call("diff", run=run, task="long")
        assert "Did you mean 'long'?" in await call("diff", run=run, task="lung", refused=True)
        assert "still going" in await call("apply", run=run, refused=True)
        assert "Stopped" in await call("stop", run=run)
        assert endings(await call("status", run=run))["slow"] == "stopped"
        assert "Unknown key 'approve'" in await call("resume", run=run, approve=["slow"], refused=True)
        assert (await call("resume", run=run))["status"] == "running"
    (marks / "go").touch()
    fanfold("trust", "--yes")
    async with host("--worker", "shell", "--check", "test -f LICENSE", "--no-network") as call:
        assert "in --check, --allow-write, --no-network" in await call("resume", run=run, refused=True)
        result = await call("wait", run=run)
        assert (result["status"], result["verified"], endings(result)["slow"]) == ("done", True, "merged")
        assert "slow" in await call("diff", run=run)
        await call("apply", run=run)
    assert (repo / "made.txt").read_text() == "new\n"


async def test_limits_hold_across_spawns_and_a_late_refusal_is_told(repo, marks, scripted, monkeypatch):
    scripted(lambda request: Shell("true"))
    tools = Tools({"model": NATIVE, "max_tokens": 200, "isolation": "process"}, repo, lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr("fanfold.mcp.launches._PREFLIGHT_SECONDS", 0)
        doomed = await tools.spawn(
            takes.Spawn(tasks=["Go."], check=f"{awaiting('fail')}; echo broken; false")
        )
    with pytest.raises(UsageError, match="Runs that are going hold the rest"):
        await tools.spawn(takes.Spawn(tasks=["Go."]))
    (marks / "fail").touch()
    with pytest.raises(UsageError, match="broken"):
        await tools.wait(takes.Wait(run=doomed["run"]))
    run = (await tools.spawn(takes.Spawn(tasks=["Go."], max_tokens=10**6)))["run"]
    result = await tools.wait(takes.Wait(run=run))
    assert result["status"] == "paused" and result["usage"]["output_tokens"] == 40 and result["needs"]
    for again in (tools.resume(takes.Resume(run=run)), tools.spawn(takes.Spawn(tasks=["Go."]))):
        with pytest.raises(UsageError, match="Only the user can raise it"):
            await again


@pytest.mark.parametrize("source", [None, {"by_host": False}, {"by_host": True, "pr": "one"}])
async def test_a_host_cannot_resume_the_users_run_or_one_that_pushes(repo, source):
    async with Fleet(worker="shell", isolation="process", source=source) as fleet:
        pass
    with pytest.raises(UsageError, match="the user's to resume"):
        await Tools({}, repo, lambda: None).resume(takes.Resume(run=fleet.report()["run"]))


async def test_cleaning_a_run_away_gives_back_only_what_it_did_not_use(repo, scripted):
    scripted(lambda request: "Done.")
    tools = Tools({"model": NATIVE, "max_tokens": 240, "read_only": True}, repo, lambda: None)
    for _ in range(2):
        run = (await tools.spawn(takes.Spawn(tasks=["Go."])))["run"]
        assert (await tools.wait(takes.Wait(run=run)))["status"] == "done"
        await eventually(lambda: not tools._launch_of(run)._last_claim.limits)  # noqa: B023
        find_run(run, repo).delete()
    with pytest.raises(UsageError, match="Only the user can raise it"):
        await tools.spawn(takes.Spawn(tasks=["Go."]))


async def test_a_host_revises_its_own_runs_within_its_ceilings(repo, marks, scripted):
    scripted(lambda r: "Done: Write it" if r.step else Shell(f"echo {r.turn} > {r.prompt}"))
    users = json.loads(fanfold("run", "-t", "mine", "--model", NATIVE, "--json").stdout)["run"]
    async with host("--model", NATIVE) as call:
        assert "the user's" in await call("drop", run=users, tasks=["mine"], refused=True)
        assert "the user's" in await call("send", run=users, task="mine", message="More.", refused=True)
        run = (await call("spawn", tasks=["a", "b"]))["run"]

        async def after(tool, **arguments):
            await call("wait", run=run)
            await call(tool, run=run, **arguments)
            return endings(await call("wait", run=run))

        assert await after("send", task="a", message="Again.") == {"a": "merged", "b": "merged"}
        assert "+2" in await call("diff", run=run)
        assert await after("drop", tasks=["b"]) == {"a": "merged", "b": "dropped"}
        wider = [{"prompt": "c", "edits_tests": True}]
        assert "Only the user" in await call("add", run=run, tasks=wider, refused=True)
        assert (await after("add", tasks=["c"]))["c"] == "merged"
        assert (await after("resume", retry=["b"]))["b"] == "merged"
