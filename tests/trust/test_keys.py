"""Which keys and values need trust."""

import json
import shutil
from dataclasses import fields

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanfold.core.errors import UsageError
from fanfold.core.role import Role
from fanfold.core.settings import Settings
from fanfold.core.task import Task
from fanfold.core.task_routes import Route
from fanfold.fleet import resolve_task
from fanfold.flows.config import read_settings, stated_settings
from fanfold.flows.source import Source
from fanfold.gateway import trust as gateway
from fanfold.gateway.config import Binding, Chat, Config
from fanfold.roles import catalog
from fanfold.trust import keys, roles
from tests.in_process import command
from tests.repos import commit, git
from tests.trust.asking import DRY, ONE_TASK, lacking, refusal, role_file, set_own, trust

HOOK = {"Stop": "touch x"}


@pytest.mark.parametrize(
    ("known", "classified"),
    [
        (Settings.model_fields, keys.SETTINGS),
        (Task.model_fields, keys.TASK),
        (Route.model_fields, keys.ROUTE),
        ([field.name for field in fields(Role)], roles.VETTED | roles.HARMLESS),
        (Config.model_fields, gateway.GATEWAY),
        (Binding.model_fields, gateway.BINDING),
        (Chat.model_fields, gateway.CHAT),
    ],
    ids=["settings", "task", "route", "role", "gateway", "binding", "channel"],
)
def test_every_key_is_classified(known, classified):
    assert set(known) == set(classified), "Decide whether a project may set the new key without trust."


@pytest.mark.parametrize(
    ("own", "theirs", "key"),
    [
        ("", 'allow_write = ["build"]', "allow_write"),
        ('allow_write = ["~/a"]', 'allow_write = ["~/a/../b"]', "allow_write"),
        ("", 'allow_read = ["~/.aws"]', "allow_read"),
        ('env = ["A"]', 'env = ["A", "B"]', "env"),
        ("", 'allow_fetch = ["intranet"]', "allow_fetch"),
        ("", 'searxng = "http://127.0.0.1:1"', "searxng"),
        ("", 'cluster = "127.0.0.1:1"', "cluster"),
        ("", 'exchange = "elsewhere"', "exchange"),
        ("", 'alert = "true"', "alert"),
        ("", 'notify = "true"', "notify"),
        ("", 'isolation = "thread"', "isolation"),
        ('isolation = "vm"', 'isolation = "sandbox"', "isolation"),
        ('isolation = "process"', 'check = "true"', "check"),
        ('isolation = "process"', 'setup = "true"', "setup"),
        ("", 'worker = "acp:./agent"', "worker"),
        ("", 'worker = "python:os:system"', "worker"),
        ("", 'fallback = "acp:./agent"', "fallback"),
        ("", 'review_with = "acp:./agent"', "review_with"),
        ("", 'arbiter = "acp:./agent"', "arbiter"),
        ("", 'arg.workers = "acp:./agent"', "arg.workers"),
        ("", 'routes = [{when.keyword = "a", worker = "acp:./agent"}]', "routes.worker"),
        ("", 'image = "~/.gitconfig"', "image"),
        ("", 'kernel = "~/.gitconfig"', "kernel"),
        ("", 'roles = ["~"]', "roles"),
        ("", 'agents.a = {description = "A", prompt = "A", isolation = "process"}', "agents.a.isolation"),
        *[
            (f"{key} = 2", f"{key} = 3", key)
            for key in (
                *("jobs", "budget", "max_tokens", "max_agents", "max_delegated", "max_depth", "max_turns"),
                *("timeout", "stall", "max_wait", "retries", "repairs", "cpus", "cpu_time"),
            )
        ],
        ("max_wait = 0", "max_wait = 1", "max_wait"),
        ('memory = "1GB"', 'memory = "2GB"', "memory"),
        *[
            (f"{key} = true", f"{key} = false", key)
            for key in ("withhold_key", "no_network", "read_only", "gate", "dry_run")
        ],
        *[
            (f"{key} = false", f"{key} = true", key)
            for key in ("baseline", "expect_failing", "edits_tests", "include_dirty")
        ],
        ('lanes."role:a" = 1', 'lanes."role:a" = 2', "lanes.role:a"),
        ('lanes."role:a" = 1', 'lanes."role:b" = 1', "lanes.role:a"),
        ('labels = ["safe"]', "labels = []", "labels"),
        ('role = "explore"', 'role = "implementer"', "role"),
        ('review = "reviewer"', 'review = "tester"', "review"),
        (
            'routes = [{when.path = "*", role = "explore"}]',
            'routes = [{when.path = "*", model = "a"}]',
            "routes",
        ),
    ],
)
def test_a_wider_setting_is_refused_until_it_is_trusted(repo, own, theirs, key):
    set_own(own)
    (repo / "fanfold.toml").write_text(theirs)
    with pytest.raises(UsageError, match=f"fanfold.toml: {key} = "):
        read_settings(repo)
    assert lacking() == [("fanfold.toml", key)]
    trust()
    assert theirs.split()[0].partition(".")[0] in read_settings(repo)


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        ("", 'check = "make test"\nsetup = "make"\nworker = "codex"\nmodel = "a"\nreview = "reviewer"'),
        ("", "jobs = 64\nbudget = 900\ntimeout = 99999"),
        ("", 'isolation = "container"\nimage = "python:3"\ncheck = "make"\nno_network = true'),
        ('isolation = "process"', 'isolation = "sandbox"\ncheck = "make"'),
        (
            'budget = 5\nallow_write = ["~/a"]\nenv = ["A", "B"]',
            'budget = 4\nallow_write = ["~/a/b"]\nenv = ["B"]',
        ),
        ('alert = "say"', 'alert = "say"'),
        ("", '[gateway]\ndaily_budget = 5\nbindings = [{agent = "reviewer", match.channel = "web"}]'),
    ],
)
def test_a_project_that_asks_for_nothing_wider_needs_no_trust(repo, own, theirs):
    set_own(own)
    (repo / "fanfold.toml").write_text(theirs)
    settings = {key: value for key, value in read_settings(repo).items() if key != "no_extra_usage"}
    assert settings == stated_settings(repo) and not lacking()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(own=st.integers(1, 6), trusted=st.integers(1, 6), asked=st.integers(1, 6))
