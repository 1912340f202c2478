"""Starting a run that outlives its caller. It all blocks.

The caller starts a keeper, and the keeper a coordinator. Each asks the next over a private socket, so no
task or option appears among a process's arguments or in a file.
"""

import os
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.json_lines import Connection
from fanfold.core.values import Json
from fanfold.runs.background_channel import launch
from fanfold.store.home import home
from fanfold.store.runs import RunFolder

if TYPE_CHECKING:
    from fanfold.flows.source import Source

BACKOFF_SECONDS: Sequence[float] = (1, 5, 25)
"""The wait before each unattended resume. There are no more resumes than waits."""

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
            # Such a name means nothing in another process.
            stdin, source = files.enter_context(Path(source.file).open("rb")), replace(source, file="-")
        return _detach({"source": source.stored()}, folder, on_preflight, stdin, piped)


def resume(
    folder: RunFolder,
    flags: dict[str, Any],
    approve: Sequence[str],
    pr: str | None,
    on_preflight: OnPreflight | None,
) -> None:
    _detach({"resume": folder.run, "flags": flags, "approve": list(approve), "pr": pr}, None, on_preflight)


def _detach(
    request: Json,
    folder: Path | None,
    on_preflight: OnPreflight | None,
    stdin: IO[bytes] | int | None = subprocess.DEVNULL,
    piped: bytes | None = None,
) -> RunFolder:
    environment = {**os.environ, "FANFOLD_HOME": str(home())} if os.environ.get("FANFOLD_HOME") else None
    keeper, connection = launch("keeper", stdin=stdin, cwd=folder, env=environment, start_new_session=True)
    with connection:
        try:
            connection.send({**request, "backoff": list(BACKOFF_SECONDS)})
            keeper.communicate(piped)  # This process only forks the keeper, and exits.
            return _await_preflight(connection, on_preflight)
        except KeyboardInterrupt:
            connection.send({"cancel": True})
            with suppress(FanfoldError):
                _await_preflight(connection, None)
            raise


def _await_preflight(connection: Connection, on_preflight: OnPreflight | None) -> RunFolder:
    while message := connection.receive():
        match message:
            case {"ready": path}:
                return RunFolder(Path(path))
            case {"refused": code, "message": text, "usage": usage}:
                raise (UsageError if usage else FanfoldError)(code, text)
            case {"kind": kind, "text": text} if on_preflight:
                on_preflight(kind, text)
    raise FanfoldError("coordinator_died", "The run's process ended before any agent started.")
