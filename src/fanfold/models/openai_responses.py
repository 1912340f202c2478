"""OpenAI's Responses API, with nothing stored at the provider."""

from fanfold.core.model import (
    Message,
    ModelError,
    Reply,
    Request,
    Source,
    ToolCall,
    ToolResult,
    UserMessage,
)
from fanfold.core.values import Json
from fanfold.models.failures import failure
from fanfold.models.streaming import Reader, StreamingModel, digest, sendable_arguments, tool_call


class _ResponsesReader(Reader):
    """Deltas are skipped: each item comes again whole, and only then is its encrypted reasoning complete."""

    def __init__(self) -> None:
        self._items: list[Json] = []
        self._response: Json = {}

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._response = event["response"]
                self.finished = True
            case "response.failed":
                self._response = event["response"]
                raise failure(self._response.get("error"))

    def tokens(self) -> tuple[int | None, int | None, int | None, int | None]:
        usage = self._response.get("usage") or {}
        cache = usage.get("input_tokens_details") or {}
        return (
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        )

    def _output(self) -> list[Json]:
        return self._items or self._response.get("output") or []

    def _actions(self) -> list[Json]:
        return [item.get("action") or {} for item in self._output() if item["type"] == "web_search_call"]

    def searches(self) -> int:
        return sum(action.get("type", "search") == "search" for action in self._actions())

    def reply(self) -> Reply:
        items = self._output()
        messages = [item["content"] for item in items if item["type"] == "message"]
        refusals = [part["refusal"] for parts in messages for part in parts if part["type"] == "refusal"]
        cut = (self._response.get("incomplete_details") or {}).get("reason")
        if refusals or cut == "content_filter":
            raise ModelError("refused", f"The model refused. {' '.join(refusals)}".strip())
        calls: list[ToolCall] = []
        for item in items:
            if item["type"] == "function_call":
                calls.append(
                    call := tool_call(item.get("call_id"), item.get("name"), item["arguments"], calls)
                )
                item |= _function_call(call)
        # The API refuses reasoning that it would have to look up, or that nothing follows.
        kept = [
            item
            for item in items
            if item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
        ]
        while kept and kept[-1]["type"] == "reasoning":
            kept.pop()
        text = "\n\n".join("".join(part.get("text", "") for part in parts) for parts in messages)
        incomplete = cut or self._response.get("status") == "incomplete"
        cited = [note for parts in messages for part in parts for note in part.get("annotations") or ()]
        seen = [source for action in self._actions() for source in action.get("sources") or ()]
        sources = tuple(
            Source(each["url"], each.get("title") or "") for each in cited + seen if each.get("url")
        )
        return Reply(
            text, tuple(calls), "length" if incomplete else "end", verbatim=tuple(kept), sources=sources
        )


class ResponsesModel(StreamingModel):
    path = "/responses"
    reader = _ResponsesReader

    def _body(self, request: Request, origin: str) -> Json:
        body: Json = {
            "store": False,
            "include": ["reasoning.encrypted_content"],
            # A key for each conversation sends all of its calls to the machine that has it cached.
            "prompt_cache_key": digest(request.messages[0]),
            "instructions": "\n\n".join(request.system),
            "input": [item for message in request.messages for item in _items(message, origin)],
            "tools": [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "strict": False,  # Strict schemas cannot have optional arguments.
                }
                for tool in request.tools
            ],
        }
        if request.effort:
            body["reasoning"] = {"effort": request.effort}
        if request.search:
            body["include"] = ["web_search_call.action.sources"]
            body |= {"tools": [{"type": "web_search"}], "tool_choice": "required", "max_tool_calls": 3}
        return body


def _items(message: Message, origin: str) -> list[Json]:
    match message:
        case ToolResult():
            return [{"type": "function_call_output", "call_id": message.call_id, "output": message.text}]
        case UserMessage():
            return [{"type": "message", "role": "user", "content": message.text}]
        case Reply() if message.origin == origin:
            return list(message.verbatim)
    said = [{"type": "message", "role": "assistant", "content": message.text}] if message.text else []
    return [*said, *map(_function_call, message.calls)]


def _function_call(call: ToolCall) -> Json:
    arguments = sendable_arguments(call)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}
