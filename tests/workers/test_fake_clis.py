"""What the real CLIs cannot be made to do on demand, with small programs in their place."""

import asyncio
import json
import os
import shlex
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.errors import UsageError
from fanfold.core.protocols import WorkerOptions
from fanfold.core.secrets import MODEL_KEYS
from fanfold.core.values import Usage
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.workers.agent_cli import events as cli_events
from fanfold.workers.agent_cli import worker as cli_worker
from fanfold.workers.agent_cli.events import JsonLines
from tests.workers.cli_attempts import WORKERS, attempt

both = pytest.mark.parametrize("name", WORKERS)


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """`fake(name, script)` makes a shell script the only agent CLI on PATH."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for tool in ("cat", "env", "sleep"):
        (programs / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(programs))

    def install(name, script, status="exit"):
        (programs / name).write_text(f"#!/bin/sh\ncase $1 in auth|login) {status};; esac\n{script}\n")
        (programs / name).chmod(0o755)

    return install


@pytest.mark.parametrize(("code", "pages"), [(200, {"https://a.example/"}), (301, set()), (404, set())])
async def test_claude_reports_the_pages_that_it_really_got(fake, tmp_path, code, pages):
    use = {"type": "tool_use", "id": "1", "name": "WebFetch", "input": {"url": "https://a.example/"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Some text"}
    events = [
        {"type": "assistant", "message": {"content": [use]}},
        {"type": "user", "message": {"content": [result]}, "tool_use_result": {"code": code}},
    ]
    fake("claude", "\n".join(f"echo {shlex.quote(json.dumps(event))}" for event in events))
    await attempt("claude", tmp_path, link=(link := RecordingLink()))
    assert link.pages == pages


def emit(*events):
    return "".join(f"printf '%s\\n' {shlex.quote(json.dumps(event))}\n" for event in events)


def answers(name, text, tokens=10):
    usage = {"input_tokens": tokens, "output_tokens": 1}
    if name == "claude":
        return emit(
            {"type": "system", "subtype": "init", "session_id": "s"},
            {"type": "result", "subtype": "success", "result": text, "usage": usage},
        )
    return emit(
        {"type": "thread.started", "thread_id": "s"},
        {"type": "item.completed", "item": {"type": "agent_message", "text": text}},
        {"type": "turn.completed", "usage": usage},
    )


@both
async def test_a_missing_program_is_named_before_any_attempt(name, fake):
    with pytest.raises(UsageError, match=f"`{name}`, which is not on PATH"):
        await WORKERS[name](WorkerOptions()).prepare()


@both
@pytest.mark.parametrize("status", ["sleep 600", "echo '[1, 2]'; exit 9"])
async def test_a_slow_or_odd_cli_still_works(name, status, fake, tmp_path, monkeypatch):
    monkeypatch.setattr(cli_worker, "ASK_SECONDS", 0.1)
    fake(name, f"sleep 0.3\n{answers(name, 'Here.')}", status)
    assert "did not name" in (await WORKERS[name](WorkerOptions()).prepare()).billing
    outcome = await attempt(name, tmp_path)
    assert (outcome.text, outcome.failure, outcome.doubt) == ("Here.", None, None)


@pytest.mark.parametrize(
    ("name", "chosen", "configured", "priced"),
    [
        ("claude", None, None, True),
        ("claude", "sonnet[1m]", "unheard-of", True),
        ("claude", "claude-opus-5-99", None, True),
        ("claude", None, "unheard-of", False),
        ("codex", None, None, None),
        ("codex", None, "gpt-5-mini", True),
        ("codex", "unheard-of", "gpt-5-mini", False),
    ],
)
async def test_terms_name_the_provider_and_say_if_cost_is_known(name, chosen, configured, priced, fake, home):
    fake(name, "")
    (home / f".{name}").mkdir()
    if configured and name == "claude":
        (home / ".claude/settings.json").write_text(json.dumps({"model": configured}))
    elif configured:
        (home / ".codex/config.toml").write_text(f'model = "{configured}"')
    terms = await WORKERS[name](WorkerOptions(model=chosen)).prepare()
    assert (terms.provider, terms.priced) == ({"claude": "anthropic", "codex": "openai"}[name], priced)


async def test_billing_names_a_chatgpt_login_and_shows_no_password(fake, home):
    fake("codex", "", "echo Logged in using ChatGPT >&2; exit")
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text('openai_base_url = "http://me:secret@127.0.0.1/v1?key=secret"')
    terms = await WORKERS["codex"](WorkerOptions()).prepare()
    assert terms.billing == "subscription login, through 127.0.0.1"


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ("echo 'Invalid API key · Please run /login'; exit 1", "credentials", "Invalid API key"),
        ("echo 'Not logged in' >&2", "credentials", "Not logged in"),
        ("echo 'unknown option' >&2; exit 2", "exit_code", "code 2: unknown option"),
        ("echo 'last words' >&2; kill -9 $$", "crashed", "SIGKILL: last words"),
        ("true", "no_result", "without a result"),
    ],
)
async def test_a_cli_that_ends_badly_is_named_with_its_own_words(script, code, words, fake, tmp_path):
    fake("claude", script)
    failure = (await attempt("claude", tmp_path)).failure
    assert failure.code == code
    assert failure.message.startswith("claude") and words in failure.message


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("API Error: 429 Too Many Requests", "rate_limited"),
        ("API Error: Rate limit reached", "rate_limited"),
        ("Rate limit exceeded. Please try again later.", "rate_limited"),
        ("Claude AI usage limit reached|1798228060", "quota"),
        ("You've hit your session limit · resets 3pm", "quota"),
        ("Rate limit added to the login route.", None),
        ("Rate limit exceeded errors are now retried.", None),
        ("The server now answers 429 Too Many Requests.", None),
    ],
)
async def test_an_answer_that_is_only_a_limit_message_is_a_failure(answer, code, fake, tmp_path):
    fake("claude", answers("claude", answer))
    failure = (await attempt("claude", tmp_path)).failure
    assert (failure and failure.code) == code


@both
async def test_an_empty_answer_is_a_doubt(name, fake, tmp_path):
    fake(name, answers(name, " "))
    outcome = await attempt(name, tmp_path)
    assert (outcome.failure, outcome.doubt.code) == (None, "no_answer")


async def test_a_denied_command_is_a_doubt(fake, tmp_path):
    denial = {"tool_name": "Bash", "tool_use_id": "t", "tool_input": {"command": "git push"}}
    fake("claude", emit({"type": "result", "result": "Done.", "permission_denials": [denial]}))
    outcome = await attempt("claude", tmp_path)
    assert outcome.failure is None and "git push" in outcome.doubt.message


async def test_the_attempt_ends_with_the_process_and_not_its_first_result(fake, tmp_path):
    link = RecordingLink()
    wait = "until [ -e go ]; do sleep 0.02; done; : > late\n"
    fake("claude", answers("claude", "First.") + wait + answers("claude", "Second."))
    running = asyncio.create_task(attempt("claude", tmp_path, link=link))
    while not (link.memory and link.usage.tokens):
        await asyncio.sleep(0.01)
    (tmp_path / "go").touch()
    assert (await running).text == "Second."
    assert (tmp_path / "late").exists() and link.usage.tokens == 22


async def test_junk_and_overlong_lines_are_passed_over(fake, tmp_path, monkeypatch):
    monkeypatch.setattr(cli_events, "LINE_BYTES", 500)
    junk = emit(7, [], {}, {"type": "assistant"}, "x" * 600) + "printf 'Update \\377available\\n'\n"
    fake("claude", junk + 'printf \'{"type": "result", "result": "No newline."}\'')
    link = RecordingLink()
    assert (await attempt("claude", tmp_path, link=link)).text == "No newline."
    assert "available" in link.transcript and "500 bytes was dropped" in link.transcript


@given(st.lists(st.dictionaries(st.text(), st.text(), max_size=2), max_size=5), st.integers(1, 40))
def test_events_are_the_same_however_the_stream_is_cut(events, size):
    data = "".join(f"{json.dumps(event, ensure_ascii=False)}\r\n" for event in events).encode()
    seen = []
    lines = JsonLines(seen.append, seen.append)
    for start in range(0, len(data), size):
        lines.write(data[start : start + size])
    assert seen == events


async def test_without_its_session_file_codex_is_counted_from_its_events(fake, tmp_path):
    first, second = RecordingLink(), RecordingLink()
    fake("codex", answers("codex", "One.", tokens=10))
    await attempt("codex", tmp_path, link=first)
    fake("codex", answers("codex", "Two.", tokens=25))
    await attempt("codex", tmp_path, link=second, memory=first.memory, follow_up="More.")
    assert (first.usage, second.usage) == (Usage(10, 1), Usage(15, 0))

    command = {"type": "item.started", "item": {"type": "command_execution", "command": "true"}}
    fake("codex", emit(command, command, command) + "sleep 600")
    assert (await attempt("codex", tmp_path, max_turns=2)).failure.code == "max_turns"


@both
async def test_long_prompts_and_briefings_go_on_stdin_and_no_safeguard_is_off(name, fake, tmp_path):
    fake(name, f'echo "$@" > argv; cat > stdin\n{answers(name, "Done.")}')
    await attempt(name, tmp_path, prompt="p" * 200_000, briefing="b" * 200_000)
    assert (tmp_path / "stdin").read_text() == f"{'b' * 200_000}\n\n{'p' * 200_000}"
    argv = (tmp_path / "argv").read_text().replace(os.fspath(tmp_path), "")
    assert "danger" not in argv and "bypass" not in argv


@pytest.mark.parametrize(
    ("name", "withhold", "passed"),
    [
        ("claude", False, {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"}),
        ("claude", True, {"CLAUDE_CODE_OAUTH_TOKEN"}),
        ("codex", False, {"CODEX_API_KEY", "OPENAI_API_KEY"}),
        ("codex", True, set()),
    ],
)
async def test_a_cli_gets_only_its_own_vendors_keys(name, withhold, passed, fake, tmp_path, monkeypatch):
    for key in MODEL_KEYS:
        monkeypatch.setenv(key, "dummy")
    fake(name, "env > seen")
    await attempt(name, tmp_path, options=WorkerOptions(withhold_key=withhold))
    seen = {line.partition("=")[0] for line in (tmp_path / "seen").read_text().splitlines()}
    assert seen & set(MODEL_KEYS) == passed
