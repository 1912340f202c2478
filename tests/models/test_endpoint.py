import subprocess
import sys

import pytest

from fanfold.core.errors import UsageError
from fanfold.models.endpoint import locate


@pytest.mark.parametrize(
    ("model", "env", "words"),
    [
        (None, {}, "needs --model"),
        ("haiku", {}, "'haiku'. Use anthropic:ID"),
        ("openai:", {}, "cannot use"),
        ("anthropic:x", {"ANTHROPIC_API_KEY": " "}, "Set ANTHROPIC_API_KEY"),
        ("openai:x", {"OPENAI_BASE_URL": "http://localhost:1"}, "Set OPENAI_API_KEY"),
        ("openai-chat:x", {}, "Set OPENAI_API_KEY, or OPENAI_BASE_URL"),
        ("openai:x", {"OPENAI_API_KEY": "a\nb"}, "OPENAI_API_KEY holds a character"),
        ("openai-chat:x", {"OPENAI_BASE_URL": "localhost:11434"}, "OPENAI_BASE_URL must be a URL"),
        ("openai-chat:x", {"OPENAI_BASE_URL": "http://localhost:port"}, "OPENAI_BASE_URL must be a URL"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(monkeypatch, model, env, words):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=words):
        locate(model)


def test_billing_names_the_variable_and_the_host_but_no_secret(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "secret\n")
    assert locate("anthropic:x").billing == "API key in ANTHROPIC_AUTH_TOKEN"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://me:secret@proxy.example:8443/secret")
    assert locate("anthropic:x").billing == "API key in ANTHROPIC_AUTH_TOKEN, at proxy.example:8443"
    assert "secret" not in repr(locate("anthropic:x"))


def test_a_local_server_needs_no_key_and_its_model_may_hold_colons(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:11434/v1")
    endpoint = locate("openai-chat:qwen3:8b")
    assert (endpoint.model, endpoint.billing) == ("qwen3:8b", "no key, at localhost:11434")


def test_importing_the_worker_loads_no_sdk():
    heavy = {"anthropic", "openai", "aiohttp", "httpx2", "genai_prices"}
    code = f"import sys, fanfold.workers.native; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
