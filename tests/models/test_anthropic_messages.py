import json

import pytest
from aiohttp import web

from fanfold.core.model import ModelError, Reply, ToolResult, UserMessage

MODEL = "anthropic:claude-haiku-4-5"
USAGE = {"input_tokens": 100, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200}
THINKING = {"type": "thinking", "thinking": "", "signature": ""}
TOOL = {"type": "tool_use", "id": "t1", "name": "Read", "input": {}}
TEXT = [{"type": "text", "text": ""}, ("text_delta", "text", "Hi")]


def stream(*blocks, stop="end_turn", **ending):
    events = [
        {"type": "message_start", "message": {"usage": {**USAGE, "output_tokens": 1}}},
        {"type": "ping"},
    ]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        for kind, field, piece in deltas:
            events.append(
                {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}}
            )
    usage = {"output_tokens": 50, "input_tokens": None}
    delta = {"type": "message_delta", "delta": {"stop_reason": stop, **ending}, "usage": usage}
    return [*events, delta, {"type": "message_stop"}]


async def test_cache_reads_and_writes_are_priced_at_their_own_rates(wire):
    usage = (await wire.ask(stream(TEXT))).usage
    assert (usage.input_tokens, usage.output_tokens) == (1300, 50)
    assert usage.cost_usd == pytest.approx((100 * 1 + 1000 * 0.1 + 200 * 1.25 + 50 * 5) / 1e6)


async def test_thinking_goes_back_unaltered_but_only_under_the_system_prompt_that_it_was_signed_for(wire):
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    thought = [
        THINKING,
        *(("thinking_delta", "thinking", c) for c in "a "),
        ("signature_delta", "signature", "s"),
    ]
    reply = await wire.ask(
        stream(thought, [redacted], [{"type": "text", "text": "\n"}], [TOOL], stop="tool_use")
    )
    await wire.ask(stream(TEXT), reply, ToolResult("t1", "ok"))
    signed = {"type": "thinking", "thinking": "a ", "signature": "s"}
    assert wire.bodies[-1]["messages"][1]["content"] == [signed, redacted, TOOL]
    await wire.ask(stream(TEXT), reply, ToolResult("t1", "ok"), system=["Another."])
    assert wire.bodies[-1]["messages"][1]["content"] == [TOOL]


async def test_a_long_conversation_has_four_cache_breakpoints(wire):
    await wire.ask(stream(TEXT), *[Reply("Yes."), UserMessage("More.")] * 3)
    body = wire.bodies[0]
    marked = [at for at, turn in enumerate(body["messages"]) if "cache_control" in turn["content"][-1]]
    assert marked == [4, 6]
    assert json.dumps(body["system"]).count("cache_control") == 2


async def test_a_reply_cut_off_keeps_its_broken_call_but_not_unsigned_thinking(wire):
    reply = await wire.ask(
        stream([TOOL, ("input_json_delta", "partial_json", '{"a": "b')], stop="max_tokens")
    )
    assert (reply.stop, reply.calls[0].parsed(), reply.verbatim) == ("length", None, (TOOL,))
    reply = await wire.ask(stream(TEXT, [THINKING, ("thinking_delta", "thinking", "Hm")], stop="max_tokens"))
    assert reply.verbatim == ({"type": "text", "text": "Hi"},)


async def test_a_paused_reply_is_not_final(wire):
    assert not (await wire.ask(stream(TEXT, stop="pause_turn"))).final


@pytest.mark.parametrize(
    ("events", "code", "words"),
    [
        (stream(TEXT, stop="refusal", stop_details={"explanation": "Not that."}), "refused", "Not that."),
        (stream(TEXT, stop="model_context_window_exceeded"), "context_overflow", "Split the task"),
        (stream(TEXT)[:-2], "unavailable", "ended before"),
        (
            [*stream(TEXT)[:-2], {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}],
            "unavailable",
            "Busy",
        ),
    ],
)
async def test_a_reply_that_fails_still_reports_what_was_billed(wire, events, code, words):
    with pytest.raises(ModelError, match=words) as raised:
        await wire.ask(events)
    assert (raised.value.code, raised.value.usage.input_tokens) == (code, 1300)


@pytest.mark.parametrize(
    ("wire", "told", "asked"),
    [(MODEL, 300_000, 300_000), (MODEL, None, 64_000), ("anthropic:claude-opus-5-5", None, 128_000)],
    indirect=["wire"],
)
async def test_the_models_own_output_limit_is_asked_for(wire, told, asked):
    wire.pages["/v1/models/claude-haiku-4-5"] = {"max_tokens": told}
    await wire.ask(stream(TEXT))
    assert wire.bodies[0]["max_tokens"] == asked


@pytest.mark.parametrize(
    ("message", "limits"),
    [
        ("max_tokens: 64000 > 8192, which is the maximum allowed number of output tokens", [8192, 8192]),
        ("The valid range of max_tokens is [1, 8192]", [8192, 8192]),
        ("input length and `max_tokens` exceed context limit: 150000 + 64000 > 200000", [32_000, 64_000]),
    ],
)
async def test_a_refused_output_limit_is_lowered_for_as_long_as_it_must_be(wire, message, limits):
    wire.answers.append(web.json_response({"error": {"message": message}}, status=400))
    await wire.ask(stream(TEXT))
    await wire.ask(stream(TEXT))
    assert [body["max_tokens"] for body in wire.bodies] == [64_000, *limits]
