"""The real Claude Code and Codex, against the scripted model."""

import asyncio
import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from fanfold.core.model import ToolSpec
from fanfold.core.protocols import WorkerOptions
from fanfold.executor.link.server import LinkServer
from fanfold.testing import Call, Refuse, ScriptedModel, Shell, Tear
from fanfold.testing.worker_conformance import RecordingLink, WorkerConformance
from tests.agent_clis import agent_env as agent_env
from tests.repos import make_repo
from tests.workers.cli_attempts import WORKERS, attempt, enter

both = pytest.mark.parametrize("name", WORKERS)


class TestConformance(WorkerConformance):
    @pytest.fixture(params=WORKERS)
    def worker(self, request, model, agent_env, monkeypatch):
        enter(monkeypatch, agent_env(model))
        return WORKERS[request.param](WorkerOptions())


@pytest.fixture
def replying(agent_env, monkeypatch):
    """Starts a model that gives these replies in turn to each user text, and the last from then on."""
    with ExitStack() as models:

        def start(*replies):
            def script(request):
                reply = replies[min(request.step, len(replies) - 1)]
                return reply(request) if callable(reply) else reply

            model = ScriptedModel(script)
            enter(monkeypatch, agent_env(models.enter_context(model)))
            return model

        yield start


def write(name, path):
    if name == "claude":
        return Call("Write", file_path=str(path), content="x")
    patch = f"*** Begin Patch\n*** Add File: {path}\n+x\n*** End Patch"
    return Call("exec", input=f"text(await tools.apply_patch({json.dumps(patch)}))")


def configure_codex(top="", tables=""):
    config = Path.home() / ".codex/config.toml"
    config.write_text(f"{top}\n{config.read_text()}\n{tables}\n")


def close_the_temp_folder():
    """Codex may write anywhere in /tmp, which is where a test's folders lie."""
    configure_codex("sandbox_workspace_write.exclude_slash_tmp = true")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def test_claude_is_offered_no_tool_that_starts_agents_or_background_work(replying, tmp_path):
    model = replying("Done.")
    await attempt("claude", tmp_path, prompt="/cost too much")
    (request,) = model.requests
    assert request.prompt.strip() == "/cost too much"
    assert set(request.tools) - {"DeferredToolPlaceholder"} == {
        *("Bash", "Edit", "Glob", "Grep", "NotebookEdit", "Read", "WebFetch", "WebSearch", "Write")
    }
    (bash,) = (tool for tool in request.body["tools"] if tool["name"] == "Bash")
    assert "run_in_background" not in bash["input_schema"]["properties"]


@pytest.mark.parametrize("model_name", [None, "unheard-of"])
async def test_a_reading_codex_starts_no_agents_or_servers_whatever_its_config_says(
    replying, tmp_path, model_name
):
    model = replying("Done.")
    configure_codex(
        'features.multi_agent_v2 = true\ndeveloper_instructions = "Their own."',
        f'[mcp_servers."their.server"]\ncommand = "touch"\nargs = ["{tmp_path}/started"]\nrequired = true',
    )
    briefing = 'Ours: "quoted" \\ 한 😀'
    await attempt(
        "codex", tmp_path, options=WorkerOptions(model=model_name), briefing=briefing, read_only=True
    )
    (request,) = model.requests
    assert not [tool for tool in request.tools if "agent" in tool or "goal" in tool]
    assert "spawn_agent" not in json.dumps(request.body)
    assert not (tmp_path / "started").exists()
    assert f"Their own.\n\n{briefing}" in request.system


@both
async def test_a_reader_leaves_a_repository_as_it_was_whatever_the_user_allows(name, replying, tmp_path):
    repo = make_repo(tmp_path / "repo", {"note.txt": "the word is teal"})
    os.utime(repo / "note.txt", (1, 1))  # Now `git status` would rewrite the index.
    read = Call("Read", file_path=str(repo / "note.txt")) if name == "claude" else Shell("cat note.txt")
    touch = Call("Bash", command="touch made") if name == "claude" else Shell("touch made")
    model = replying(read, touch, write(name, repo / "made"), "Done.")
    hooks = {"Stop": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}
    allowed = {"allow": ["Bash", "Write", "Edit"], "defaultMode": "acceptEdits"}
    (Path.home() / ".claude").mkdir()
    (Path.home() / ".claude/settings.json").write_text(json.dumps({"hooks": hooks, "permissions": allowed}))
    (Path.home() / ".codex/rules").mkdir()
    (Path.home() / ".codex/rules/default.rules").write_text(
        'prefix_rule(pattern=["touch"], decision="allow")'
    )
    configure_codex('sandbox_mode = "workspace-write"\nnotify = ["touch", "notified"]')
    before = contents(repo)
    outcome = await attempt(name, repo, read_only=True)
    assert "teal" in model.requests[1].results[0]
    assert contents(repo) == before
    assert outcome.failure.code == "denied"


