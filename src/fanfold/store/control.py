"""The control socket, through which other commands change a live run. One JSON line each way."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.values import Json
from fanfold.store.home import replace_file
from fanfold.store.runs import RunFolder
from fanfold.store.runtime import RuntimeFolder

PATIENCE_SECONDS = 120


@asynccontextmanager
async def serve(folder: RunFolder, handle: Callable[[Json], Json]) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, ValueError):
            request = json.loads(await reader.readline())
            try:
                reply = handle(request)
            except FanfoldError as error:
                reply = {"error": {"code": error.code, "message": error.message}}
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

    runtime = await in_thread(RuntimeFolder)
    try:
        async with await asyncio.start_unix_server(answer, runtime.path / "control", limit=2**23):
            await in_thread(folder.control.unlink, missing_ok=True)
            await in_thread(folder.control.symlink_to, runtime.path / "control")
            yield
    finally:
        await in_thread(folder.control.unlink, missing_ok=True)
        await in_thread(runtime.remove)


def order(folder: RunFolder, request: Json) -> bool:
    """Whether the run was still going, and took the order. Blocks."""
    return reply_to(folder, request) is not None


def reply_to(folder: RunFolder, request: Json) -> Json | None:
    """The run's answer to an order, or None if it is not going. Blocks."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    halts = request.get("command") in ("stop", "pause") and "agent" not in request
    halts = halts and folder.is_live() and folder.summary()["status"] == "running"
    if halts:  # It must hold even if the coordinator is dead, or dies before it has obeyed.
        replace_file(folder.halt, request["command"].encode())
    while folder.is_live():
        with suppress(OSError):  # It is still opening, or already closed, or about to be resumed.
            if not (reply := ask(folder, request)).get("later"):
                return reply
        if time.monotonic() > deadline:
            raise FanfoldError(
                "no_answer", f"Run {folder.run} does not answer. Killing its process loses no work."
            )
        time.sleep(0.05)
    return {} if halts else None


def ask(folder: RunFolder, request: Json) -> Json:
    """Raises `OSError` if no coordinator answers."""
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(30)
        line.connect(str(folder.control.readlink()))
        line.sendall(json.dumps(request).encode() + b"\n")
        answer = line.makefile("rb").readline()
    if not answer:
        raise ConnectionResetError
    reply: Json = json.loads(answer)
    if "error" in reply:
        raise FanfoldError(**reply["error"])
    return reply
