"""fanfold's end of an ACP connection, through the official SDK. Importing this is slow."""

import json
import logging
from typing import Any

from acp import schema
from pydantic import BaseModel

from fanfold.core.values import Json
from fanfold.isolation.stdio import LINE_BYTES, StdioProcess
from fanfold.workers.acp.events import AcpReader

# With no handler, Python would print the SDK's tracebacks on the terminal.
logging.getLogger("acp").addHandler(logging.NullHandler())


def to_json(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)


class Transport:
    """Replaces the SDK's transport, which would start the agent outside its place."""

    def __init__(self, stdio: StdioProcess, reader: AcpReader) -> None:
        self._stdio = stdio
        self._reader = reader

    async def send(self, message: Json) -> None:
        self._stdio.send(json.dumps(message, ensure_ascii=False))

    async def receive(self) -> Json | None:
        while line := await self._stdio.receive():
            self._reader.link.alive()
            if len(line) > LINE_BYTES:  # It may be a request, whose answer the agent would await for ever.
                self._reader.error = f"it sent a message of more than {LINE_BYTES:,} bytes"
                return None
            text = line.decode("utf-8-sig", errors="replace")
            try:
                message = json.loads(text)
            except (ValueError, RecursionError):
                message = None
            if isinstance(message, dict) and "jsonrpc" in message:
                match message:
                    case {"result": {"stopReason": _, "usage": dict(usage)}}:
                        self._reader.tokens = usage  # Agents send it, but the SDK's model drops it.
                return message
            self._reader.stray_output(f"{text}\n")
        return None

    async def close(self) -> None:
        """Whoever opened the process ends it."""
        return


class Client:
    """Offers no file system and no terminal, so the agent acts only inside its place."""

    def __init__(self, reader: AcpReader) -> None:
        self._reader = reader
        self.session: str | None = None
        """Set once the prompt is sent. Before that, updates only replay a loaded session."""

    async def session_update(self, session_id: str, update: BaseModel, **_: Any) -> None:
        if session_id == self.session:
            self._reader.read(to_json(update))

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        # Never "always": the agent would stop asking, and might save that in the user's settings.
        kind = "allow_once" if await self._reader.allows(to_json(tool_call)) else "reject_once"
        for option in options:
            if option.kind == kind:
                chosen = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))
