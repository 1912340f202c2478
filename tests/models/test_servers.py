"""Compatible servers as they are. Each row cites what it follows; its bytes are written here in that shape.

A source is an address, or `owner/repository:path` or `owner/repository#issue` on GitHub.
"""

import json
from dataclasses import dataclass
from time import time

import pytest
from aiohttp import web

from fanfold.core.model import ModelError, Reply, Request, ToolCall, ToolResult, UserMessage
from fanfold.core.values import Usage
from fanfold.models.connect import connect
from fanfold.models.endpoint import locate
from fanfold.models.failures import failure
from fanfold.models.retry import Caller
from fanfold.testing.worker_conformance import RecordingLink

MODEL = "openai-chat:local"

OLLAMA = "ollama/ollama:openai/openai.go"
VLLM = "vllm-project/vllm:vllm/entrypoints/openai/engine/protocol.py"
LLAMA_CPP = "ggml-org/llama.cpp:tools/server, as the llama-server of build 9222 answered"
LM_STUDIO = "lmstudio-ai/docs:1_developer/"
OPENROUTER = "https://openrouter.ai/docs/"
MISTRAL = "mistralai/client-python:src/mistralai/client/models/"
AZURE = "MicrosoftDocs/azure-ai-docs:articles/ai-foundry/openai/"

ARGUMENTS = '{"file_path":"a"}'
TOKENS = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def calling(name=None, arguments="", **rest):
    return chunk(tool_calls=[{"index": 0, "function": {"name": name, "arguments": arguments}, **rest}])


def ending(**usage):
    return [chunk("tool_calls"), {"choices": [], "usage": TOKENS | usage}, "[DONE]"]


def thinking(text, **rest):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **rest}


def error(message, **rest):
    return {"error": {"message": message, **rest}}


SAYS = [chunk(content="Hi"), calling("Read", ARGUMENTS, id="c1")]
PLAIN = [*SAYS, *ending()]


@dataclass
class Answers:
    """A reply that says "Hi" and calls `Read`, and what must go back beside those."""

    server: str
    source: str
    events: list
    back: dict | None = None
    usage: Usage = Usage(100, 20)  # noqa: RUF009


ANSWERS = [
    Answers(
        "Ollama",
        OLLAMA,
        [chunk(role="assistant", content="", reasoning="Hm"), *PLAIN],
        {"reasoning": "Hm"},
    ),
    Answers(
        "vLLM",
        f"{VLLM} and strands-agents/sdk-python#2354",
        [
            chunk(reasoning="Hm", content=None),
            chunk(content="Hi"),
            calling("Read", None, id="c1"),
            calling(None, ARGUMENTS),
            *ending(prompt_tokens_details=None),
        ],
        {"reasoning": "Hm"},
    ),
    Answers(
        "llama.cpp with no reasoning parser",
        "ggml-org/llama.cpp#13867",
        [chunk(content="<think>Hm"), chunk(content="</think>\n\n"), *PLAIN],
        {"content": "<think>Hm</think>\n\nHi"},
    ),
    Answers(
        "LM Studio",
        f"{LM_STUDIO}3_openai-compat/tools.mdx and {LM_STUDIO}api-changelog.md",
        [
            chunk(reasoning_content="Hm"),
            chunk(content="Hi"),
            calling("Re", id="c1"),
            calling("ad", ARGUMENTS[:2], id=None),
            calling(None, ARGUMENTS[2:], id=None),
            *ending(),
        ],
        {"reasoning_content": "Hm"},
    ),
    Answers(
        "OpenRouter",
        f"{OPENROUTER}use-cases/usage-accounting and OpenRouterTeam/ai-sdk-provider:src/chat/schemas.ts",
        [
            b": OPENROUTER PROCESSING\n\n",
            chunk(reasoning="Hm", reasoning_details=[{"type": "reasoning.text", "text": "Hm"}]),
            *SAYS,
            *ending(cost=0.5, cost_details={"upstream_inference_cost": 0.5}),
        ],
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]},
        Usage(100, 20, 0.5),
    ),
    Answers(
        "OpenRouter with the user's own key",
        f"{OPENROUTER}client-sdks/python/components/decisionsv1responseusage",
        [*SAYS, *ending(cost=0.25, is_byok=True, cost_details={"upstream_inference_cost": 5})],
        usage=Usage(100, 20, 5.25),
    ),
    Answers(
        "Mistral",
        f"{MISTRAL}deltamessage.py, thinkchunk.py and functioncall.py",
        [
            chunk(content=[thinking("H")]),
            chunk(content=[thinking("m", signature="s"), {"type": "text", "text": "H"}]),
            chunk(content=[{"type": "reference", "reference_ids": [1]}]),
            chunk(content="i"),
            calling("Read", json.loads(ARGUMENTS), id="c1"),
            chunk("tool_calls") | {"usage": TOKENS},
            "[DONE]",
        ],
        {"content": [thinking("Hm", signature="s"), {"type": "text", "text": "Hi"}]},
    ),
    Answers(
        "xAI",
        "vercel/ai#12425 and Wei-Shaw/sub2api#5771",
        [
            *SAYS,
            *ending(
                total_tokens=135,
                completion_tokens_details={"reasoning_tokens": 15},
                cost_in_usd_ticks=15 * 10**9,
            ),
        ],
        usage=Usage(100, 35, 1.5),
    ),
    Answers(
        "Azure",
        f"{AZURE}concepts/content-streaming.md",
        [
            {"id": "", "choices": [], "usage": None, "prompt_filter_results": [{"prompt_index": 0}]},
            *SAYS,
            {"choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}], "usage": None},
            *ending(completion_tokens_details={"reasoning_tokens": 15}),
        ],
    ),
]


