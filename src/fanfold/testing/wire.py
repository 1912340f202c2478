"""What the wire formats share: `Conversation` for reading a request, and `Answer` for writing a reply."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fanfold.core.values import Json
from fanfold.testing.script import Api, Call, Refuse, Request, Say, Think

# Text blocks that the agent CLIs inject into user messages.
_INJECTED = re.compile(
    r"\s*(<(system-reminder|environment_context|turn_aborted|session_context)>"
    r"|# AGENTS\.md instructions for )"
)


class Invalid(Exception):
    """The real API would answer 400."""


@dataclass(slots=True)
class Conversation:
    """Takes a request's messages in order, validates them and summarises them."""

    system: list[str] = field(default_factory=list)
    tools: dict[str, Json] = field(default_factory=dict)
    _said: list[str] = field(default_factory=list)
    _results: list[str] = field(default_factory=list)
    _unanswered: set[str] = field(default_factory=set)
    _turn: int = 0
    _step: int = 0
    _replying: bool = False

    def user(self, blocks: list[str]) -> None:
        self._replying = False
        if own := [block for block in blocks if not _INJECTED.match(block)]:
            self.require_answers()
            self._said.append("\n".join(own))
            self._step = 0

    def reply(self, *calls: str) -> None:
        """Add to the model's reply, which may span several messages or items."""
        if not self._replying:
            self.require_answers()
            self._replying = True
            self._turn += 1
            self._step += 1
            self._results = []
        self._unanswered.update(calls)

    def result(self, call: str, content: Any) -> None:
        if call not in self._unanswered:
            raise Invalid(f"The tool result for {call} follows no unanswered tool call.")
        self._unanswered.remove(call)
        self._replying = False
        self._results.append("\n".join(texts(content)))

    def require_answers(self) -> None:
        if self._unanswered:
            raise Invalid(f"No tool result follows the tool call {', '.join(sorted(self._unanswered))}.")

    def request(self, api: Api, body: Json, headers: Mapping[str, str]) -> Request:
        self.require_answers()
        said = self._said or [""]
        return Request(
            api=api,
            model=body["model"],
            system="\n".join(self.system),
            prompt=said[0],
            last=said[-1],
            turn=self._turn,
            step=self._step,
            results=self._results,
            tools=list(self.tools),
            body=body,
            headers=headers,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """A reply, and all that a wire format needs to write it."""

    parts: list[Say | Think | Call]
    body: Json
    tools: Mapping[str, Json]
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    chunks: int

    @property
    def calls(self) -> bool:
        return any(isinstance(part, Call) for part in self.parts)

    def pieces(self, text: str) -> list[str]:
        """`text` as it is streamed: in `chunks` pieces, or one a character if it is shorter."""
        count = min(self.chunks, len(text))
        return [text[len(text) * n // count : len(text) * (n + 1) // count] for n in range(count)]


class Wire(Protocol):
    """A wire format. Each is a module."""

    def read(self, body: Json) -> Conversation: ...

    def whole(self, answer: Answer) -> Json: ...

    def stream(self, answer: Answer) -> Iterator[str]: ...

    def error(self, refusal: Refuse) -> Json: ...


def texts(content: Any) -> list[str]:
    """The text of a message's content, which every format gives as a string or as blocks."""
    if isinstance(content, str):
        return [content]
    return [block["text"] for block in content or () if "text" in block]


def signature(thinking: str) -> str:
    return hashlib.sha256(thinking.encode(errors="replace")).hexdigest()


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def event(kind: str, /, **fields: Any) -> str:
    """A named server-sent event."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
