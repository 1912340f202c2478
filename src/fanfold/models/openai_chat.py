"""Chat Completions, as OpenAI and the many servers that imitate it speak it."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from fanfold.core.model import ModelError, Reply, Request, ToolCall, ToolResult, UserMessage
from fanfold.core.values import Json
from fanfold.models.sse import DONE
from fanfold.models.streaming import Reader, StreamingModel, sendable_arguments, tool_call


@dataclass(slots=True)
class _PartialCall:
    id: str | None = None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)


class _ChatReader(Reader):
    def __init__(self) -> None:
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._calls: list[_PartialCall] = []
        self._open: dict[int | None, _PartialCall] = {}
        self._usage: Json = {}
        self._reason: str | None = None

    def take(self, event: Json) -> None:
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            for name, value in (choice.get("delta") or {}).items():
                if not value:
                    continue
                if name in ("content", "refusal", "reasoning_content", "reasoning"):
                    self._pieces[name].append(value)
                elif name == "tool_calls":
                    for piece in value:
                        self._take_call(piece)
                elif name == "reasoning_details":
                    for piece in value:
                        self._take_detail(piece)
            self._reason = choice.get("finish_reason") or self._reason
        if self._reason or event.get("type") == DONE:
            self.finished = True

    def _take_call(self, piece: Json) -> None:
        index, given_id, function = piece.get("index"), piece.get("id"), piece.get("function") or {}
        call = self._open.get(index)
        # Some servers give every call the same index, or none: then a name starts the next call.
        if not call or (
            function.get("name") and call.name and (given_id != call.id if given_id else index is None)
        ):
            call = self._open[index] = _PartialCall()
            self._calls.append(call)
        call.id = call.id or given_id
        call.name = call.name or function.get("name")
        if arguments := function.get("arguments"):
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        if "extra_content" in piece:  # Where Gemini puts its thought signature.
            call.extra["extra_content"] = piece["extra_content"]

    def _take_detail(self, piece: Json) -> None:
        """OpenRouter streams a block of reasoning in pieces, but its signature holds only for the whole."""
        last = self._details[-1] if self._details else {}
        name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece["type"])
        same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if name and same and not last.get("signature"):
            text = (last.get(name) or "") + (piece.get(name) or "")
            last |= {key: value for key, value in piece.items() if value} | {name: text}
        else:
            self._details.append(piece)

    def tokens(self) -> tuple[int | None, int | None, int | None, int | None]:
        cache = self._usage.get("prompt_tokens_details") or {}
        return (
            self._usage.get("prompt_tokens"),
            self._usage.get("completion_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        )

    def reply(self) -> Reply:
        said: Json = {name: "".join(pieces) for name, pieces in self._pieces.items()}
        if "refusal" in said or self._reason == "content_filter":
            raise ModelError("refused", f"The model refused. {said.get('refusal', '')}".strip())
        if self._reason == "error":
            raise ModelError("unavailable", "The server ended the reply with an error.")
        text = said.pop("content", "")
        if self._details:
            said.pop("reasoning", None)  # The same words, without their signatures.
            said["reasoning_details"] = self._details
        calls: list[ToolCall] = []
        for partial in self._calls:
            calls.append(tool_call(partial.id, partial.name, "".join(partial.arguments), calls))
        message = _assistant(Reply(text, tuple(calls))) | said
        for sent, partial in zip(message.get("tool_calls", ()), self._calls, strict=True):
            sent |= partial.extra
        return Reply(text, tuple(calls), "length" if self._reason == "length" else "end", verbatim=(message,))


class ChatModel(StreamingModel):
    path = "/chat/completions"
    reader = _ChatReader
    searches = False

    def _body(self, request: Request, origin: str) -> Json:
        turns: list[Json] = [{"role": "system", "content": "\n\n".join(request.system)}]
        for message in request.messages:
            match message:
                case ToolResult():
                    turns.append({"role": "tool", "tool_call_id": message.call_id, "content": message.text})
                case UserMessage() if turns[-1]["role"] == "user":
                    # Many chat templates insist that the roles alternate.
                    turns[-1]["content"] += f"\n\n{message.text}"
                case UserMessage():
                    turns.append({"role": "user", "content": message.text})
                case Reply() if message.text or message.calls:
                    turns += message.verbatim if message.origin == origin else [_assistant(message)]
        body: Json = {"messages": turns, "stream_options": {"include_usage": True}}
        if request.effort:
            body["reasoning_effort"] = request.effort
        tools = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                },
            }
            for tool in request.tools
        ]
        return {**body, "tools": tools} if tools else body


def _assistant(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": sendable_arguments(call)},
            }
            for call in reply.calls
        ]
    return message
