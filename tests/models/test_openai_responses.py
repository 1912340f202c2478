import pytest

from fanfold.core.model import ModelError, ToolResult

MODEL = "openai:gpt-5"
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "Read", "arguments": '{"a": 1}'}
MESSAGE = {
    "type": "message",
    "id": "msg_1",
    "role": "assistant",
    "status": "completed",
    "phase": "commentary",
    "content": [{"type": "output_text", "text": "Hi", "annotations": []}],
}


def stream(*items, end="completed", **response):
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    return [*done, {"type": f"response.{end}", "response": {"status": end, "error": None, **response}}]


async def test_items_go_back_as_they_came_after_an_unchanged_prefix(wire):
    early = {"type": "response.output_item.added", "item": {**REASONING, "encrypted_content": "sea"}}
    reply = await wire.ask([early, *stream(REASONING, MESSAGE, CALL)])
    await wire.ask(stream(MESSAGE), reply, ToolResult("c1", "ok"))
    first, second = wire.bodies
    result = {"type": "function_call_output", "call_id": "c1", "output": "ok"}
    assert second == {**first, "input": [*first["input"], REASONING, MESSAGE, CALL, result]}
    assert first["store"] is False and first["prompt_cache_key"]


async def test_reasoning_that_the_api_would_refuse_is_left_out(wire):
    bare = {**REASONING, "encrypted_content": None}
    cut = {"reason": "max_output_tokens"}
    reply = await wire.ask(stream(bare, MESSAGE, REASONING, end="incomplete", incomplete_details=cut))
    assert (reply.stop, reply.verbatim) == ("length", (MESSAGE,))


async def test_a_server_may_send_its_items_only_at_the_end(wire):
    assert (await wire.ask(stream(output=[MESSAGE]))).text == "Hi"


@pytest.mark.parametrize(
    ("events", "code"),
    [
        (stream({**MESSAGE, "content": [{"type": "refusal", "refusal": "Its words."}]}), "refused"),
        (
            stream(end="failed", error={"code": "rate_limit_exceeded", "message": "Its words."}),
            "rate_limited",
        ),
        (stream(end="failed", error={"code": "invalid_prompt", "message": "Its words."}), "bad_request"),
        ([{"type": "error", "code": "context_length_exceeded", "message": "Its words."}], "context_overflow"),
        ([{"type": "error", "error": {"type": "insufficient_quota", "message": "Its words."}}], "quota"),
    ],
)
async def test_failures_inside_the_stream_are_classified(wire, events, code):
    with pytest.raises(ModelError, match="Its words") as raised:
        await wire.ask(events)
    assert raised.value.code == code
