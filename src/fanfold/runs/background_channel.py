"""How the processes of a detached run start one another and talk: JSON lines on a private socket."""

import json
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

from fanfold.core.values import Json


class Line:
    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._unread = bytearray()

    @classmethod
    def to_parent(cls) -> "Line":
        end = socket.socket(fileno=int(sys.argv[1]))
        end.set_inheritable(False)
        return cls(end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._end.close()

    def send(self, message: Json) -> None:
        """A run goes on whether or not anyone still listens."""
        with suppress(OSError):
            self._end.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, seconds: float | None = None) -> Json | None:
        """The next message; an empty one if none came in time; None once the other side has gone."""
        while (end := self._unread.find(b"\n")) < 0:
            if seconds is not None and not select.select([self._end], [], [], seconds)[0]:
                return {}
            try:
                data = self._end.recv(2**20)
            except ConnectionError:
                return None
            if not data:
                return None
            self._unread += data
        message: Json = json.loads(self._unread[:end])
        del self._unread[: end + 1]
        return message


def launch(program: str, **how: Any) -> tuple["subprocess.Popen[bytes]", Line]:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P: nothing in the user's folder may stand in for one of our modules.
        argv = [sys.executable, "-P", "-m", f"fanfold.runs.background_{program}", str(theirs.fileno())]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(argv, pass_fds=[theirs.fileno()], stdout=quiet, stderr=quiet, **how)
    return process, Line(ours)


def release_stdin() -> None:
    """Let go of the caller's terminal or pipe."""
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