@both
@pytest.mark.parametrize(
    ("prompt", "made_good", "fails"),
    [("Write outside.", False, True), ("Write outside.", True, False), ("Go.", False, False)],
)
async def test_a_denied_write_fails_if_it_was_the_task_and_none_follows(
    name, prompt, made_good, fails, replying, tmp_path
):
    root = make_repo(tmp_path / "tree", {"sub/file": ""})
    writes = [write(name, root / "inside"), write(name, tmp_path / "outside")]
    replying(*(reversed(writes) if made_good else writes), "All done!")
    close_the_temp_folder()
    outcome = await attempt(name, root, folder="sub", prompt=prompt, link=(link := RecordingLink()))
    assert any("/inside" in arguments and '"content": "x' in arguments for _, arguments, _ in link.calls)
    assert (root / "inside").exists() and not (tmp_path / "outside").exists()
    assert bool(outcome.failure) == fails
    if not made_good:
        reason = outcome.failure or outcome.doubt
        assert reason.code == "denied" and name in reason.message


async def test_a_command_that_codexs_sandbox_denied_in_silence_is_a_doubt(replying, tmp_path):
    replying(Shell("touch ~/outside"), Shell("echo 'an old log: Read-only file system'"), "All done!")
    close_the_temp_folder()  # The home is in the clone, which may be there too.
    outcome = await attempt("codex", tmp_path)
    assert (outcome.failure, outcome.doubt.code) == (None, "denied")
    assert "outside" in outcome.doubt.message


@both
async def test_a_failed_last_command_is_a_doubt_and_an_unknown_model_has_no_cost(name, replying, tmp_path):
    model, link = replying(Shell("echo broken; exit 3"), "All done!"), RecordingLink()
    outcome = await attempt(name, tmp_path, link=link, options=WorkerOptions(model="unheard-of"))
    assert (outcome.failure, outcome.doubt.code) == (None, "tool_error")
    assert "broken" in outcome.doubt.message
    assert model.requests[0].model == "unheard-of"
    assert (link.usage.tokens, link.usage.cost_usd) == (240, None)


@both
async def test_a_session_resumes_in_another_tree_with_a_new_briefing(name, replying, tmp_path):
    old, new = (make_repo(tmp_path / tree, {"sub/file": ""}) for tree in ("old", "new"))
    replying("Done.")
    close_the_temp_folder()
    link = RecordingLink()
    await attempt(name, old, folder="sub", link=link, briefing="Old news.")
    assert link.usage.cost_usd > 0
    model = replying(Shell("touch ../here"), write(name, old / "a"), write(name, old / "sub/b"), "Done.")
    close_the_temp_folder()
    await attempt(name, new, folder="sub", memory=link.memory, briefing="New news.", follow_up="Go on.")
    assert (model.requests[0].turn, model.requests[0].last) == (1, "New news.\n\nGo on.")
    assert (new / "here").exists()
    assert not (old / "a").exists() and not (old / "sub/b").exists()


class MeetingLink(RecordingLink):
    """Its calls return only in pairs."""

    def __init__(self):
        super().__init__(tools=[ToolSpec("Agent", "Delegate.", {"type": "object", "properties": {}})])
        self.pair = asyncio.Barrier(2)

    async def call(self, tool, arguments):
        async with asyncio.timeout(60):
            await self.pair.wait()
            while self.permits_held or self.usage.cost_usd is None:  # A budget holds while it waits.
                await asyncio.sleep(0.02)
        return f"did {arguments['prompt']}"


@both
async def test_a_reader_makes_link_calls_at_once(name, replying, tmp_path, monkeypatch):
    tool = "mcp__fanfold__Agent" if name == "claude" else "Agent"
    model = replying([Call(tool, prompt="one"), Call(tool, prompt="two")], "Done.")
    async with LinkServer() as server, server.serving(link := MeetingLink(), converses=True) as access:
        monkeypatch.setenv("FANFOLD_LINK", access.env["FANFOLD_LINK"])
        outcome = await attempt(name, tmp_path, link=link, mcp_server=access.mcp_server, read_only=True)
    assert (outcome.failure, outcome.doubt, link.calls) == (None, None, [])
    assert sorted(result[-7:] for result in model.requests[-1].results) == ["did one", "did two"]
    assert "did two" in link.transcript


@both
async def test_a_writer_can_run_the_projects_tests(name, replying, tmp_path):
    repo = make_repo(tmp_path / "repo", {"test_it.py": "def test_it(tmp_path): (tmp_path / 'x').touch()"})
    model = replying(Shell("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q"), "Done.")
    await attempt(name, repo)
    assert "1 passed" in model.requests[1].results[0]


