import math

import pytest
from aiohttp import web

from fanfold.core.model import ModelError, UserMessage
from fanfold.core.values import Usage
from fanfold.models import streaming

MODEL = "openai-chat:local"


def stream(*deltas, finish="stop"):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return [*chunks, {"choices": [{"finish_reason": finish}]}, "[DONE]"]


def piece(name=None, arguments="", **rest):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **rest}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [
            piece("A", index=0, id="a"),
            piece("B", '{"n":2}', index=1, id="b"),
            piece(None, '{"n":1}', index=0),
        ],
        [
            piece("A", '{"n":', index=0, id="a"),
            piece("A", "1}", index=0, id="a"),
            piece("B", '{"n":2}', index=1),
        ],
        [piece("A", '{"n":1}', index=0, id="a"), piece("B", '{"n":2}', index=0, id="b")],
        [piece("A", '{"n":1}', index=0, id="same"), piece("B", '{"n":2}', index=1, id="same")],
        [piece("A", '{"n":'), piece(None, "1}"), piece("B", {"n": 2})],
        [piece("A", '{"n":1}', index=0, id="null"), piece("B", '{"n":2}', index=0, id="null")],
        [piece("A", {}, id="a"), piece("B", '{"n":2}', id="b"), piece(None, '{"n":1}', id="a")],
    ],
    ids=["interleaved", "name repeated", "one index", "one id", "no index or id", "one of each", "ids alone"],
)
async def test_tool_calls_are_told_apart_however_a_server_numbers_them(wire, deltas):
    reply = await wire.ask(stream(*deltas))
    assert [(call.name, call.parsed()) for call in reply.calls] == [("A", {"n": 1}), ("B", {"n": 2})]
    assert len({call.id for call in reply.calls} - {None, ""}) == 2
    assert not reply.final


async def test_reasoning_details_and_thought_signatures_go_back_whole(wire):
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "x"}
    details = [{**text, "text": "a"}, {**text, "text": "b"}, {**text, "signature": "s"}, sealed, sealed]
    extra = {"google": {"thought_signature": "g"}}
    deltas = [{"reasoning": "a", "reasoning_details": [detail]} for detail in details]
    await wire.ask(stream(), await wire.ask(stream(*deltas, piece("A", id="a", extra_content=extra))))
    assert wire.bodies[-1]["messages"][-1] == {
        "role": "assistant",
        "content": None,
        "reasoning_details": [{**text, "text": "ab", "signature": "s"}, sealed, sealed],
        "tool_calls": [
            {
                "id": "a",
                "type": "function",
                "function": {"name": "A", "arguments": "{}"},
                "extra_content": extra,
            }
        ],
    }


async def test_roles_alternate(wire):
    await wire.ask(stream(), await wire.ask(stream()), UserMessage("Again."))
    assert wire.bodies[-1]["messages"][1:] == [{"role": "user", "content": "Go.\n\nAgain."}]


async def test_one_tool_called_twice_under_one_index_is_two_calls(wire):
    reply = await wire.ask(stream(piece("A", '{"n":1}', index=0), piece("A", '{"n":2}', index=0)))
    assert [call.parsed() for call in reply.calls] == [{"n": 1}, {"n": 2}]


async def test_a_whole_reply_is_kept_whatever_surrounds_it_and_its_usage_is_estimated(wire):
    said, finish, done = stream({"content": "Four" * 10})
    for events in [
        [said, finish],
        [said, done],
        [said, b"data: [DONE]"],
        ["ping", said, finish, "{not json"],
        [said, {"usage": "many"}, done],
        [said, {"usage": {"prompt_tokens": 0, "completion_tokens": -1}}, done],
    ]:
        reply = await wire.ask(events)
        sent = wire.request.content_length
        assert (reply.text, reply.final) == ("Four" * 10, True)
        assert reply.usage == Usage(math.ceil(sent / 4), 10, estimated=True)


async def test_reasoning_that_is_left_in_the_text_is_not_the_answer(wire):
    quoted = "It prints:\n<think>\n</think>\n"
    for content, text in [("Hm.\n</think>\n\nHi", "Hi"), ("<think>Hm", ""), (quoted, quoted)]:
        assert (await wire.ask(stream({"content": content}))).text == text


async def test_a_reply_at_the_output_limit_says_so(wire):
    assert (await wire.ask(stream({"content": "Hi"}, finish="length"))).stop == "length"


@pytest.mark.parametrize(
    ("answer", "code", "words"),
    [
        (stream({"refusal": "No."}), "refused", "No."),
        (stream(finish="content_filter"), "refused", "refused"),
        (stream(finish="error"), "unavailable", "an error"),
        ([{"error": {"code": 429, "message": "Slow down"}}], "rate_limited", "Slow down"),
        (stream({"content": "Hi"})[:1], "unavailable", "ended before"),
        (["{not json"], "bad_reply", "could not be read"),
        ([[1]], "bad_reply", "could not be read"),
        ([b'data: {"choices": [{"del'], "unavailable", "ended before"),
        ([b'error: {"code": 400, "message": "Not so"}\n\n'], "bad_request", "Not so"),
        ([b"event: error\ndata: Not now\n\n"], "unavailable", "Not now"),
        ([{"choices": [{"error": {"code": 402, "message": "Pay"}}]}], "quota", "Pay"),
        (stream(finish="model_length"), "context_overflow", "filled"),
        (web.json_response({"error": "Unexpected endpoint"}), "bad_request", "Unexpected endpoint"),
        (web.json_response({"status": "up"}), "bad_reply", "check the base URL.*up"),
        (web.Response(text="<html>Sign in"), "bad_reply", "check the base URL.*Sign in"),
        (web.Response(text="<h1>Bad Gateway</h1>", status=502), "unavailable", "502.*Bad Gateway"),
    ],
)
async def test_what_is_not_a_reply_is_an_error(wire, answer, code, words):
    with pytest.raises(ModelError, match=words) as raised:
        await wire.ask(answer)
    assert raised.value.code == code


async def test_a_stream_past_the_limit_is_refused(wire, monkeypatch):
    monkeypatch.setattr(streaming, "STREAM_BYTES", 2**20)
    with pytest.raises(ModelError, match="limit of 1 MiB"):
        await wire.ask(stream({"content": "x" * 2**20}))


async def test_a_server_that_is_gone_is_named(wire):
    port = wire.server.port
    await wire.server.close()
    with pytest.raises(ModelError, match=f"127.0.0.1:{port}: The connection failed") as raised:
        await wire.ask(stream())
    assert raised.value.code == "unavailable"


async def test_a_key_that_the_server_quotes_is_replaced_by_its_variable(wire):
    with pytest.raises(ModelError) as raised:
        await wire.ask(web.json_response({"error": f"Bad key {wire.key}"}, status=401))
    assert raised.value.message.endswith("Bad key [OPENAI_API_KEY]. Check OPENAI_API_KEY.")
