"""Whatever a CLI sends, an attempt ends with text, a reason and figures that can be stored."""

import json
import math
from types import SimpleNamespace

import pytest

from fanfold.core.protocols import Assignment
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.workers.acp.events import AcpReader
from fanfold.workers.agent_cli.events import JsonLines
from fanfold.workers.claude.events import ClaudeReader
from fanfold.workers.codex.events import CodexReader
from fanfold.workers.gemini.events import GeminiReader
from fanfold.workers.opencode.events import OpenCodeReader
from tests.fuzz.mutating import trying, values

USAGE = {"input_tokens": 9, "output_tokens": 2}
MESSAGE = {"id": "m", "model": "claude-haiku-4-5", "usage": USAGE}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "Bash", "input": {"command": "ls"}}
REPORTED = {
    "inputTokens": 1,
    "outputTokens": 2,
    "cacheReadInputTokens": 3,
    "cacheCreationInputTokens": 4,
    "costUSD": 0.1,
}
CLAUDE = [
    {"type": "system", "subtype": "init", "session_id": "s"},
    {"type": "system", "subtype": "api_retry", "error_status": 429, "retry_delay_ms": 500},
    {"type": "stream_event", "event": {"type": "message_start", "message": MESSAGE}},
    {"type": "stream_event", "event": {"type": "message_delta", "usage": USAGE}},
    {"type": "assistant", "message": {**MESSAGE, "content": [{"type": "text", "text": "a"}, TOOL_USE]}},
    {
        "type": "user",
        "message": {
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "b", "is_error": True}]
        },
    },
    {"type": "result", "is_error": True, "errors": ["a"], "usage": USAGE, "total_cost_usd": 0.1},
    {
        "type": "result",
        "result": "Done.",
        "permission_denials": [{"tool_name": "Edit"}],
        "model_usage_since_last_result": {"m": REPORTED},
    },
]
COMMAND = {"type": "command_execution", "command": "sh -c ls", "aggregated_output": "a", "exit_code": 1}
CODEX = [
    {"type": "thread.started", "thread_id": "s"},
    {"type": "item.started", "item": COMMAND},
    {"type": "item.completed", "item": COMMAND},
    {"type": "item.started", "item": {"type": "file_change", "changes": [{"kind": "add", "path": "a"}]}},
    {"type": "error", "message": "status 429"},
    {"type": "item.completed", "item": {"type": "agent_message", "text": "Done."}},
    {"type": "turn.completed", "usage": USAGE},
]
STATS = {"models": {"gemini-2.5-pro": {"input_tokens": 9, "total_tokens": 11, "cached": 1}}}
GEMINI = [
    {"type": "init", "session_id": "s", "timestamp": "2026"},
    {"type": "tool_use", "tool_id": "c", "tool_name": "write_file", "parameters": {"file_path": "a"}},
    {"type": "tool_result", "tool_id": "c", "error": {"type": "policy_violation", "message": "No."}},
    {"type": "message", "role": "assistant", "content": "Done."},
    {"type": "error", "message": "Attempt 1 failed with status 429. Retrying after 5ms"},
    {"type": "result", "status": "error", "stats": STATS},
    {"type": "result", "error": {"type": "Error", "message": "a"}, "stats": STATS},
]
TOKENS = {"input": 9, "output": 2, "reasoning": 1, "cache": {"read": 1, "write": 1}}
OPENCODE = [
    {"type": "fanfold_ready"},
    {"type": "fanfold_asking", "model": "gpt-4o-mini", "provider": "openai", "sessionID": "s"},
    {"type": "fanfold_retry", "next": 5, "attempt": 1, "message": "a"},
    {"type": "step_start"},
    {
        "type": "tool_use",
        "part": {
            "tool": "bash",
            "callID": "c",
            "state": {"input": {"command": "ls"}, "status": "error", "error": "a"},
        },
    },
    {"type": "error", "error": {"name": "APIError", "data": {"message": "a", "statusCode": 500}}},
    {"type": "text", "part": {"text": "Done."}},
    {"type": "step_finish", "part": {"tokens": TOKENS, "cost": 0.1, "reason": "stop"}},
]


class Link(RecordingLink):
    def __init__(self):
        super().__init__()
        self.reports = []

    def spent(self, usage):
        self.reports.append(usage)


def is_amount(number, kinds=(int, float)):
    return type(number) in kinds and 0 <= number < 2**63 and math.isfinite(number)


def is_sound(usage):
    counts = is_amount(usage.input_tokens, [int]) and is_amount(usage.output_tokens, [int])
    return counts and (usage.cost_usd is None or is_amount(usage.cost_usd))


def reader_of(kind, tmp_path):
    place = SimpleNamespace(folder=tmp_path, root=tmp_path, sessions=tmp_path)
    return kind("cli", "gpt-4o-mini", Assignment(prompt="Go.", place=place), Link(), None)


@pytest.mark.parametrize(
    ("kind", "sample"),
    [(ClaudeReader, CLAUDE), (CodexReader, CODEX), (GeminiReader, GEMINI), (OpenCodeReader, OPENCODE)],
    ids=["claude", "codex", "gemini", "opencode"],
)
async def test_the_events_of_a_cli(kind, sample, tmp_path):
    for events in values([sample], 100):
        with trying(events):
            reader = reader_of(kind, tmp_path)
            JsonLines(reader.read, reader.stray_output).write(
                "".join(f"{json.dumps(each)}\n" for each in events).encode()
            )
            await reader.catch_up()
            assert all(type(reader.outcome(code).text) is str for code in (0, 1))
            assert all(map(is_sound, reader.link.reports)), reader.link.reports
            assert all(wait is None or is_amount(wait) for wait in reader.link.refusals)
            session = reader.record.get("session", "s")
            assert type(session) is str and session.isprintable() and session
            assert reader.link.reports or events != sample


@pytest.mark.parametrize("number", [-1, 10**30, math.inf, math.nan])
def test_the_figures_of_an_acp_agent(number, tmp_path):
    """The protocol's SDK has checked their types."""
    reader = reader_of(AcpReader, tmp_path)
    if type(number) is int:
        reader.ended(
            {
                "stopReason": "end_turn",
                "usage": dict.fromkeys(["inputTokens", "outputTokens", "totalTokens"], number),
            }
        )
    else:
        reader.read({"sessionUpdate": "usage_update", "cost": {"currency": "USD", "amount": number}})
    assert all(map(is_sound, reader.link.reports))
