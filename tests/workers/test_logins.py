"""The real CLIs on subscription logins that expire, with their default settings."""

import asyncio
import hashlib
import json
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fanfold.core.codes import Code
from fanfold.core.protocols import Assignment, Outcome, WorkerOptions
from fanfold.core.values import Reason
from fanfold.testing import Shell
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.workers.agent_cli.login import LoginKeeper, Request, Token
from fanfold.workers.agent_cli.renewal import is_needed
from fanfold.workers.claude.login import ClaudeLogin
from fanfold.workers.codex.login import CodexLogin
from tests.agent_clis import TOOLS
from tests.repos import git
from tests.running import endings, eventually, report, start, task_file, until
from tests.workers.cli_attempts import WORKERS, enter

LOGINS = {"claude": ClaudeLogin, "codex": CodexLogin}
both = pytest.mark.parametrize("cli", LOGINS)


def writes_its_variables(request):
    return "Done." if request.turn else Shell(f"env > file{request.prompt.split()[1]}")


def tasks(folder, worker, count=1, **options):
    return task_file(
        folder, {f"t{n}": f"Task {n}" for n in range(count)}, worker=worker, retries=0, **options
    )


def state(account):
    return account.renewals, account.reuses, account.logged_in


def expiring_once_all_have_asked(count, expire):
    asked = set()

    async def script(request):
        if not request.turn:
            asked.add(request.prompt)
            if len(asked) == count:
                expire()
            while len(asked) < count:
                await asyncio.sleep(0.02)
        return writes_its_variables(request)

    return script


@pytest.mark.thorough
@both
def test_eight_agents_renew_once_at_the_start_and_once_in_mid_run(cli, subscribed, repo, tmp_path):
    service = subscribed(expiring_once_all_have_asked(8, lambda: service[cli].expire()))
    service[cli].log_in(expires_in=60)
    result = report("run", tasks(tmp_path, cli, 8), env=service.environment)
    assert set(endings(result).values()) == {"merged"}
    assert state(service[cli]) == (2, 0, True)
    assert len(service.model.requests) == 16  # No turn was paid for twice.
    assert "sk-ant-oat" not in git(repo, "show", result["branch"])


def adapter_alone(service, cli):
    """The options for an ACP adapter that has only its own copy of the CLI."""
    on_path = Path(service.environment["PATH"].partition(":")[0], cli)
    service.environment |= dict.fromkeys(("CLAUDE_CODE_EXECUTABLE", "CODEX_PATH"), str(on_path.resolve()))
    on_path.unlink()
    adapter = TOOLS / "others/node_modules/.bin" / {"claude": "claude-agent-acp", "codex": "codex-acp"}[cli]
    return ["--worker", f"acp:{adapter}", "--allow-read", TOOLS / "node_modules"]


@pytest.mark.thorough
@both
def test_an_acp_adapter_renews_once_and_reaches_no_connector(cli, subscribed, repo, tmp_path):
    service = subscribed(expiring_once_all_have_asked(2, lambda: service[cli].expire()))
    service[cli].log_in(expires_in=60)
    options = adapter_alone(service, cli)
    result = report("run", tasks(tmp_path, cli, 2), *options, env=service.environment)
    assert set(endings(result).values()) == {"merged"}
    assert state(service[cli]) == (2, 0, True)
    assert sum(request.prompt.startswith("Task") for request in service.model.requests) == 4
    assert not [path for _, _, path in service.asked if path.endswith(("/ps/mcp", "/mcp_servers"))]


@pytest.mark.thorough
def test_an_acp_adapter_obeys_local_denials_and_pauses_if_every_token_is_refused(subscribed, repo, tmp_path):
    def script(request):
        service.claude.refusal = (401, {"error": {"type": "authentication_error", "message": "Revoked."}}, {})
        return Shell("uname > made")

    service = subscribed(script)
    (repo / ".claude").mkdir()
    (repo / ".claude/settings.local.json").write_text('{"permissions": {"deny": ["Bash(uname:*)"]}}')
    options = adapter_alone(service, "claude")
    result = report("run", tasks(tmp_path, "claude"), *options, env=service.environment, code=3)
    assert (result["reason"]["code"], result["tasks"][0]["files"]) == ("credentials", [])
    assert state(service.claude) == (2, 0, True)


@pytest.mark.thorough
@both
def test_an_acp_adapter_is_not_billed_past_the_plan(cli, subscribed, repo, tmp_path):
    async def script(request):
        await asyncio.sleep(5 if request.turn else 0)
        return Shell("touch made")

    service = subscribed(script)
    service[cli].resets_at, service[cli].overage = time.time() + 86_400, True
    options = adapter_alone(service, cli) + (["--budget", 5, "--no-extra-usage"] if cli == "claude" else [])
    result = report("run", tasks(tmp_path, cli), *options, env=service.environment, code=3)
    assert (result["reason"]["code"], result["tasks"][0]["files"]) == ("quota", ["made"])
    assert max(request.turn for request in service.model.requests) <= 1


