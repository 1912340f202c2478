"""Google's Gemini API: `generateContent` and `streamGenerateContent`."""

import json
from collections.abc import Iterator

from fanfold.core.values import Json
from fanfold.testing.script import Call, Refuse, Say, Think
from fanfold.testing.wire import Answer, Conversation, new_id, texts

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def read(body: Json) -> Conversation:
    declared = (tool for group in body.get("tools") or () for tool in group.get("functionDeclarations", ()))
    conversation = Conversation(tools={tool["name"]: tool for tool in declared})
    conversation.system += texts(body.get("systemInstruction", {}).get("parts"))
    for content in body["contents"]:
        parts = content["parts"]
        if content.get("role") == "model":
            conversation.reply(*(_id(part["functionCall"]) for part in parts if "functionCall" in part))
            continue
        for result in (part["functionResponse"] for part in parts if "functionResponse" in part):
            said = result["response"]
            conversation.result(_id(result), str(said.get("output") or said.get("error") or json.dumps(said)))
        conversation.user(texts(parts))
    return conversation


def whole(answer: Answer) -> Json:
    return _response(answer, [_part(part) for part in answer.parts], last=True)


def stream(answer: Answer) -> Iterator[str]:
    parts: list[Json] = []
    for part in answer.parts:
        if isinstance(part, Call):
            parts.append(_part(part))
        else:
            parts += (_part(part) | {"text": piece} for piece in answer.pieces(part.text))
    for each in parts[:-1]:
        yield f"data: {json.dumps(_response(answer, [each], last=False))}\r\n\r\n"
    yield f"data: {json.dumps(_response(answer, parts[-1:], last=True))}\r\n\r\n"


def error(refusal: Refuse) -> Json:
    status = refusal.code or _STATUSES.get(refusal.status, "INTERNAL")
    body: Json = {"code": refusal.status, "message": refusal.message, "status": status}
    if refusal.retry_after is not None:
        kind = "type.googleapis.com/google.rpc.RetryInfo"
        body["details"] = [{"@type": kind, "retryDelay": f"{refusal.retry_after:g}s"}]
    return {"error": body}


def _id(call: Json) -> str:
    return str(call.get("id") or call["name"])


def _part(part: Say | Think | Call) -> Json:
    if isinstance(part, Call):
        return {"functionCall": {"id": new_id("call"), "name": part.name, "args": part.arguments}}
    return {"text": part.text, "thought": True} if isinstance(part, Think) else {"text": part.text}


def _response(answer: Answer, parts: list[Json], *, last: bool) -> Json:
    candidate: Json = {"index": 0, "content": {"role": "model", "parts": parts}}
    response: Json = {"candidates": [candidate], "modelVersion": answer.body["model"]}
    if last:
        candidate["finishReason"] = "STOP"
        response["usageMetadata"] = {
            "promptTokenCount": answer.input_tokens,
            "cachedContentTokenCount": answer.cached_tokens,
            "candidatesTokenCount": answer.output_tokens,
            "totalTokenCount": answer.input_tokens + answer.output_tokens,
        }
    return response
