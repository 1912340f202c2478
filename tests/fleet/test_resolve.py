"""Which role, worker and model a task gets, with no model call."""

import json
from pathlib import Path

import pytest

from fanfold import UsageError
from fanfold.core.settings import Settings
from fanfold.core.task import Task
from fanfold.fleet.resolve import fallback_for, resolve_child, resolve_settings, resolve_task
from fanfold.models.prices import price
from fanfold.roles import catalog

CLAUDE, ANTHROPIC = {"worker": "claude"}, {"worker": "native", "model": "anthropic:claude-opus-4-8"}
ROLES = {
    "scout": {"model": "haiku"},
    "borrowed": {"model": "gpt-5.5"},
    "differ": {"tools": ["Bash(git diff:*)", "Agent"]},
    "boss": {"tools": ["Agent(tester)"]},
}


@pytest.fixture
def roles(tmp_path):
    given = {name: {"description": name, "prompt": name, **keys} for name, keys in ROLES.items()}
    return catalog.load(Path(tmp_path), agents=json.dumps(given))


@pytest.fixture
def spec(roles):
    return lambda run, **keys: resolve_task(
        Task(**{"prompt": "x", "name": "x", **keys}), Settings.parse(run), roles
    )


def selected(spec):
    return spec.worker, spec.model


def test_a_runs_limit_is_a_ceiling_and_its_default_is_not(spec):
    assert spec({"worker": "shell"}, timeout=7200).timeout == 7200
    assert spec({"worker": "shell", "timeout": 60}, timeout=7200).timeout == 60


def test_a_runs_model_goes_only_to_the_worker_that_it_was_meant_for(spec):
    claude = {**CLAUDE, "model": "opus"}
    assert selected(spec(claude)) == ("claude", "opus")
    assert (
        selected(spec(claude, worker="codex")) == selected(spec(ANTHROPIC, worker="codex")) == ("codex", None)
    )
    assert selected(spec(claude, model="anthropic:y")) == ("native", "anthropic:y")


@pytest.mark.parametrize("run", [ANTHROPIC, {"worker": "native", "model": "openai:gpt-5.5"}])
def test_each_tier_is_a_priced_model_of_the_runs_provider_and_fast_is_cheapest(spec, run):
    models = [spec(run, model=tier).model.split(":") for tier in ("fast", "sonnet", "DEEP")]
    assert {provider for provider, _ in models} == {run["model"].split(":")[0]}
    fast, standard, deep = (price(model, input_tokens=1000, output_tokens=1000) for _, model in models)
    assert fast < standard < deep


def test_a_roles_tier_follows_the_worker_and_the_users_own_table(spec):
    assert selected(spec(CLAUDE, role="scout")) == ("claude", "haiku")
    assert selected(spec({"worker": "gemini"}, role="scout")) == ("gemini", "flash-lite")
    local = {"worker": "native", "model": "openai-chat:big"}
    assert spec(local, role="scout").model == "openai-chat:big"
    assert "tiers.openai-chat.fast" in spec(local, role="scout").notice
    own = {**local, "tiers": {"openai-chat": {"haiku": "small"}}}
    assert (spec(own, role="scout").model, spec(own, role="scout").notice) == ("openai-chat:small", None)


def test_another_vendors_model_in_a_role_gives_way_with_a_notice(spec):
    assert selected(spec({"worker": "codex"}, role="borrowed")) == ("codex", "gpt-5.5")
    assert spec(CLAUDE, role="borrowed").model is None and "gpt-5.5" in spec(CLAUDE, role="borrowed").notice


def test_the_first_matching_rule_chooses_and_the_tasks_own_keys_win(spec):
    rules = [
        {"when": {"path": "docs/**"}, "model": "fast"},
        {"when": {"keyword": ["flaky test", "테스트"]}, "role": "tester", "worker": "codex"},
        {"when": {"role": "reviewer"}, "worker": "gemini"},
    ]
    run = {**CLAUDE, "routes": rules}
    assert selected(spec(run, prompt="Fix the flaky test in docs/a.md.")) == ("claude", "haiku")
    assert selected(spec(run, owns=["docs/api/**"])) == ("claude", "haiku")
    for prompt in ("Mend the Flaky  Test", "테스트를 고쳐줘"):
        assert (spec(run, prompt=prompt).role.name, spec(run, prompt=prompt).worker) == ("tester", "codex")
    assert spec(run, prompt="Mend the flaky tests").worker == "claude"
    assert spec(run, role="reviewer").worker == "gemini"
    own = spec(run, prompt="flaky test", role="implementer", worker="claude")
    assert (own.role.name, own.worker) == ("implementer", "claude")


def test_a_child_has_no_more_than_its_parent_may_hand_on(spec, roles):
    def child(parent, **keys):
        return resolve_child(Task(prompt="y", **keys), spec(CLAUDE, role=parent), Settings(), roles, ())

    capped = child("differ").role.rights
    assert capped.offers("Bash") and not capped.frees("Bash") and not capped.offers("Write")
    assert child("boss", role="tester").role.rights.offers("Write")
    assert child("lead", role="implementer").role.rights.frees("Bash")
    assert child("explore", role="implementer").read_only
    with pytest.raises(UsageError, match="may not start"):
        child("boss", role="implementer")


@pytest.mark.parametrize("run", [CLAUDE, ANTHROPIC])
def test_a_fallback_may_be_an_acp_agent(spec, run):
    assert selected(fallback_for(spec(run), Settings.parse({"fallback": "acp:goose acp"}))) == (
        "acp:goose acp",
        None,
    )


@pytest.mark.parametrize(("worker", "model"), [("claude", "opus"), ("codex", None)])
def test_a_resume_keeps_the_model_unless_it_changes_the_worker(worker, model):
    earlier = CLAUDE | {"model": "opus"}
    assert selected(resolve_settings({"worker": worker}, earlier)) == (worker, model)
