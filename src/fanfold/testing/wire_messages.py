"""Anthropic's Messages API."""

import json
from collections.abc import Iterator

from fanfold.core.values import Json
from fanfold.testing.script import Call, Refuse, Say, Think
from fanfold.testing.wire import Answer, Conversation, Invalid, event, new_id, signature, texts

_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def read(body: Json) -> Conversation:
    conversation = Conversation(
        texts(body.get("system")), {tool["name"]: tool for tool in body.get("tools", ())}
    )
    for message in body["messages"]:
        content = message["content"]
        blocks = [] if isinstance(content, str) else content
        if message["role"] == "system":
            conversation.system += texts(content)
        elif message["role"] == "user":
            for block in blocks:
                if block["type"] == "tool_result":
                    conversation.result(block["tool_use_id"], block.get("content"))
            conversation.user(texts(content))
        else:
            conversation.reply(*(block["id"] for block in blocks if block["type"] == "tool_use"))
            for block in blocks:
                if block["type"] == "thinking" and block["signature"] != signature(block["thinking"]):
                    raise Invalid("Invalid `signature` in `thinking` block")
    return conversation


def whole(answer: Answer) -> Json:
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": answer.body["model"],
        "content": [_block(part) for part in answer.parts],
        "stop_reason": "tool_use" if answer.calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.input_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": answer.output_tokens,
        },
    }


def stream(answer: Answer) -> Iterator[str]:
    message = whole(answer)
    begun = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield event("message_start", message=message | begun)
    for index, block in enumerate(message["content"]):
        empty: Json
        if block["type"] == "tool_use":
            empty, kind, key = {"input": {}}, "input_json_delta", "partial_json"
            text = json.dumps(block["input"])
        else:
            key = block["type"]
            empty, kind, text = dict.fromkeys(block.keys() - {"type"}, ""), f"{key}_delta", block[key]
        yield event("content_block_start", index=index, content_block=block | empty)
        for piece in answer.pieces(text):
            yield event("content_block_delta", index=index, delta={"type": kind, key: piece})
        if "signature" in block:
            signed = {"type": "signature_delta", "signature": block["signature"]}
            yield event("content_block_delta", index=index, delta=signed)
        yield event("content_block_stop", index=index)
    stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield event("message_delta", delta=stop, usage=message["usage"])
    yield event("message_stop")


def error(refusal: Refuse) -> Json:
    kind = refusal.code or _ERRORS.get(refusal.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.message}}


def _block(part: Say | Think | Call) -> Json:
    if isinstance(part, Say):
        return {"type": "text", "text": part.text}
    if isinstance(part, Think):
        return {"type": "thinking", "thinking": part.text, "signature": signature(part.text)}
    return {"type": "tool_use", "id": new_id("toolu"), "name": part.name, "input": part.arguments}
