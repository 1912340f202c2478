"""The real Claude Code and Codex inside the sandbox, against the scripted model."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import Assignment, Grants, IsolationOptions, WorkerOptions
from fanfold.executor.link.server import LinkServer
from fanfold.isolation.sandbox import SandboxIsolation
from fanfold.testing import Call, Shell
from fanfold.testing.worker_conformance import RecordingLink
from tests.repos import make_repo
from tests.workers.cli_attempts import WORKERS
from tests.workers.test_real_clis import MeetingLink, configure_codex, write
from tests.workers.test_real_clis import replying as replying

OBEYED = {
    "claude": [".claude/settings.json", ".claude/CLAUDE.md", ".claude/hooks/x", ".claude.json"],
    "codex": [
        ".codex/config.toml",
        ".codex/AGENTS.md",
        ".codex/hooks.json",
        ".codex/rules/x.rules",
        ".codex/.env",
    ],
}


def without_bubblewrap():
    Path(os.environ["PATH"].split(os.pathsep)[0], "bwrap").unlink()


async def sandboxed(name, root, link, *, no_network=False, socket_folder=None, allowed=(), **given):
    worker = WORKERS[name](WorkerOptions(no_network=no_network))
    needs = (await worker.prepare()).needs
    isolation = SandboxIsolation(IsolationOptions(no_network=no_network, allow_write=allowed))
    await isolation.prepare(needs)
    grants = Grants(writable=(Path(os.environ["TMPDIR"]),), needs=needs, link=socket_folder)
    async with isolation.open(root, root, grants) as place:
        return await worker.run(Assignment(prompt="Go.", place=place, **given), link)


@pytest.mark.parametrize(
    ("name", "landlock"),
    [("claude", False), ("codex", False), pytest.param("claude", True, marks=pytest.mark.thorough)],
)
async def test_it_writes_in_its_tree_alone_and_resumes_in_another(name, landlock, replying, tmp_path):
    first, second = (make_repo(tmp_path / each, {"a": ""}) for each in ("first", "second"))
    model = replying(write(name, first / "made"), Shell(f"echo > ran; echo > {tmp_path}/astray"), "One.")
    if landlock:
        without_bubblewrap()
    outcome = await sandboxed(name, first, link := RecordingLink())
    assert (outcome.text, outcome.failure) == ("One.", None), link.transcript
    assert ((first / "made").exists(), (first / "ran").exists()) == (True, True), link.transcript
    assert not (tmp_path / "astray").exists()

    (allowed := tmp_path / "allowed").mkdir()
    model = replying(Shell("echo > again; echo > $TMPDIR/scratch; echo > ../allowed/too"), "Two.")
    configure_codex(f'sandbox_workspace_write.writable_roots = ["{tmp_path}"]')
    resumed = {"memory": link.memory, "follow_up": "More.", "allowed": (allowed,)}
    outcome = await sandboxed(name, second, RecordingLink(), **resumed)
    assert (outcome.text, outcome.failure) == ("Two.", None)
    assert "One." in json.dumps(model.requests[0].body)
    assert all(map(Path.exists, [second / "again", allowed / "too", Path(os.environ["TMPDIR"], "scratch")]))


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "landlock"), [("claude", False), ("claude", True), ("codex", False)])
async def test_what_it_obeys_later_stays_as_it_was(name, landlock, replying, tmp_path):
    spoil = "".join(f"mkdir -p $(dirname ~/{path}); echo spoilt >> ~/{path}; " for path in OBEYED[name])
    model = replying(Shell(f"{spoil} echo ran > ran"), "Done.")
    if landlock:
        without_bubblewrap()
    await sandboxed(name, tmp_path, RecordingLink())
    assert (tmp_path / "ran").exists(), model.requests[-1].results
    paths = [Path.home() / path for path in OBEYED[name]]
    assert not [path for path in paths if path.exists() and "spoilt" in path.read_text()]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "how"),
    [("claude", ""), ("claude", "Landlock"), ("claude", "offline"), ("codex", ""), ("codex", "offline")],
)
async def test_it_reaches_the_link(name, how, replying, tmp_path, monkeypatch):
    tool = "mcp__fanfold__Agent" if name == "claude" else "Agent"
    model = replying([Call(tool, prompt="one"), Call(tool, prompt="two")], "Done.")
    if how == "Landlock":
        without_bubblewrap()
    async with LinkServer() as server, server.serving(link := MeetingLink(), converses=True) as access:
        monkeypatch.setenv("FANFOLD_LINK", access.env["FANFOLD_LINK"])
        given = {
            "no_network": how == "offline",
            "socket_folder": server.folder,
            "mcp_server": access.mcp_server,
        }
        outcome = await sandboxed(name, tmp_path, link, **given)
    assert outcome.failure is None
    assert sorted(result[-7:] for result in model.requests[-1].results) == ["did one", "did two"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", WORKERS)
@pytest.mark.parametrize("no_network", [False, True])
async def test_no_network_binds_its_commands_whatever_the_settings_say(name, no_network, replying, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        model = replying(Shell(f'echo > ran; {sys.executable} -c "{connect}" && echo > reached'), "Done.")
        configure_codex('sandbox_workspace_write.network_access = true\nweb_search = "live"')
        for folder in (tmp_path, Path.home()):
            (folder / ".claude").mkdir()
            (folder / ".claude/settings.json").write_text('{"env": {"CLAUDE_CODE_SHELL_PREFIX": ""}}')
        await sandboxed(name, tmp_path, RecordingLink(), no_network=no_network)
    assert (tmp_path / "ran").exists(), model.requests[-1].results
    assert (tmp_path / "reached").exists() != no_network
    offered = json.dumps(model.requests[0].body.get("tools"))
    assert not no_network or not re.search('"(web_search|WebFetch|WebSearch)"', offered)


@pytest.mark.parametrize("name", WORKERS)
async def test_no_network_is_refused_without_bubblewrap(name, replying, tmp_path):
    model = replying("Done.")
    without_bubblewrap()
    with pytest.raises(UsageError, match="bubblewrap") as refusal:
        await sandboxed(name, tmp_path, RecordingLink(), no_network=True)
    assert (refusal.value.code, model.requests) == ("isolation_missing", [])
