"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator
from typing import Any

from fanfold.core.values import Json
from fanfold.testing.script import Call, Refuse, Say, Think
from fanfold.testing.wire import Answer, Conversation, new_id, texts

_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def read(body: Json) -> Conversation:
    conversation = Conversation(tools={tool[tool["type"]]["name"]: tool for tool in body.get("tools") or ()})
    for message in body["messages"]:
        if message["role"] == "user":
            conversation.user(texts(message["content"]))
        elif message["role"] == "assistant":
            conversation.reply(*(call["id"] for call in message.get("tool_calls") or ()))
        elif message["role"] == "tool":
            conversation.result(message["tool_call_id"], message["content"])
        else:
            conversation.system += texts(message["content"])
    return conversation


def whole(answer: Answer) -> Json:
    said = [part.text for part in answer.parts if isinstance(part, Say)]
    message: Json = {"role": "assistant", "content": "".join(said) if said else None}
    # OpenAI shows no reasoning here. This is the field that llama.cpp and DeepSeek use.
    if thought := "".join(part.text for part in answer.parts if isinstance(part, Think)):
        message["reasoning_content"] = thought
    if answer.calls:
        message["tool_calls"] = [_call(part) for part in answer.parts if isinstance(part, Call)]
    finish = "tool_calls" if answer.calls else "stop"
    return {
        "id": new_id("chatcmpl"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": answer.body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": answer.input_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens": answer.output_tokens,
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    }


def stream(answer: Answer) -> Iterator[str]:
    completion = whole(answer)
    usage, (choice,) = completion.pop("usage"), completion.pop("choices")

    def chunk(**fields: Any) -> str:
        return f"data: {json.dumps(completion | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    def delta(finish: str | None = None, **fields: Any) -> str:
        return chunk(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])

    yield delta(role="assistant")
    for key in ("reasoning_content", "content"):
        for piece in answer.pieces(choice["message"].get(key) or ""):
            yield delta(**{key: piece})
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        yield delta(tool_calls=[call | {"index": index, "function": call["function"] | {"arguments": ""}}])
        for piece in answer.pieces(call["function"]["arguments"]):
            yield delta(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield delta(choice["finish_reason"])
    if (answer.body.get("stream_options") or {}).get("include_usage"):
        yield chunk(choices=[], usage=usage)
    yield "data: [DONE]\n\n"


def error(refusal: Refuse) -> Json:
    kind = refusal.code or ("server_error" if refusal.status >= 500 else "invalid_request_error")
    code = refusal.code or _CODES.get(refusal.status)
    return {"error": {"message": refusal.message, "type": kind, "param": None, "code": code}}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": new_id("call"), "type": "function", "function": function}
