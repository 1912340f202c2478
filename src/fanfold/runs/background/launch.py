"""Starting the processes of a background run. Every function blocks."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError
from fanfold.core.json_lines import Connection, error_in
from fanfold.core.values import Json
from fanfold.store.home import home
from fanfold.store.runs import RunFolder

if TYPE_CHECKING:
    from fanfold.flows.source import Source

BACKOFF_SECONDS: Sequence[float] = (1, 5, 25)
"""The delay before each unattended resume. After the last, the supervisor gives up."""

OnPreflight = Callable[[str, str], None]
"""Called during the preflight with "announced", "noticed" or "printed" and a text, or "run" and the id."""


def start(source: "Source", folder: Path, piped: bytes | None, on_preflight: OnPreflight | None) -> RunFolder:
    with ExitStack() as files:
        stdin: IO[bytes] | int | None = subprocess.DEVNULL
        if piped is not None:
            stdin = subprocess.PIPE
        elif source.file == "-":
            stdin = None
        elif source.file and source.file.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/fd/")):
            # These paths name this process's descriptors, so the file is passed as standard input.
            stdin, source = files.enter_context(Path(source.file).open("rb")), replace(source, file="-")
        return _detach({"source": source.stored()}, folder, on_preflight, stdin, piped)


def resume(folder: RunFolder, how: Json, on_preflight: OnPreflight | None) -> None:
    _detach({"resume": folder.run, **how}, None, on_preflight)


def _detach(
    request: Json,
    folder: Path | None,
    on_preflight: OnPreflight | None,
    stdin: IO[bytes] | int | None = subprocess.DEVNULL,
    piped: bytes | None = None,
) -> RunFolder:
    environment = {**os.environ, "FANFOLD_HOME": str(home())} if os.environ.get("FANFOLD_HOME") else None
    supervisor, connection = spawn(
        "supervisor", stdin=stdin, cwd=folder, env=environment, start_new_session=True
    )
    with connection:
        try:
            connection.send({**request, "backoff": list(BACKOFF_SECONDS)})
            supervisor.communicate(piped)  # This process only forks the supervisor, and exits.
            return _await_preflight(connection, on_preflight)
        except KeyboardInterrupt:
            connection.send({"cancel": True})
            with suppress(FanfoldError):
                _await_preflight(connection, None)
            raise


def _await_preflight(connection: Connection, on_preflight: OnPreflight | None) -> RunFolder:
    while message := connection.receive():
        if error := error_in(message):
            raise error
        match message:
            case {"ready": path}:
                return RunFolder(Path(path))
            case {"kind": kind, "text": text} if on_preflight:
                on_preflight(kind, text)
    raise FanfoldError(Code.COORDINATOR_DIED, "The run's process ended before any agent started.")


def connect_to_parent() -> Connection:
    """In a process that `spawn` started."""
    end = socket.socket(fileno=int(sys.argv[1]))
    end.set_inheritable(False)
    return Connection(end)


def spawn(module: str, **options: Any) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Run a module of this package as a child process, with a connection to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        # -P: no file in the user's folder may shadow one of our modules.
        argv = [sys.executable, "-P", "-m", f"fanfold.runs.background.{module}", str(theirs.fileno())]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(argv, pass_fds=[theirs.fileno()], stdout=quiet, stderr=quiet, **options)
    return process, Connection(ours)


def release_stdin() -> None:
    """Let go of the caller's terminal or pipe."""
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
