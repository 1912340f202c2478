"""The opencode worker, with a script in the place of OpenCode."""

import json
import time

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import WorkerOptions
from fanfold.core.role import Role
from fanfold.core.values import Usage
from tests.workers.cli_attempts import allowing
from tests.workers.staged_fakes import fake as fake
from tests.workers.staged_fakes import save
from tests.workers.test_fake_clis import emit

PROGRAM = "opencode"
CONFIG, LOGINS = ".config/opencode/opencode.jsonc", ".local/share/opencode/auth.json"
READY = {"type": "fanfold_ready"}


def step(*events, cost=0.5, model="own/model", reason="stop"):
    provider, _, name = model.partition("/")
    tokens = {"input": 60, "output": 15, "reasoning": 5, "cache": {"read": 30, "write": 10}}
    return emit(
        READY,
        {"type": "fanfold_asking", "sessionID": "ses_1", "model": name, "provider": provider},
        {"type": "step_start"},
        *events,
        {"type": "step_finish", "part": {"reason": reason, "tokens": tokens, "cost": cost}},
    )


def says(text):
    return {"type": "text", "part": {"text": text}}


def uses(tool, given, **state):
    state = {"status": "error" if "error" in state else "completed", "input": given, **state}
    return step(
        {"type": "tool_use", "part": {"tool": tool, "callID": "1", "state": state}}, reason="tool-calls"
    )


def fails(name="APIError", **data):
    return f"{emit({'type': 'error', 'error': {'name': name, 'data': data}})}exit 1"


async def test_the_last_step_answers_and_all_are_added_up(fake):
    outcome = await fake.run(step(says("First."), reason="tool-calls") + step(says("Done.")))
    assert (outcome.text, outcome.failure, outcome.doubt) == ("Done.", None, None)
    assert fake.link.usage == Usage(200, 40, 1.0)


