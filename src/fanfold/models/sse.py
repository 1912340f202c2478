"""Server-sent events as plain dicts.

The SDKs' own streams build a typed object for each event, which costs ten times the CPU.
"""

import json
from collections.abc import Callable, Iterator

from fanfold.core.values import Json

DONE = "[DONE]"
_decode: Callable[[str], Json] = json.JSONDecoder().decode


class EventParser:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._data: list[str] = []
        self._is_error = False

    def feed(self, chunk: bytes) -> Iterator[Json]:
        """The events that `chunk` completes. Raises `ValueError` on reaching one whose JSON is broken."""
        whole, newline, rest = chunk.rpartition(b"\n")
        if not newline:
            self._partial += chunk
            return
        text = (self._partial + whole).decode(errors="replace")
        self._partial = bytearray(rest)
        for line in text.split("\n"):
            field, _, value = line.partition(":")
            if field in ("data", "\ufeffdata"):
                self._data.append(value)
            elif line in ("", "\r"):
                if (event := self._event()) is not None:
                    yield event
            elif field == "event":
                self._is_error = value.strip() == "error"
            elif field == "error":  # Older versions of llama.cpp have this in the place of `data`.
                self._data.append(value)
                self._is_error = True

    def _event(self) -> Json | None:
        data, is_error = "\n".join(self._data).strip(), self._is_error
        self._data, self._is_error = [], False
        if is_error:
            return {"type": "error", "error": data}
        if data == DONE:
            return {"type": DONE}
        return _decode(data) if data.startswith(("{", "[")) else None  # The rest keeps the connection alive.
