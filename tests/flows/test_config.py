from pathlib import Path

import pytest
from platformdirs import user_config_path

from fanfold.core.errors import UsageError
from fanfold.flows.config import overlay, read_settings


def test_the_project_wins_over_the_user(save):
    save(user_config_path("fanfold") / "config.toml", 'jobs = 4\ncheck = "make"\n')
    save("fanfold.toml", "Jobs = 3\r\nread-only = true\r\n".encode("utf-16"))
    assert read_settings(Path()) == {"jobs": 3, "check": "make", "read_only": True}


def test_the_nearest_file_wins_and_fanfold_toml_before_pyproject(save):
    save(".git", "")
    save("fanfold.toml", "jobs = 1")
    save("pyproject.toml", "[tool.fanfold]\njobs = 2\nretries = 0")
    save("a/pyproject.toml", "[tool]\nfanfold.jobs = 3")
    save("a/b/pyproject.toml", "[tool.ruff]")
    assert read_settings(Path()) == {"jobs": 1}
    assert read_settings(Path("a/b")) == {"jobs": 3}


def test_nothing_is_read_above_the_repository_or_above_a_folder_outside_one(save):
    save("fanfold.toml", "jobs = 1")
    save("repo/.git/HEAD", "")
    Path(".git").mkdir()
    assert read_settings(Path("repo/src")) == read_settings(Path("plain")) == {}


@pytest.mark.parametrize(
    "content", ['[project\nname = "fanfold"\n# [tool.fanfold]', bytes(range(256)), "tool = 1"]
)
def test_a_broken_pyproject_without_our_table_is_ignored(save, content):
    save("pyproject.toml", content)
    assert read_settings(Path()) == {}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("fanfold.toml", "# jbos = 1\njbos = 2\n", ":2: .*Did you mean 'jobs'"),
        ("fanfold.toml", "retries = 1\njobs = 0\n", ":2: 'jobs' should be greater"),
        ("fanfold.toml", "jobs = 1\njobs = 2\n", ":2: Not valid TOML"),
        ("fanfold.toml", 'jobs = 1\ncheck = "x', ":2: Not valid TOML"),
        ("fanfold.toml", "jobs = " + "[" * 5000, ":1: "),
        ("pyproject.toml", "[tool.other]\njobs = 1\n[tool.fanfold]\njobs = 0\n", ":4: 'jobs'"),
        ("pyproject.toml", "[tool.fanfold]\ncheck = make\n", ":2: Not valid TOML"),
        ("pyproject.toml", "[tool]\nfanfold = 1\n", ":2: .*not a table"),
    ],
)
def test_a_fault_names_its_file_and_line(save, name, text, message):
    save(name, text)
    with pytest.raises(UsageError, match=name + message):
        read_settings(Path())


CLAUDE = {"worker": "claude", "model": "opus"}
NATIVE = {"model": "openai:gpt"}


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        ({"jobs": 1, "check": "a"}, {"jobs": 2, "check": None}, {"jobs": 2, "check": "a"}),
        (CLAUDE, {"worker": "codex"}, {"worker": "codex"}),
        (CLAUDE, {"worker": "claude"}, CLAUDE),
        (CLAUDE, {"model": "haiku"}, {"worker": "claude", "model": "haiku"}),
        (CLAUDE, NATIVE, NATIVE),
        ({"model": "opus"}, {"worker": "claude"}, CLAUDE),
        (NATIVE, {"worker": "claude"}, {"worker": "claude"}),
        (NATIVE, {"worker": "native"}, {"worker": "native", **NATIVE}),
    ],
)
def test_later_layers_win_and_a_model_goes_with_its_worker(lower, upper, expected):
    assert overlay(lower, upper) == expected