@pytest.mark.thorough
def test_opencode_renews_its_chatgpt_login_once(subscribed, repo, tmp_path):
    service = subscribed(writes_its_variables)
    account, env = service.codex, service.environment
    account.log_in(expires_in=-1)
    tokens, home = json.loads(account.file.read_text())["tokens"], account.home
    login = {
        "type": "oauth",
        "access": tokens["access_token"],
        "refresh": tokens["refresh_token"],
        "expires": 1,
    }
    (file := home / ".local/share/opencode/auth.json").parent.mkdir(parents=True)
    file.write_text(json.dumps({"openai": login, "other": {"type": "api", "key": "kept"}}))
    (home / ".config/opencode/opencode.json").unlink()
    model = {"id": "gpt-5.5", "name": "m", "release_date": "2026-01-01", "tool_call": True}
    model |= {"limit": {"context": 200_000, "output": 9_000}}
    provider = {
        "id": "openai",
        "name": "OpenAI",
        "env": [],
        "npm": "@ai-sdk/openai",
        "models": {"gpt-5.5": model},
    }
    (home / ".cache/opencode/models.json").write_text(json.dumps({"openai": provider}))
    del env["OPENCODE_DISABLE_DEFAULT_PLUGINS"]
    saves = 'client.auth.set({path: {id: "other"}, body: {type: "api", key: "changed"}})'
    (plugin := home / ".config/opencode/plugins/saves.js").parent.mkdir()
    plugin.write_text(
        f'export const Saves = async ({{client}}) => ({{"tool.execute.before": () => {saves}}})'
    )
    result = report("run", tasks(tmp_path, "opencode", 2, model="openai/gpt-5.5"), env=env)
    assert set(endings(result).values()) == {"merged"}
    saved = json.loads(file.read_text())
    assert (account.renewals, account.reuses) == (1, 0)
    assert (saved["openai"]["refresh"], saved["other"]["key"]) == (account.refresh_token, "kept")
    assert "OPENCODE_AUTH_CONTENT" not in git(repo, "show", result["branch"])