@pytest.mark.parametrize("row", ANSWERS, ids=lambda row: row.server)
async def test_a_reply_is_read_and_counted_and_its_reasoning_goes_back(wire, row):
    reply = await wire.ask(row.events)
    assert (reply.text, reply.usage) == ("Hi", row.usage)
    assert [(call.id, call.name, call.parsed()) for call in reply.calls] == [
        ("c1", "Read", {"file_path": "a"})
    ]
    await wire.ask(PLAIN, reply, ToolResult("c1", "ok"))
    sent = wire.bodies[-1]["messages"][2]
    assert [call["id"] for call in sent.pop("tool_calls")] == ["c1"]
    assert sent == {"role": "assistant", "content": "Hi"} | (row.back or {})


@dataclass
class Fails:
    server: str
    source: str
    status: int | None
    """None for an event in a stream that began with 200."""
    body: object
    code: str


def mistral(message, kind="invalid_request_error", code=None):
    return {"object": "error", "message": message, "type": kind, "param": None, "code": code}


FULL = "context_overflow"
FAILURES = [
    Fails(
        "Ollama",
        "ollama/ollama:llm/llama_server.go",
        400,
        error(
            "the prompt is longer than the context length currently available", type="invalid_request_error"
        ),
        FULL,
    ),
    Fails("Ollama", OLLAMA, 404, error("model 'x' not found", type="not_found_error"), "bad_request"),
    Fails(
        "vLLM",
        "vllm-project/vllm#20409",
        400,
        mistral("This model's maximum context length is 16384 tokens.", "BadRequestError", 400),
        FULL,
    ),
    Fails("vLLM", VLLM, None, error("No such role", type="BadRequestError", code=400), "bad_request"),
    Fails("vLLM", VLLM, None, error("The engine died", type="InternalServerError", code=500), "unavailable"),
    Fails(
        "llama.cpp",
        LLAMA_CPP,
        400,
        error("request exceeds the available context size", code=400, type="exceed_context_size_error"),
        FULL,
    ),
    Fails(
        "llama.cpp",
        LLAMA_CPP,
        500,
        error("tools param requires --jinja flag", code=500, type="server_error"),
        "bad_request",
    ),
    Fails("llama.cpp", LLAMA_CPP, 503, error("Loading model", type="unavailable_error"), "unavailable"),
    Fails(
        "LM Studio",
        "lmstudio-ai/lmstudio-bug-tracker#546 and #2322",
        None,
        {"error": "The model is loaded with context length of only 32768 tokens, which is not enough."},
        FULL,
    ),
    Fails("OpenRouter", f"{OPENROUTER}errors", 402, error("Add more", code=402), "quota"),
    Fails("OpenRouter", f"{OPENROUTER}errors", None, error("The provider left", code=502), "unavailable"),
    Fails(
        "OpenRouter",
        f"{OPENROUTER}errors",
        403,
        error("Flagged", code=403, metadata={"reasons": ["a"], "flagged_input": "b"}),
        "refused",
    ),
    Fails(
        "OpenRouter",
        "OpenRouterTeam/ai-sdk-provider:src/schemas/error-response.ts",
        400,
        error("Provider returned error", code=400, metadata={"raw": json.dumps(error("prompt is too long"))}),
        FULL,
    ),
    Fails(
        "Mistral",
        "badlogic/pi-mono:packages/ai/src/utils/overflow.ts",
        400,
        mistral("Prompt contains 140000 tokens, too large for model with 131072 maximum context length"),
        FULL,
    ),
    Fails(
        "Mistral",
        "nomtek/mistralai_client_dart#44",
        422,
        mistral({"detail": [{"loc": ["body", "n"], "msg": "Not permitted", "input": "my usage limit"}]}),
        "bad_request",
    ),
    Fails(
        "xAI",
        "badlogic/pi-mono:packages/ai/src/utils/overflow.ts",
        400,
        {"code": "invalid-argument", "error": "This model's maximum prompt length is 131072"},
        FULL,
    ),
    Fails(
        "xAI",
        "continuedev/continue#10373",
        429,
        {"error": "Your team has either used all available credits or reached its monthly spending limit."},
        "quota",
    ),
    Fails(
        "Azure", f"{AZURE}concepts/content-streaming.md", 400, error("No", code="content_filter"), "refused"
    ),
    Fails(
        "OpenAI and Azure",
        "hyperifyio/goagent#75",
        400,
        error("Zu lang", code="context_length_exceeded"),
        FULL,
    ),
]


