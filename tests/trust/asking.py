"""A project that asks for things, and what fanfold answers."""

import json

import platformdirs

from tests.in_process import command

DRY = ("--dry-run", "--json")
ONE_TASK = ("run", "-t", "true", "--worker", "shell")


def set_own(text):
    """The user's own config."""
    (platformdirs.user_config_path("fanfold", ensure_exists=True) / "config.toml").write_text(text)


def role_file(name="helper", **keys):
    lines = (f"{key}: {json.dumps(value)}\n" for key, value in {"name": name, **keys}.items())
    return f"---\ndescription: Helps.\n{''.join(lines)}---\nHelp.\n"


def refusal(*args):
    error = json.loads(command(*args, "--json", code=2))["error"]
    assert error["code"] == "untrusted", error
    return error["message"]


def lacking():
    """The file and key of all that `fanfold trust` says a run would be refused for."""
    requests = json.loads(command("trust", "--json"))["requests"]
    return [(each["file"], each["key"]) for each in requests if each["needed"] and not each["trusted"]]


def trust():
    command("trust", "--yes")
