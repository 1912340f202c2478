"""Exchanges lines with a long-running command, such as an MCP server or an ACP agent, over its stdio."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

from fanfold.core.cancellation import finish
from fanfold.core.protocols import Place

LINE_BYTES = 16 * 2**20
_STDERR_LINE_BYTES = 2**16
_SECONDS_TO_EXIT = 1.0


class _Lines:
    """Cuts a stream into lines. Of one that is longer than `limit`, it keeps a byte more than that."""

    def __init__(self, take: Callable[[bytes], None], limit: int) -> None:
        self._take = take
        self._limit = limit
        self._line = bytearray()

    def write(self, data: bytes) -> None:
        for number, piece in enumerate(data.split(b"\n")):
            if number:
                self.flush()
            self._line += piece[: self._limit + 1 - len(self._line)]

    def flush(self) -> None:
        line, self._line = bytes(self._line), bytearray()
        if line.strip():
            self._take(line)


class StdioProcess:
    def __init__(self) -> None:
        self._outgoing: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._incoming: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.code: int | None = None
        """Set if the command has exited by itself."""

    def send(self, line: str) -> None:
        self._outgoing.put_nowait(line.encode(errors="replace") + b"\n")

    async def receive(self) -> bytes | None:
        """The next line of stdout, or None at its end. One longer than `LINE_BYTES` is incomplete."""
        return await self._incoming.get()

    async def _input(self) -> AsyncIterator[bytes]:
        while line := await self._outgoing.get():
            yield line

    async def _run(
        self,
        place: Place,
        argv: Sequence[str],
        env: Mapping[str, str | None],
        on_stderr: Callable[[str], None],
    ) -> None:
        stdout = _Lines(self._incoming.put_nowait, LINE_BYTES)
        stderr = _Lines(lambda line: on_stderr(line.decode(errors="replace") + "\n"), _STDERR_LINE_BYTES)
        try:
            self.code = await place.run(
                argv, stdout=stdout.write, stderr=stderr.write, stdin=self._input(), env=env
            )
        finally:
            stdout.flush()
            stderr.flush()
            self._incoming.put_nowait(None)


@asynccontextmanager
async def open_stdio(
    place: Place, argv: Sequence[str], env: Mapping[str, str | None], on_stderr: Callable[[str], None]
) -> AsyncIterator[StdioProcess]:
    """Run `argv` for as long as the block lasts. `on_stderr` gets each line of its stderr.

    After a block that ends normally, the command has a moment to exit at the end of its input.
    """
    stdio = StdioProcess()
    process = asyncio.create_task(stdio._run(place, argv, env, on_stderr))
    try:
        yield stdio
        stdio._outgoing.put_nowait(None)
        await asyncio.wait([process], timeout=_SECONDS_TO_EXIT)
    finally:
        process.cancel()
        await finish(asyncio.wait([process]))
        if not process.cancelled():
            process.result()