async def test_a_failure_is_sorted_and_costs_nothing(wire):
    for row in FAILURES:
        with pytest.raises(ModelError) as raised:
            await wire.ask(web.json_response(row.body, status=row.status) if row.status else [row.body])
        found = raised.value
        assert (found.code, found.http_status, found.usage) == (row.code, row.status or 200, Usage()), row


def test_openrouter_names_the_reset_of_a_daily_limit_in_the_body():
    """As in Gitlawb/openclaude#936."""
    headers = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": f"{(time() + 7200) * 1000:.0f}"}
    found = failure(error("Rate limit exceeded", code=429, metadata={"headers": headers}), 429)
    assert (found.code, found.retry_after) == ("rate_limited", pytest.approx(7200, abs=200))


@dataclass
class Refuses:
    server: str
    source: str
    status: int
    body: object
    offends: object
    """Says of a request whether it is refused."""


def forbidden(*where):
    return mistral({"detail": [{"type": "extra_forbidden", "loc": ["body", *where], "msg": "Not permitted"}]})


def bad_ids(body):
    asked = [call["id"] for message in body["messages"] for call in message.get("tool_calls", ())]
    answered = [message["tool_call_id"] for message in body["messages"] if message["role"] == "tool"]
    return asked != answered or not all(len(each) == 9 and each.isalnum() for each in asked)


REFUSALS = [
    Refuses(
        "Azure, stream_options",
        f"{AZURE}api-version-lifecycle.md and agno-agi/agno#1066",
        400,
        error("Unknown parameter.", param="stream_options", code="unknown_parameter"),
        lambda body: "stream_options" in body,
    ),
    Refuses(
        "Mistral, stream_options",
        f"{MISTRAL}chatcompletionstreamrequest.py",
        422,
        forbidden("stream_options"),
        lambda body: "stream_options" in body,
    ),
    Refuses(
        "Mistral, reasoning_content",
        "charmbracelet/crush#1590",
        422,
        forbidden("messages", 2, "assistant", "reasoning_content"),
        lambda body: "reasoning_content" in str(body),
    ),
    Refuses(
        "Mistral, ids",
        "nearai/ironclaw#1241",
        400,
        mistral("Tool call id was c1 but must be a-z, A-Z, 0-9, with a length of 9.", code="3280"),
        bad_ids,
    ),
    Refuses(
        "Mistral, order",
        "datapizza-labs/datapizza-ai#98",
        400,
        mistral("Unexpected role 'user' after role 'tool'", "invalid_request_message_order", "3230"),
        lambda body: "tool user" in " ".join(message["role"] for message in body["messages"]),
    ),
]


