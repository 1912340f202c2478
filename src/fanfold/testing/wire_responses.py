"""OpenAI's Responses API. It stores nothing, so each request must hold the whole conversation."""

import json
import time
from collections.abc import Iterator

from fanfold.core.values import Json
from fanfold.testing import wire_chat
from fanfold.testing.script import Call, Say, Think
from fanfold.testing.wire import Answer, Conversation, Invalid, event, new_id, signature, texts

error = wire_chat.error

# For each kind of item: the field that is streamed, and the name of its events.
_CALLS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
_PARTS = {
    "message": ("content", "output_text", "content_part"),
    "reasoning": ("summary", "reasoning_summary_text", "reasoning_summary_part"),
}


def read(body: Json) -> Conversation:
    if body.get("previous_response_id"):
        raise Invalid("The scripted model stores no responses: send the whole conversation as `input`.")
    conversation = Conversation(texts(body.get("instructions")), _tools(body.get("tools") or []))
    given = body["input"]
    items: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for item in items:
        kind = item.get("type", "message")
        if kind in _CALLS:
            conversation.reply(item["call_id"])
        elif kind.removesuffix("_output") in _CALLS:
            conversation.result(item["call_id"], item["output"])
        elif kind == "additional_tools":
            conversation.tools |= _tools(item["tools"])
        elif kind == "reasoning":
            if item.get("encrypted_content") != signature("".join(texts(item["summary"]))):
                raise Invalid(f"The encrypted content for item {item.get('id')} could not be verified.")
            conversation.reply()
        elif kind != "message":
            continue
        elif item["role"] == "assistant":
            conversation.reply()
        elif item["role"] == "user":
            conversation.user(texts(item["content"]))
        else:
            conversation.system += texts(item["content"])
    return conversation


def whole(answer: Answer) -> Json:
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
        "model": answer.body["model"],
        "output": [_item(part, answer) for part in answer.parts],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    }


def stream(answer: Answer) -> Iterator[str]:
    response = whole(answer)
    events: list[tuple[str, Json]] = [
        ("created", {"response": response | {"status": "in_progress", "output": [], "usage": None}})
    ]
    for index, item in enumerate(response["output"]):
        events += [(kind, fields | {"output_index": index}) for kind, fields in _events(item, answer)]
    events.append(("completed", {"response": response}))
    for number, (kind, fields) in enumerate(events):
        yield event(f"response.{kind}", sequence_number=number, **fields)


def _events(item: Json, answer: Answer) -> Iterator[tuple[str, Json]]:
    at = {"item_id": item["id"]}
    if item["type"] in _CALLS:
        key, name = _CALLS[item["type"]]
        yield "output_item.added", {"item": item | {key: "", "status": "in_progress"}}
        yield from ((f"{name}.delta", at | {"delta": piece}) for piece in answer.pieces(item[key]))
        yield f"{name}.done", at | {key: item[key], "name": item["name"]}
    else:
        key, name, holder = _PARTS[item["type"]]
        (part,) = item[key]
        at |= {f"{key}_index": 0, "logprobs": []}
        yield "output_item.added", {"item": item | {key: []}}
        yield f"{holder}.added", at | {"part": part | {"text": ""}}
        yield from ((f"{name}.delta", at | {"delta": piece}) for piece in answer.pieces(part["text"]))
        yield f"{name}.done", at | {"text": part["text"]}
        yield f"{holder}.done", at | {"part": part}
    yield "output_item.done", {"item": item}


def _item(part: Say | Think | Call, answer: Answer) -> Json:
    if isinstance(part, Think):
        return {
            "type": "reasoning",
            "id": new_id("rs"),
            "summary": [{"type": "summary_text", "text": part.text}],
            "encrypted_content": signature(part.text),
        }
    done = {"status": "completed"}
    if isinstance(part, Say):
        content = [{"type": "output_text", "text": part.text, "annotations": []}]
        return {"type": "message", "id": new_id("msg"), "role": "assistant", "content": content, **done}
    tool = answer.tools.get(part.name, {})
    call = {"call_id": new_id("call"), "name": part.name, **done}
    if "namespace" in tool:
        call["namespace"] = tool["namespace"]
    if tool.get("type") == "custom":
        return {"type": "custom_tool_call", "id": new_id("ctc"), "input": part.arguments["input"], **call}
    return {"type": "function_call", "id": new_id("fc"), "arguments": json.dumps(part.arguments), **call}


def _tools(offered: list[Json]) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for tool in offered:
        if tool["type"] == "namespace":
            found |= {inner["name"]: inner | {"namespace": tool["name"]} for inner in tool["tools"]}
        else:
            found[tool.get("name") or tool["type"]] = tool
    return found
