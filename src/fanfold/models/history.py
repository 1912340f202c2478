"""One agent's conversation, stored as it grows so that a later attempt can go on from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

from fanfold.core.model import Message, Reply, ToolCall, ToolResult, UserMessage
from fanfold.core.protocols import Link
from fanfold.core.text import ending
from fanfold.core.values import Json, Usage

LOGGED_RESULT_CHARS = 1_000
CUT_OFF = "Your reply was cut off at the output limit. Go on from where it stopped, in smaller pieces."


@dataclass(frozen=True, slots=True)
class Notes(UserMessage):
    """A compaction summary. In the model's context, it and `task` replace all earlier messages."""

    task: str


class History:
    def __init__(self, prompt: str, memory: Sequence[Json], link: Link) -> None:
        self.task = prompt
        self.messages: list[Message] = _conversation(prompt, memory)
        self._inherited = len(self.messages) - sum("native" in record for record in memory) - 1
        self._link = link

    async def add(self, message: Message) -> None:
        await self._link.remember(_record(message))
        self.messages.append(message)
        if isinstance(message, ToolResult):
            label = "" if message.status == "ok" else f"[{message.status}] "
            self._link.log(indent(label + ending(message.text, LOGGED_RESULT_CHARS), "  ") + "\n")
        elif isinstance(message, Reply) and message.text:
            self._link.log(f"{message.text}\n")

    @property
    def context(self) -> list[Message]:
        """What the model is sent."""
        for at in reversed(range(len(self.messages))):
            if isinstance(notes := self.messages[at], Notes):
                return [UserMessage(notes.task), *self.messages[at:]]
        return self.messages

    def kept(self) -> tuple[list[UserMessage], list[Message]]:
        """What notes should quote: the follow-ups and mail so far, and then the latest step."""
        own = [message for message in self.messages[self._inherited + 1 :] if not isinstance(message, Notes)]
        step = max((at for at, message in enumerate(own) if isinstance(message, Reply)), default=0)
        told = [each for each in own[:step] if isinstance(each, UserMessage) and each.text != CUT_OFF]
        return told, own[step:]

    @property
    def last(self) -> Message:
        return next(message for message in reversed(self.messages) if not isinstance(message, Notes))

    @property
    def finished(self) -> bool:
        return isinstance(self.last, Reply) and self.last.final

    @property
    def cut_off(self) -> bool:
        """Whether the latest reply hit the output limit, and only tool results have followed it."""
        latest = next(message for message in reversed(self.messages) if not isinstance(message, ToolResult))
        return isinstance(latest, Reply) and latest.stop == "length"

    def unanswered(self) -> list[ToolCall]:
        """The calls of the latest reply that have no result."""
        answered = set()
        for message in reversed(self.messages):
            if isinstance(message, Reply):
                return [call for call in message.calls if call.id not in answered]
            if isinstance(message, ToolResult):
                answered.add(message.call_id)
        return []

    def latest_round(self) -> list[Message]:
        """The messages since the model's previous final answer."""
        ends = [
            at
            for at, message in enumerate(self.messages[:-1])
            if isinstance(message, Reply) and message.final
        ]
        return self.messages[max(ends[-1] + 1 if ends else 0, self._inherited) :]


def _conversation(prompt: str, memory: Sequence[Json]) -> list[Message]:
    """Restore the messages. A fork starts with its parent's, up to the reply that asked for the fork."""
    inherited = _conversation(**memory[0]["fork"]) if memory and "fork" in memory[0] else []
    asking = max((at for at, message in enumerate(inherited) if isinstance(message, Reply)), default=None)
    return [
        *inherited[:asking],
        UserMessage(prompt),
        *filter(None, (_restored(each, prompt) for each in memory)),
    ]


# These records are a stored format: add keys, and rename nothing.
def _record(message: Message) -> Json:
    match message:
        case Notes():
            return {"native": "notes", "text": message.text}
        case UserMessage():
            return {"native": "user", "text": message.text}
        case ToolResult():
            return {
                "native": "result",
                "call": message.call_id,
                "text": message.text,
                "status": message.status,
                "write": message.write,
            }
    return {
        "native": "reply",
        "text": message.text,
        "calls": [[call.id, call.name, call.arguments] for call in message.calls],
        "stop": message.stop,
        "verbatim": list(message.verbatim),
        "origin": message.origin,
        "tokens": [message.usage.input_tokens, message.usage.output_tokens],
    }


def _restored(record: Json, prompt: str) -> Message | None:
    """None for another worker's record."""
    match record.get("native"):
        case "notes":
            return Notes(record["text"], prompt)
        case "user":
            return UserMessage(record["text"])
        case "result":
            return ToolResult(record["call"], record["text"], record["status"], record["write"])
        case "reply":
            calls = tuple(ToolCall(*call) for call in record["calls"])
            verbatim = tuple(record["verbatim"])
            usage = Usage(*record.get("tokens", ()))
            return Reply(record["text"], calls, record["stop"], usage, verbatim, record["origin"])
    return None