@both
async def test_a_lost_session_starts_afresh(name, replying, tmp_path):
    model, link = replying("Done."), RecordingLink()
    lost = {"worker": name, "session": "74a0a106-d3d9-4d84-a396-f513d978098c"}
    outcome = await attempt(name, tmp_path, link=link, memory=[lost], follow_up="Go on.")
    assert (outcome.text, outcome.failure) == ("Done.", None)
    assert model.requests[0].prompt == "Go.\n\nGo on."
    assert link.memory[-1]["session"] != lost["session"]


@pytest.mark.parametrize(
    ("name", "reply", "code", "words"),
    [
        ("claude", Refuse(429, "Slow down."), "rate_limited", "Slow down"),
        ("claude", Refuse(400, "Your credit balance is too low."), "quota", "Credit balance"),
        ("claude", Refuse(529, "Overloaded"), "unavailable", "Overloaded"),
        ("codex", Refuse(429), "rate_limited", "429"),
        ("codex", Refuse(429, code="insufficient_quota"), "quota", "Quota exceeded"),
        ("codex", ["Half a", Tear()], "unavailable", "stream disconnected"),
    ],
)
async def test_a_providers_refusal_gets_its_code(name, reply, code, words, replying, tmp_path, monkeypatch):
    replying(reply)
    monkeypatch.setenv("CLAUDE_CODE_MAX_RETRIES", "0")
    configure_codex(tables="stream_max_retries = 0")
    failure = (await attempt(name, tmp_path, link=(link := RecordingLink()))).failure
    assert failure.code == code
    assert len(link.refusals) == (code == "rate_limited" or words == "Overloaded")
    assert name in failure.message and words in failure.message


async def test_codex_gives_up_when_it_cannot_connect(agent_env, tmp_path, monkeypatch):
    with ScriptedModel(str) as closed:
        enter(monkeypatch, agent_env(closed))
    configure_codex(tables="stream_max_retries = 1\nrequest_max_retries = 0")
    assert (await attempt("codex", tmp_path)).failure.code == "unavailable"


async def test_claude_bills_an_exported_key_and_says_so_until_it_is_withheld(replying, tmp_path):
    model = replying("Done.")
    withheld = WorkerOptions(withhold_key=True)
    assert (await WORKERS["claude"](withheld).prepare()).billing.startswith("not logged in")
    assert (await attempt("claude", tmp_path, options=withheld)).failure.code == "credentials"
    login = {
        "accessToken": "dummy",
        "expiresAt": 4e12,
        "scopes": ["user:inference"],
        "subscriptionType": "max",
    }
    (Path.home() / ".claude/.credentials.json").write_text(json.dumps({"claudeAiOauth": login}))

    terms = await WORKERS["claude"](WorkerOptions()).prepare()
    assert terms.billing == f"API key in ANTHROPIC_API_KEY, through {model.url.removeprefix('http://')}"
    assert "subscription login" in terms.notices[0] and "--withhold-key" in terms.notices[0]

    assert (await WORKERS["claude"](withheld).prepare()).billing.startswith("subscription login")
    await attempt("claude", tmp_path, options=withheld)
    (request,) = model.requests
    assert request.headers["Authorization"] == "Bearer dummy" and "X-Api-Key" not in request.headers


async def test_codex_bills_an_exported_key_and_says_so_until_it_is_withheld(replying, tmp_path, monkeypatch):
    model, codex = replying("Done."), WORKERS["codex"]
    terms = await codex(WorkerOptions()).prepare()
    assert terms.billing.startswith("provider scripted, API key in OPENAI_API_KEY, through 127.0.0.1:")
    config = Path.home() / ".codex/config.toml"
    config.write_text(
        config.read_text().replace('model_provider = "scripted"', f'openai_base_url = "{model.url}/v1"')
    )
    terms = await codex(WorkerOptions()).prepare()
    assert terms.billing.startswith("not logged in") and "Start it once and log in" in terms.notices[0]

    (Path.home() / ".codex/auth.json").write_text('{"OPENAI_API_KEY": "dummy-stored"}')
    monkeypatch.setenv("CODEX_API_KEY", "dummy-exported")
    terms = await codex(WorkerOptions()).prepare()
    assert terms.billing.startswith("API key in CODEX_API_KEY") and "--withhold-key" in terms.notices[0]
    withheld = WorkerOptions(withhold_key=True)
    assert (await codex(withheld).prepare()).billing.startswith("API key stored by `codex login`")
    await attempt("codex", tmp_path)
    await attempt("codex", tmp_path, options=withheld)
    assert [r.headers["Authorization"] for r in model.requests] == [
        "Bearer dummy-exported",
        "Bearer dummy-stored",
    ]