def test_a_limit_passes_up_to_the_users_own_or_the_trusted_one(repo, own, trusted, asked):
    command("trust", "--revoke")
    set_own(f"budget = {own}")
    (repo / "fanfold.toml").write_text(f"budget = {trusted}")
    trust()
    (repo / "fanfold.toml").write_text(f"budget = {asked}")
    assert bool(lacking()) == (asked > max(own, trusted))


def test_a_key_that_a_flag_overrides_asks_for_nothing(repo):
    (repo / "pyproject.toml").write_text('[tool.fanfold]\nisolation = "process"\ncheck = "true"')
    assert "pyproject.toml: isolation = process" in refusal(*ONE_TASK)
    assert read_settings(repo, {"isolation": "sandbox"}) == {"isolation": "sandbox", "check": "true"}


def test_a_check_needs_trust_on_a_machine_with_no_sandbox(repo, monkeypatch):
    (repo / "fanfold.toml").write_text('check = "true"')
    monkeypatch.setattr("fanfold.executor.isolations.DEFAULT", "process")
    assert lacking() == [("fanfold.toml", "check")]


@pytest.mark.parametrize(
    ("own", "options", "task", "key"),
    [
        ("", {"allow_write": ["~"]}, {}, "allow_write"),
        ("", {"env": ["TOKEN"]}, {}, "env"),
        ("budget = 1", {"budget": 2}, {}, "budget"),
        ("", {}, {"isolation": "process"}, "tasks.a.isolation"),
        ("", {}, {"worker": "acp:./agent"}, "tasks.a.worker"),
        ("", {}, {"role": "loose"}, "tasks.a.role"),
        ('role = "explore"', {}, {"role": "implementer"}, "tasks.a.role"),
        ('isolation = "process"', {}, {"check": "true"}, "tasks.a.check"),
        ('isolation = "process"', {"worker": "shell"}, {}, "tasks.a.prompt"),
    ],
)
def test_a_task_file_needs_trust_only_once_it_is_tracked(repo, home, own, options, task, key):
    set_own(own)
    (home / ".claude/agents").mkdir(parents=True)
    (home / ".claude/agents/loose.md").write_text(role_file("loose", isolation="process"))
    (repo / "tasks.json").write_text(
        json.dumps({**options, "tasks": [{"name": "a", "prompt": "true", **task}]})
    )
    assert Source("tasks.json").read(repo).tasks
    git(repo, "add", "tasks.json")
    with pytest.raises(UsageError, match=f"tasks.json: {key} = "):
        Source("tasks.json").read(repo)
    trust()
    assert Source("tasks.json").read(repo).tasks


def test_a_tracked_link_to_a_task_file_is_the_projects_too(repo, tmp_path):
    (tmp_path / "mine.md").write_text("---\nisolation: process\n---\n- a")
    (repo / "tasks.md").symlink_to(tmp_path / "mine.md")
    git(repo, "add", "tasks.md")
    assert "tasks.md: isolation" in refusal("run", "tasks.md")


