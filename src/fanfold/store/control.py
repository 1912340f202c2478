"""The control socket, through which `RunClient` commands a live run. One request and one reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress

from fanfold.core import json_lines
from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.values import Json
from fanfold.store.runs import RunFolder
from fanfold.store.runtime_folder import RuntimeFolder

_REQUEST_BYTES = 2**23
_REPLY_SECONDS = 30


@asynccontextmanager
async def serve(folder: RunFolder, handle: Callable[[Json], Awaitable[Json]]) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, ValueError):
            if (request := json_lines.decode(await reader.readline())) is None:
                return
            try:
                reply = await handle(request)
            except FanfoldError as error:
                # Never a UsageError: a command that the run refuses exits with 1, not 2.
                reply = json_lines.error_reply(FanfoldError(error.code, error.message))
            writer.write(json_lines.encode(reply))
            await writer.drain()

    runtime = await in_thread(RuntimeFolder)
    try:
        async with await asyncio.start_unix_server(answer, runtime.path / "control", limit=_REQUEST_BYTES):
            await in_thread(folder.control.unlink, missing_ok=True)
            await in_thread(folder.control.symlink_to, runtime.path / "control")
            yield
    finally:
        await in_thread(folder.control.unlink, missing_ok=True)
        await in_thread(runtime.remove)


def ask(folder: RunFolder, request: Json) -> Json | None:
    """The coordinator's reply, or None if no coordinator answers. Blocks. Use it through `RunClient`."""
    try:
        return json_lines.request(folder.control.readlink(), json_lines.encode(request), _REPLY_SECONDS)
    except OSError:
        return None
