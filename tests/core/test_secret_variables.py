import os
import subprocess

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.secrets import WITHOUT_MODEL_KEYS, is_secret, merge_env, passed_on, withheld

SECRET_NAMES = """DB_PASS PGPASSWORD MYSQL_PWD AZURE_PAT GCP_CREDENTIALS AWS_ACCESS_KEY_ID
npm_config__authToken npm_config_//r.test/:_authToken SECRET_KEY_BASE STRIPE_KEY GH_TOKEN_2 SSHPASS
CARGO_REGISTRIES_A_TOKEN TF_TOKEN_app_terraform_io OTEL_EXPORTER_OTLP_HEADERS SLACK_WEBHOOK_URL
apiKey AWS_SECRET_ACCESS_KEY REDISCLI_AUTH"""
PLAIN_NAMES = """PWD OLDPWD TOKENIZERS_PARALLELISM KEYTIMEOUT COREPACK_INTEGRITY_KEYS GIT_AUTHOR_NAME
SSH_AUTH_SOCK GIT_ASKPASS XAUTHORITY MAX_THINKING_TOKENS PASSWORD_STORE_DIR CACHE_KEY MONKEY PATH TOKEN_URL
PYTHON_KEYRING_BACKEND DBUS_SESSION_BUS_ADDRESS PASS_THROUGH"""


@pytest.mark.parametrize("name", (SECRET_NAMES + " " + PLAIN_NAMES).split())
def test_a_name_says_whether_a_variable_is_secret(name):
    assert is_secret(name, "hunter2") == (name in SECRET_NAMES.split())
    assert not is_secret(name, "1")


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ("postgres://me:pw@db.test/app", True),
        ("postgres://me:p/w@db.test/app", True),
        ("redis://:pw@cache.test", True),
        ("postgres://me:pw@localhost.evil.test/app", True),
        ("jdbc:postgresql://db.test/app?password=pw", True),
        ("Server=db.test;User Id=me;Password=pw", True),
        ("me:pw@tcp(db.test:3306)/app", True),
        (f"https://{'a1' * 16}@errors.test/4", True),
        ("ghp_" + "a1" * 18, True),
        ("eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.c2ln", True),
        ("-----BEGIN RSA PRIVATE" + " KEY-----\nabc\n", True),
        ("postgres://me:pw@localhost:5432/app", False),
        ("postgres://me:pw@127.0.0.2/app", False),
        ("postgres://me:pw@[::1]/app", False),
        ("host=localhost password=pw", False),
        ("postgres://me@db.test/app", False),
        ("ssh://git@h.test/a", False),
        ("https://r.test:8080/@scope/a", False),
    ],
)
def test_a_value_says_whether_a_variable_is_secret(value, secret):
    assert is_secret("SOME_DSN", value) == secret


def test_passed_variables_and_model_keys_are_not_withheld(monkeypatch):
    for name in ("A_TOKEN", "B_TOKEN", "OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:pw@r.test/simple")
    passed = ["B_TOKEN", "OPENAI_API_KEY", "NOT_SET"]
    granted = withheld(passed) | passed_on(passed)
    assert "GEMINI_API_KEY" not in granted
    env = merge_env(granted, WITHOUT_MODEL_KEYS)
    assert (env["A_TOKEN"], env["GEMINI_API_KEY"]) == (None, None)
    assert (env["B_TOKEN"], env["OPENAI_API_KEY"]) == ("hunter2", "hunter2")
    assert env["PIP_INDEX_URL"] == "https://r.test/simple"


def test_git_keeps_its_other_numbered_settings(monkeypatch):
    pairs = [
        ("http.extraheader", "A: hunter2"),
        ("url.https://a:hunter2@h.test.insteadOf", "h:"),
        ("a.b", "c"),
    ]
    monkeypatch.setenv("GIT_CONFIG_COUNT", "3")
    for number, (key, value) in enumerate(pairs):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{number}", key)
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{number}", value)
    env = {name: value for name, value in (os.environ | withheld([])).items() if value is not None}
    assert "hunter2" not in str(env)
    assert subprocess.check_output(["git", "config", "a.b"], env=env) == b"c\n"


@pytest.mark.parametrize("given", ["A=hunter2", "postgres://me:hunter2@h.test", "ghp_" + "hunter2" * 6, ""])
def test_a_value_in_place_of_a_name_is_refused_and_not_shown(given):
    with pytest.raises(UsageError, match="--env takes") as refusal:
        passed_on([given])
    assert "hunter2" not in str(refusal.value)