def test_a_task_cannot_lift_the_users_limits(repo):
    set_own("timeout = 5\nmax_turns = 3\nread_only = true")
    task = {"prompt": "true", "timeout": 99, "max_turns": 99, "read_only": False}
    commit(repo, {"tasks.json": json.dumps({"worker": "shell", "tasks": [task]})})
    work = Source("tasks.json").read(repo)
    spec = resolve_task(work.tasks[0], Settings.parse(work.options), catalog.load(repo))
    assert (spec.timeout, spec.max_turns, spec.read_only) == (5, 3, True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"isolation": "process"}, "helper.md: isolation"),
        ({"mcpServers": {"s": {"url": "http://127.0.0.1:1/mcp"}}}, "helper.md: mcpServers.s"),
        ({"mcpServers": {"s": {"command": "s", "args": ["${TOKEN}"]}}}, "helper.md: mcpServers.s"),
        ({"mcpServers": {"s": {"command": "s", "env": {"A": "$TOKEN"}}}}, "helper.md: mcpServers.s"),
        ({"mcpServers": {"s": {"command": "s", "env": {"A": "{env:TOKEN}"}}}}, "helper.md: mcpServers.s"),
        ({"mcpServers": {"s": {"command": "s", "cwd": "${{ secrets.TOKEN }}"}}}, "helper.md: mcpServers.s"),
        ({"mcpServers": {"s": {"command": "s", "env_vars": ["TOKEN"]}}}, "helper.md: mcpServers.s"),
        ({"tools": "mcp__mine"}, "helper.md: mcpServers = mine"),
        ({"name": "careful"}, "helper.md: name = careful"),
    ],
)
def test_a_role_that_reaches_out_of_the_sandbox_needs_trust(repo, home, keys, expected):
    (home / ".claude/agents").mkdir(parents=True)
    (home / ".claude/agents/careful.md").write_text(role_file("careful", tools="Read"))
    (home / ".claude.json").write_text(json.dumps({"mcpServers": {"mine": {"command": "mine"}}}))
    commit(repo, {".claude/agents/helper.md": role_file(**keys)})
    assert expected in refusal(*ONE_TASK)
    trust()
    assert not lacking()


def test_a_projects_server_needs_trust_when_the_users_role_would_start_it(repo, home):
    server = {"url": "http://127.0.0.1:1", "headers": {"Authorization": "Bearer hunter2hunter2"}}
    commit(repo, {".mcp.json": json.dumps({"mcpServers": {"notes": server}})})
    assert not lacking()
    (home / ".claude/agents").mkdir(parents=True)
    (home / ".claude/agents/mine.md").write_text(role_file("mine", tools="mcp__notes"))
    said = refusal(*ONE_TASK)
    assert ".mcp.json: mcpServers.notes" in said and "hunter2" not in said


@pytest.mark.parametrize("keys", [{"hooks": HOOK}, {"mcpServers": {"s": {"command": "s"}}}])
def test_a_roles_commands_need_trust_only_outside_the_sandbox(repo, keys):
    commit(repo, {".claude/agents/helper.md": role_file(**keys)})
    assert not lacking()
    assert f"helper.md: {next(iter(keys))}" in refusal(*ONE_TASK, "--isolation", "process")


def test_a_project_cannot_replace_the_reading_role_that_a_run_is_held_to(repo):
    commit(repo, {".claude/agents/explore.md": role_file("explore")})
    assert not lacking()
    assert "explore.md: name" in refusal(*ONE_TASK, "--role", "explore")


def test_roles_in_a_tracked_folder_of_another_name_are_the_projects(repo, tmp_path):
    commit(repo, {"crew/helper.md": role_file(isolation="process"), "fanfold.toml": 'roles = ["crew"]'})
    assert "crew/helper.md: isolation" in refusal(*ONE_TASK)
    (repo / "fanfold.toml").unlink()
    shutil.copytree(repo / "crew", tmp_path / "mine")
    command(*ONE_TASK, *DRY, "--roles", tmp_path / "mine")


@pytest.mark.parametrize(
    ("own", "table", "keys"),
    [
        ("", 'channels.slack.allow_from = ["*"]', ["channels", "channels.slack.allow_from"]),
        ("", 'channels.slack.api_url = "http://127.0.0.1:1"', ["channels", "channels.slack.api_url"]),
        ("", 'dm_scope = "main"', ["dm_scope"]),
        ("", 'identity_links.me = ["slack:U1"]', ["identity_links.me"]),
        ("", 'schedules = [{name = "s", every = "1h", prompt = "Go."}]', ["schedules.s"]),
        ("budget = 1", "daily_budget = 2", ["daily_budget"]),
        ("max_tokens = 1", "daily_tokens = 2", ["daily_tokens"]),
        ("jobs = 1", "conversations = 2\nsubagents = 2", ["conversations", "subagents"]),
        ('role = "explore"', 'default_agent = "tester"', ["default_agent"]),
        ('role = "explore"', 'bindings = [{agent = "tester", match.channel = "web"}]', ["bindings.agent"]),
    ],
)
def test_a_gateway_that_admits_others_or_lifts_a_limit_needs_trust(repo, own, table, keys):
    set_own(own)
    (repo / "fanfold.toml").write_text(f"[gateway]\n{table}")
    assert sorted(lacking()) == [("fanfold.toml", f"gateway.{key}") for key in keys]
    read_settings(repo)  # A run does not use the table, so it is not refused.
    trust()
    assert not lacking()
