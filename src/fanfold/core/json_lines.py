"""The protocol of fanfold's own sockets: one JSON object a line, and one encoding of errors.

The control socket, agents' links and the processes of a background run all use it.
"""

import json
import select
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.values import Json


def encode(message: Json, *, escape: bool = True) -> bytes:
    """Without `escape` the line is plain UTF-8, which is shorter but loses lone surrogates."""
    return json.dumps(message, ensure_ascii=escape).encode(errors="replace") + b"\n"


def decode(line: bytes | bytearray) -> Json | None:
    """None unless the line is complete and holds a JSON object."""
    with suppress(ValueError, RecursionError):
        if line.endswith(b"\n") and isinstance(message := json.loads(line), dict):
            return message
    return None


def error_reply(error: FanfoldError) -> Json:
    return {"error": {"code": error.code, "message": error.message, "usage": isinstance(error, UsageError)}}


def error_in(reply: Json) -> FanfoldError | None:
    """The inverse of `error_reply`. None for any other reply."""
    if not (error := reply.get("error")):
        return None
    return (UsageError if error.get("usage") else FanfoldError)(error["code"], error["message"])


def request(address: str | Path, data: bytes, timeout: float | None = None) -> Json | None:
    """Send `data` on a new connection and wait for one reply. None if the server hangs up first.

    Raises the error that the reply holds, or `OSError` if the server cannot be reached.
    """
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(timeout)
        client.connect(str(address))
        with suppress(BrokenPipeError):  # The server may refuse before it has read the whole request.
            client.sendall(data)
        reply = decode(client.makefile("rb").readline())
    if reply and (error := error_in(reply)):
        raise error
    return reply


class Connection:
    """A lasting, blocking connection to a process that may exit at any time."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._unread = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Json) -> None:
        """Does nothing if the peer has gone."""
        with suppress(OSError):
            self._socket.sendall(encode(message))

    def receive(self, timeout: float | None = None) -> Json | None:
        """The next message; an empty one after `timeout` seconds; None once the peer has gone."""
        while not (end := self._unread.find(b"\n") + 1):
            if timeout is not None and not select.select([self._socket], [], [], timeout)[0]:
                return {}
            try:
                data = self._socket.recv(2**20)
            except ConnectionError:
                return None
            if not data:
                return None
            self._unread += data
        message = decode(self._unread[:end])
        del self._unread[:end]
        return message
