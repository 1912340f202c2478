"""Every way to start work goes through `Coordinator.start`, and so meets the same rules."""

import ast
import asyncio
from pathlib import Path

import pytest

import fanfold
from fanfold import Fleet, RunClient, Task, UsageError, reduce, team
from fanfold.fleet.coordinator import StartRules
from fanfold.testing import Call, Shell
from tests.gateway.talking import talking
from tests.running import NATIVE, awaiting

SOURCE = Path(fanfold.__file__).parent


def test_agents_are_made_in_one_place():
    calls = [
        (path.name, function.name)
        for path in SOURCE.rglob("*.py")
        if "fanfold.fleet" in (text := path.read_text())
        for function in ast.walk(ast.parse(text))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Agent"
    ]
    assert calls == [("coordinator.py", "start")]


async def listed(keys, **options):
    async with Fleet(tasks=[Task(prompt="x", **keys)], **options):
        pass


async def spawned(keys, **options):
    async with Fleet(**options) as fleet:
        receipt = await fleet.agent("x", **keys)
    raise UsageError(receipt.reason.code, receipt.reason.message)


async def as_the_runs_worker(keys, **options):
    async with Fleet(tasks=[Task(prompt="x")], **options | keys):
        pass


async def as_a_teammate(keys, **options):
    async with Fleet(**options):
        await team("x", teammates={"one": keys}, lead=None, tasks=["x"])


async def as_a_reducer(keys, **options):
    async with Fleet(**options):
        reason = (await reduce("x", ["a", "b"], **keys)).reason
    raise UsageError(reason.code, reason.message)


@pytest.mark.parametrize("start", [spawned, as_the_runs_worker, as_a_teammate, as_a_reducer])
async def test_a_lambda_is_refused_in_the_same_words(repo, start):
    with pytest.raises(UsageError, match="lambda") as refusal:
        await start({"worker": lambda job: "x"}, worker="shell")
    assert refusal.value.code == "bad_worker"


@pytest.mark.parametrize("start", [listed, spawned, as_the_runs_worker, as_a_teammate, as_a_reducer])
async def test_an_unpriced_model_is_refused_in_the_same_words_and_never_called(repo, scripted, start):
    model = scripted(lambda request: "Done.")
    with pytest.raises(UsageError, match="No price is known for openai-chat:odd"):
        await start({"model": "openai-chat:odd"}, model=NATIVE, budget=1)
    assert not model.requests


@pytest.fixture
def checked(monkeypatch):
    """The names of the specs that the start rules were asked about."""
    names, check = [], StartRules.check
    monkeypatch.setattr(StartRules, "check", lambda self, spec: names.append(spec.name) or check(self, spec))
    return names


async def test_children_reviewers_and_later_landings_meet_the_rules(repo, scripted, checked):
    def script(request):
        if request.prompt == "child" or "diff --git" in request.prompt:
            return '{"approved": true}'
        return [Call("Agent", description="child", prompt="child"), Shell("echo a > a"), "Done."][
            request.turn
        ]

    scripted(script)
    async with Fleet(model=NATIVE, review="reviewer") as fleet:
        handle = fleet.spawn("top", name="top", land=False)
        await handle.wait()
        assert (await handle.land()).merge == "merged"
    assert list(dict.fromkeys(checked)) == ["top", "top/child", "top/review"] and checked.count("top") == 2


async def test_an_approved_task_meets_the_rules_again(repo, marks, checked):
    async with Fleet(worker="shell", gate=True) as fleet:
        fleet.spawn(awaiting("go"), name="other", read_only=True)
        risky = fleet.spawn("echo git push --force", name="risky")
        assert (await risky.wait()).reason.code == "needs_approval"
        assert await asyncio.to_thread(RunClient.find().approve, "risky") == "started"
        (marks / "go").touch()
    assert checked.count("risky") == 2


async def test_a_chat_turn_meets_the_rules(repo, scripted, checked):
    scripted(lambda request: "Hello.")
    async with talking() as talk:
        assert (await talk.ask("hi")).text == "Hello."
    assert checked == ["turn-1"]
