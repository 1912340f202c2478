"""Behaviour that other tests show in one layer, seen here through a whole run."""

import asyncio
import json
import shutil

import pytest

from fanfold.core.conversation import ModelError
from fanfold.models.retry import delay
from fanfold.testing import Call, Refuse, Shell
from tests.in_process import command
from tests.repos import git
from tests.running import NATIVE, by_name, run
from tests.workers.test_fake_clis import answers


@pytest.fixture
def claude(tmp_path, monkeypatch, marks):
    """`claude(script)` makes a shell script the only agent CLI. It leaves a mark at each start."""
    (programs := tmp_path / "bin").mkdir()
    for name in ("git", "sh", "bash", "touch", "cat"):
        (programs / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(programs))

    def install(script):
        start = '#!/bin/sh\ncase $1 in auth) exit;; esac\necho >> "$MARKS/starts"\n'
        (programs / "claude").write_text(start + script)
        (programs / "claude").chmod(0o755)

    return install


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(("answer", "code"), [("", "no_answer"), ("You've hit your limit", "quota")])
async def test_a_cli_that_exits_0_with_no_real_answer_is_not_done(repo, claude, answer, code, read_only):
    claude(answers("claude", answer))
    (task,) = (await run({"a": "Work"}, worker="claude", read_only=read_only, retries=0))["tasks"]
    assert (task["ok"], task["reason"]["code"]) == (False, code)


async def test_a_cli_that_is_not_logged_in_is_started_once_and_quoted(repo, claude, marks):
    claude("echo 'Invalid API key · Please run /login'; exit 1")
    result = await run({"a": "Work", "b": "More"}, worker="claude", jobs=1)
    assert "claude" in result["reason"]["message"] and "Please run /login" in result["reason"]["message"]
    assert (marks / "starts").read_text() == "\n"


async def test_a_reviewer_that_approves_and_then_crashes_has_not_approved(repo, claude, marks):
    claude(answers("claude", '{"approved": true}') + "kill -9 $$")
    result = await run({"a": "touch a"}, review="reviewer", review_with="claude", retries=0)
    assert (result["tasks"][0]["merge"], result["branch"]) == ("rejected", None)
    assert by_name(result)["a/review"]["reason"]["code"] == "crashed"


@pytest.mark.thorough
async def test_the_default_limits_bound_agents_that_call_fanfold_from_a_shell(repo, scripted):
    plan = dict.fromkeys(["whyParallel", "whyNotLocal", "independence", "expectedReceiptShape"], "Because")
    wide = f"fanfold map 'Copy {{item}}' $(seq 33) --plan '{json.dumps(plan | {'maxInlineTokens': 50})}'"
    model = scripted(
        lambda request: (
            "Done." if request.step else Shell(wide if request.prompt == "Wide" else "fanfold run -t Deeper")
        )
    )
    result = await run({"wide": "Wide", "deep": "Deep"}, model=NATIVE)
    assert list(by_name(result)) == ["wide", "deep", "deep/deeper", "deep/deeper/deeper"]
    told = [request.results[0] for request in model.requests if request.step]
    refusals = [text.strip() for text in told if text.startswith("Exit code 2\n")]
    assert [text.endswith("Do the work yourself.") for text in refusals] == [True, True], told


def test_calls_that_are_refused_together_do_not_return_together():
    waits = {delay(ModelError("rate_limited", "", 10), 1, chance) for chance in (0, 0.5, 1)}
    assert len(waits) == 3 and min(waits) >= 10


async def test_an_agents_message_to_a_wrong_name_lists_the_right_ones(repo, home, scripted):
    turns = [
        Call("Agent", description="helper", prompt="Help"),
        [Call("SendMessage", to=name, message="Hello") for name in ("hepler", "../x")],
        "Done.",
    ]
    model = scripted(lambda request: "Done." if request.prompt == "Help" else turns[request.turn])
    _, helper = (await run({"a": "Lead"}, model=NATIVE, read_only=True))["tasks"]
    listed = [text.partition("You can reach: ")[2] for text in model.requests[-1].results]
    assert listed == [f"{helper['nickname']}."] * 2
    assert not [*home.rglob("x"), *home.rglob("hepler")]


def test_the_users_diff_settings_change_neither_a_patch_nor_apply(repo):
    asyncio.run(run({"a": "echo d >> config.txt"}))
    plain = command("diff")
    for key, value in {"diff.external": "false", "diff.noprefix": "true", "color.ui": "always"}.items():
        git(repo, "config", key, value)
    assert command("diff") == plain and "+++ b/config.txt" in plain
    command("apply")
    assert (repo / "config.txt").read_text().endswith("d\n")


async def test_a_resumed_agent_keeps_its_own_model_role_and_tools(repo, scripted):
    replies = iter([Call("Read", file_path="README.md"), Refuse(401), "Done."])
    model = scripted(lambda request: next(replies))
    tasks = {"a": {"prompt": "Look", "role": "explore", "model": "openai-chat:gpt-4o"}}
    paused = await run(tasks, model=NATIVE)
    assert (await run(tasks, model="openai-chat:other", role="implementer", resume=paused["run"]))[
        "status"
    ] == "done"
    first, _, last = model.requests
    assert (last.model, last.turn, last.system, last.tools) == ("gpt-4o", 1, first.system, first.tools)
    assert "Write" not in last.tools