@pytest.mark.parametrize(("model", "priced"), [("own/model", False), ("openai/gpt-5", True)])
async def test_a_cost_of_zero_becomes_the_list_price_or_unknown(fake, model, priced):
    await fake.run(step(says("Done."), cost=0, model=model))
    assert fake.link.usage.cost_usd > 0 if priced else fake.link.usage.cost_usd is None


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (fails(message="Slow down.", statusCode=429), "rate_limited"),
        (fails(message="You exceeded your current quota.", statusCode=429), "quota"),
        (fails("ProviderAuthError", message="No key."), "credentials"),
        (fails(message="Cannot connect to API: Unable to connect."), "unavailable"),
        (f"{emit({'type': 'fanfold_out_of_turns'})}sleep 600", "max_turns"),
        (f"{emit({'type': 'step_start'})}sleep 600", "no_plugin"),
        (
            uses("write", {"filePath": "a"}, error="The user rejected permission") + step(says("Ok.")),
            "denied",
        ),
        (step(says("Next I will"), reason="tool-calls"), "no_result"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
async def test_a_failure_gets_its_reason(fake, script, code):
    assert (await fake.run(script)).failure.code == code


@pytest.mark.parametrize("reported", [True, False])
async def test_a_call_was_not_offered_if_the_plugin_says_so_and_not_by_its_words(fake, reported):
    report = emit({"type": "fanfold_not_offered", "callID": "1"}) if reported else ""
    failed = uses("write", {"filePath": "a"}, error="Any words." if reported else "write is not on offer.")
    outcome = await fake.run(report + failed + step(says("Done.")))
    assert (outcome.failure and outcome.failure.code) == ("denied" if reported else None)
    assert len(fake.link.denials) == reported


async def test_a_failed_last_command_is_a_doubt_and_a_retry_slows_the_run(fake):
    retry = {"type": "fanfold_retry", "attempt": 1, "message": "Wait.", "next": (time.time() + 100) * 1000}
    failed = uses("bash", {"command": "make"}, output="No rule.", metadata={"exit": 2})
    outcome = await fake.run(emit(retry) + failed + step(says("Done.")))
    assert (outcome.failure, outcome.doubt.code) == (None, "tool_error")
    assert [0 < wait <= 100 for wait in fake.link.refusals] == [True]


@pytest.mark.parametrize("moves", [True, False])
async def test_a_session_from_another_tree_is_moved_here_or_else_not_used(fake, moves):
    record = {"worker": "opencode", "session": "ses_1", "sessions": "own", "folder": "/elsewhere"}
    await fake.run(f"[ $1 = run ] || exit {int(not moves)}\n{step()}", memory=[record], follow_up="More.")
    assert fake.arguments[:2] == ["export", "ses_1"] and ("--session" in fake.arguments) == moves
    assert fake.env["OPENCODE_DB"].endswith("fanfold-sessions/own/opencode.db")


async def test_only_the_plugin_grants_tools_and_only_those_of_the_role(fake, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"plugin": ["mine"], "model": "own/model"}')
    role = Role(rights=allowing("Read", "Write", "Bash"), effort="high")
    await fake.run('cp "$FANFOLD_OPENCODE" "$SEEN"', role=role, read_only=True, briefing="Mind {env:HOME}.")
    config, given = json.loads(fake.env["OPENCODE_CONFIG_CONTENT"]), (fake.seen / "plugin.json").read_text()
    assert config["plugin"][0] == "mine" and config["agent"]["fanfold"]["permission"] == {"*": "deny"}
    assert json.loads(given)["tools"] == ["read"] and "Mind {env:HOME}." in given
    assert {json.loads(given)["permission"][tool] for tool in ("edit", "bash", "task", "grep")} == {"deny"}
    assert fake.arguments[-4:] == ["--model", "own/model", "--variant", "high"]


@pytest.mark.parametrize(
    ("options", "login", "withhold", "paid", "passed"),
    [
        ({}, None, False, "API key in OPENAI_API_KEY", {"OPENAI_API_KEY"}),
        ({}, None, True, "no key or login found", set()),
        ({}, "oauth", True, "subscription login", set()),
        ({"apiKey": "{env:OWN_KEY}"}, "api", False, "API key in OWN_KEY", {"OWN_KEY"}),
        ({"apiKey": "secret", "baseURL": "http://me:secret@proxy/v1"}, None, True, "through proxy", set()),
    ],
)
async def test_it_says_who_pays_and_gets_only_that_key(
    fake, monkeypatch, options, login, withhold, paid, passed
):
    save(
        CONFIG,
        f"// Mine\n{json.dumps({'model': 'openai/gpt-5', 'provider': {'openai': {'options': options}}})}",
    )
    save(LOGINS, {"openai": {"type": login}})
    keys = {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", *passed}
    for name in keys:
        monkeypatch.setenv(name, "secret")
    terms = await fake.terms(withhold_key=withhold)
    assert terms.billing.endswith(paid) and "secret" not in terms.billing
    assert (terms.provider, terms.priced) == ("openai", True)
    await fake.run("", options=WorkerOptions(withhold_key=withhold))
    assert keys & {*fake.env} == passed


async def test_a_model_needs_its_provider_and_no_model_is_remarked_on(fake):
    with pytest.raises(UsageError, match="PROVIDER/ID"):
        await fake.terms(model="gpt-5")
    assert "--model" in (await fake.terms()).notices[0]


@pytest.mark.parametrize(
    ("path", "text"), [(".opencode/plugins/a.ts", ""), ("opencode.jsonc", '{"plugin": ["a"],}')]
)
async def test_a_plugin_in_the_tree_refuses_a_limited_role(fake, path, text):
    (fake.root / path).parent.mkdir(parents=True, exist_ok=True)
    (fake.root / path).write_text(text)
    failure = (await fake.run(step(says("Done.")), role=Role(rights=allowing("Read")))).failure
    assert failure.code == "role_unenforced" and path in failure.message and not any(fake.seen.iterdir())
    assert (await fake.run(step(says("Done.")))).failure is None


async def test_the_plugin_has_each_file_of_a_call_checked(fake):
    await fake.run("", role=Role(rights=allowing("Edit(src/**)")))

    async def allowed(tool, **args):
        return (await fake.link.hooks({"moment": "before", "tool": tool, "args": args}))["allowed"]

    assert await allowed("edit", filePath="src/a")
    assert await allowed("apply_patch", patchText="*** Update File: src/a\n@@\n*** Add File: src/b\n+b")
    assert not await allowed("write", filePath="a", file_path="src/a")
    assert not await allowed("write", filePath="src/.opencode/plugin/a.js")
    for patch in ("*** Update File: src/a\n*** Move to: a", "*** Add File: src/a\n*** Delete File: a", ""):
        assert not await allowed("apply_patch", patchText=patch)
