"""Each agent CLI is tried inside its real sandbox, before any spend."""

import json
from pathlib import Path

import pytest

from tests.running import fanfold, task_file


def wrap(service, cli, script):
    """Put a script of the user's in front of the CLI."""
    program = Path(service.environment["PATH"].partition(":")[0], cli)
    real = program.resolve()
    program.unlink()
    program.write_text(f'#!/bin/sh\n{script}\nexec {real} "$@"\n')
    program.chmod(0o755)


@pytest.mark.parametrize(
    ("cli", "script", "said"),
    [
        ("claude", None, "key helper 'cat ~/keys/mine' fails inside the sandbox"),
        ("claude", "cat ~/keys/mine >/dev/null || exit 3", "claude does not start inside the sandbox"),
        ("codex", "[ -e ~/keys/mine ] || export CODEX_HOME=$TMPDIR", "logged in, but not inside the sandbox"),
    ],
)
def test_what_the_sandbox_hides_is_named_with_its_cure(cli, script, said, subscribed, repo, tmp_path):
    service = subscribed(lambda _: "Done.")
    env, keys = service.environment, service.claude.home / "keys"
    keys.mkdir()
    (keys / "mine").write_text("dummy-key")
    if script:
        wrap(service, cli, script)
    else:
        (repo / ".claude").mkdir()
        (repo / ".claude/settings.local.json").write_text(json.dumps({"apiKeyHelper": "cat ~/keys/mine"}))
    tasks = task_file(tmp_path, {"a": "Go.", "b": {"prompt": "echo > b", "worker": "shell"}}, worker=cli)
    refusal = fanfold("run", tasks, env=env, code=2).stderr
    assert said in refusal
    assert "--allow-read" in refusal
    assert not service.model.requests
    fanfold("run", tasks, "--dry-run", "--allow-read", keys, env=env)


def test_doctor_tries_them_too(subscribed, repo):
    service = subscribed(lambda _: "Done.")
    for other in ("gemini", "opencode"):
        Path(service.environment["PATH"].partition(":")[0], other).unlink()
    (service.claude.home / "mine").touch()
    wrap(service, "claude", "cat ~/mine || exit 3")
    service.codex.file.unlink()
    said = " ".join(fanfold("doctor", env=service.environment, code=1).stdout.split())
    assert "✗ worker claude claude does not start inside the sandbox" in said
    assert "- worker codex not logged in" in said


def test_an_unknown_acp_agent_must_be_able_to_save_its_login(home, repo, outside):
    (outside / "mine-acp").write_text("#!/bin/sh\n")
    (outside / "mine-acp").chmod(0o755)
    (home / ".mine").mkdir()
    run = ("run", "-t", "Go.", "--worker", f"acp:{outside / 'mine-acp'}", "--dry-run")
    (home / ".mine/settings.json").write_text('{"theme": "dark"}')
    fanfold(*run)
    (home / ".mine/oauth.json").write_text('{"refresh_token": "dummy"}')
    assert f"Pass --allow-write {home / '.mine'}." in fanfold(*run, code=2).stderr
    fanfold(*run, "--allow-write", home / ".mine")
