"""How the processes of a detached run start one another and talk: JSON lines on a private socket."""

import os
import socket
import subprocess
import sys
from typing import Any

from fanfold.core.json_lines import Connection


def connect_to_parent() -> Connection:
    """In a process that `launch` started."""
    end = socket.socket(fileno=int(sys.argv[1]))
    end.set_inheritable(False)
    return Connection(end)


def launch(program: str, **how: Any) -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P: nothing in the user's folder may stand in for one of our modules.
        argv = [sys.executable, "-P", "-m", f"fanfold.runs.background_{program}", str(theirs.fileno())]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(argv, pass_fds=[theirs.fileno()], stdout=quiet, stderr=quiet, **how)
    return process, Connection(ours)


def release_stdin() -> None:
    """Let go of the caller's terminal or pipe."""
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