@pytest.mark.parametrize("row", REFUSALS, ids=lambda row: row.server)
async def test_what_a_server_refuses_is_changed_once_for_all_calls(wire, row):
    reply = await wire.ask([chunk(reasoning_content="Hm"), *PLAIN])
    stored = json.dumps(reply.verbatim)
    wire.bodies.clear()
    wire.refuses = lambda body: row.offends(body) and web.json_response(row.body, status=row.status)
    for _ in range(2):
        assert (await wire.ask(PLAIN, reply, ToolResult("c1", "ok"), UserMessage("More."))).text == "Hi"
    assert [bool(row.offends(body)) for body in wire.bodies] == [True, False, False]
    assert "More." in str(wire.bodies[-1]) and json.dumps(reply.verbatim) == stored


async def test_a_change_that_does_not_help_is_dropped(wire):
    wire.answers.append(web.json_response(error("Bad stream_options"), status=400))
    with pytest.raises(ModelError, match="Still bad"):
        await wire.ask(web.json_response(error("Still bad stream_options"), status=400))
    await wire.ask(PLAIN)
    assert ["stream_options" in body for body in wire.bodies] == [True, False, True]


@pytest.mark.parametrize(
    ("wire", "field", "whole"),
    [
        (MODEL, "stream_options", {"choices": [{"message": {"content": [{"type": "text", "text": "Hi"}]}}]}),
        (
            "openai:local",
            "prompt_cache_key",
            {"output": [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}]},
        ),
        ("anthropic:local", "cache_control", {"content": [{"type": "text", "text": "Hi"}]}),
    ],
    indirect=["wire"],
)
async def test_each_api_gets_by_with_no_extras_no_stream_and_no_usage(wire, field, whole):
    wire.refuses = lambda body: field in str(body) and web.json_response(error(f"No {field}"), status=400)
    call = ToolCall("functions.Read:0", "Read", "{}")
    reply = await wire.ask(web.json_response(whole), Reply(calls=(call,)), ToolResult(call.id, "x" * 4000))
    assert (reply.text, reply.usage.estimated, len(wire.bodies)) == ("Hi", True, 2)
    assert 1000 < reply.usage.input_tokens < 1200 and reply.usage.output_tokens


async def test_a_reply_that_cannot_be_read_is_paid_for_once(wire):
    wire.answers.append([chunk(content="Hi"), chunk(tool_calls=7), *ending()])
    with pytest.raises(ModelError) as raised:
        await Caller(wire.model, link := RecordingLink()).reply(Request([], [], [UserMessage("Go.")]))
    assert (raised.value.code, len(wire.bodies), link.usage.estimated) == ("bad_reply", 1, True)


async def test_a_connection_that_llama_cpp_has_closed_is_replaced_at_once(wire):
    """As llama-server answered: it closes each after one stream, and promises to keep it."""
    await wire.ask(PLAIN)
    used = wire.request.protocol
    wire.refuses = lambda body: wire.request.protocol is used and (used.transport.abort() or web.Response())
    assert ((await wire.ask(PLAIN)).text, len(wire.bodies)) == ("Hi", 3)


async def test_ollama_is_asked_for_the_size_at_which_it_cuts_prompts(wire):
    """As in ollama/ollama:server/prompt.go and api/types.go."""
    assert (await wire.ask(PLAIN)).window is None
    loaded = [{"name": "other", "context_length": 1}, {"name": "local:latest", "context_length": 4096}]
    wire.pages["/api/ps"] = {"models": loaded}
    assert (await wire.ask([{"system_fingerprint": "fp_ollama"}, *PLAIN])).window == 4096


async def test_azure_gets_its_key_and_version_where_each_of_its_apis_wants_them(wire, monkeypatch):
    """As in api-version-lifecycle.md of Azure's docs."""
    for path, query, header, value in [
        ("/openai/v1", "", "Authorization", f"Bearer {wire.key}"),
        ("/openai/deployments/mine", "?api-version=2024-10-21", "api-key", wire.key),
    ]:
        monkeypatch.setenv("OPENAI_BASE_URL", str(wire.server.make_url(path + query)))
        await wire.model.aclose()
        wire.model = connect(locate(MODEL))
        await wire.ask(PLAIN)
        assert (wire.request.path_qs, wire.request.headers[header]) == (
            f"{path}/chat/completions{query}",
            value,
        )