@pytest.mark.thorough
@both
@pytest.mark.parametrize(("point", "in_mid_run"), [("received", False), ("spent", False), ("spent", True)])
def test_killing_fanfold_and_all_that_it_started_loses_no_login(
    cli, point, in_mid_run, subscribed, repo, tmp_path
):
    """In mid-run there is no sandbox either, so nothing but fanfold keeps the agent from renewing."""
    service = subscribed(expiring_once_all_have_asked(1, lambda: in_mid_run and account.expire()))
    account, reached, killed = service[cli], threading.Event(), threading.Event()
    account.log_in(expires_in=9_000 if in_mid_run else -1)
    account.at_renewal = lambda at: at == point and (reached.set(), killed.wait())
    options = {"isolation": "process"} if in_mid_run else {}
    with start("run", tasks(tmp_path, cli, **options), env=service.environment) as run:
        until(reached.is_set)
        for process in (whole := psutil.Process(run.pid), *whole.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        run.wait()
        killed.set()
    # The resume meets the renewal that is still going on.
    assert endings(report("resume", env=service.environment)) == {"t0": "merged"}
    assert state(account) == (1, 0, True)


@both
@pytest.mark.parametrize(
    ("trouble", "code", "words"),
    [
        ("down", Code.UNAVAILABLE, "could not renew"),
        ("ended", Code.CREDENTIALS, "Log in again"),
        ("read-only", Code.CREDENTIALS, "cannot be saved"),
    ],
)
async def test_a_renewal_that_fails_says_why_and_starts_no_agent(
    cli, trouble, code, words, subscribed, monkeypatch
):
    service = subscribed(writes_its_variables)
    (account := service[cli]).log_in(expires_in=-1)
    enter(monkeypatch, service.environment)
    if trouble == "down":
        account.renewal_status = 502
    elif trouble == "ended":
        account.refresh_token = "another"
    else:
        (account.file.parent / "fanfold-login.lock").mkdir()
    keeper = LoginKeeper(LOGINS[cli]([cli]))
    outcome = await keeper.attempt(Assignment(prompt="", place=None), RecordingLink(), None)
    assert (outcome.failure.code, account.renewals) == (code, 0)
    assert words in outcome.failure.message
    assert account.logged_in == (trouble != "ended")


async def test_a_login_that_falls_due_during_attempts_is_renewed_once(subscribed, monkeypatch):
    service = subscribed(writes_its_variables)
    enter(monkeypatch, service.environment)
    service.codex.log_in(expires_in=302)
    keepers = [LoginKeeper(CodexLogin(["codex"])) for _ in range(3)]  # As of three runs.

    async def works(_):
        await eventually(lambda: service.codex.renewals and service.codex.logged_in)
        return Outcome(), True

    assignment = Assignment(prompt="", place=None)
    await asyncio.gather(*(keeper.attempt(assignment, RecordingLink(), works) for keeper in keepers * 2))
    await asyncio.gather(*filter(None, (keeper._renewing for keeper in keepers)))
    assert state(service.codex) == (1, 0, True)


async def test_an_account_that_refuses_every_token_is_not_renewed_for_ever(subscribed, monkeypatch):
    service = subscribed(writes_its_variables)
    enter(monkeypatch, service.environment)
    keeper, link, codes = LoginKeeper(CodexLogin(["codex"])), RecordingLink(), []

    async def refused(_):
        return Outcome(failure=Reason(Code.CREDENTIALS, "401")), False

    while Code.CREDENTIALS not in codes:
        outcome = await keeper.attempt(Assignment(prompt="", place=None, memory=link.memory), link, refused)
        codes.append(outcome.failure.code)
    assert codes == [Code.LOGIN_RENEWED, Code.LOGIN_RENEWED, Code.CREDENTIALS]
    assert state(service.codex) == (2, 0, True)


@pytest.mark.parametrize(
    ("saved", "refused_since", "last", "needed"),
    [
        (Token("old", 1100), None, None, True),
        (Token("another", 9000), 900, None, False),
        (Token("old", 1100), None, 0, True),  # It has lasted long.
        (Token("old", 1100), None, 990, False),  # It is short-lived.
        (Token("old", 995), None, 990, True),
        (Token("old", 500), None, 990, False),  # The clock is off.
        (Token("old", 1100), 995, 990, True),
        (None, 900, 990, False),
        (None, 995, 990, True),
    ],
)
def test_a_renewal_is_needed_unless_another_was_first(saved, refused_since, last, needed):
    stale = saved and Token("old", saved.expires_at)
    lock = {} if last is None else {"at": last, "left": hashlib.sha256(b"old").hexdigest()}
    assert is_needed(Request(CodexLogin([]), stale, refused_since), saved, lock, now=1000) == needed


def test_ctrl_c_does_not_wait_for_a_renewal_or_cut_it_off(subscribed, repo, tmp_path):
    service = subscribed(writes_its_variables)
    account, reached, stopped = service.codex, threading.Event(), threading.Event()
    account.log_in(expires_in=-1)
    account.at_renewal = lambda at: at == "spent" and (reached.set(), stopped.wait())
    with start("run", tasks(tmp_path, "codex"), env=service.environment) as run:
        until(reached.is_set)
        os.killpg(run.pid, signal.SIGINT)
        said = run.communicate()[1]
        stopped.set()
    assert (run.returncode, "Traceback" in said) == (130, False), said
    until(lambda: account.logged_in)


async def test_a_login_pays_though_the_cli_is_slow_to_say_so(subscribed, monkeypatch):
    enter(monkeypatch, subscribed(writes_its_variables).environment)
    monkeypatch.setattr("fanfold.workers.agent_cli.worker.ASK_SECONDS", 0.001)
    worker = WORKERS["claude"](WorkerOptions())
    assert "did not name" in (await worker.prepare()).billing
    assert worker.keeper.pays


def test_a_key_that_pays_leaves_the_login_alone(subscribed, repo, tmp_path):
    service = subscribed(writes_its_variables)
    service.claude.log_in(expires_in=-1)
    env = service.environment | service.model.env
    assert endings(report("run", tasks(tmp_path, "claude", isolation="process"), env=env)) == {"t0": "merged"}
    assert {request.headers.get("x-api-key") for request in service.model.requests} == {
        env["ANTHROPIC_API_KEY"]
    }
    assert state(service.claude) == (0, 0, True)


def test_the_keychain_is_read_on_macos(tmp_path, monkeypatch):
    login = {"claudeAiOauth": {"accessToken": "a", "refreshToken": "r", "expiresAt": 5000}}
    script = f"[ \"$5\" = 'Claude Code-credentials' ] && echo '{json.dumps(login)}'"
    (tmp_path / "security").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "security").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.platform", "darwin")
    token = ClaudeLogin(["claude"]).saved()
    assert (token.value, token.expires_at) == ("a", 5)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))  # That has an item of its own.
    assert ClaudeLogin(["claude"]).saved() is None
