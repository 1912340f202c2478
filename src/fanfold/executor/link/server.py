"""The run's end of its agents' links: one socket, on which a token selects one attempt's link."""

import asyncio
import os
import secrets
import shlex
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Protocol, Self

from fanfold.core import json_lines
from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.protocols import Link
from fanfold.core.values import Json
from fanfold.executor.link.client import MESSAGE_BYTES, TASKS_BYTES, VARIABLE, check_size
from fanfold.store.runtime_folder import RuntimeFolder
from fanfold.workers.selection import AGENT_CLIS

_MCP_PROXY = (sys.executable, "-I", "-S", str(Path(__file__).with_name("mcp_proxy.py")))
_HOOK = (*_MCP_PROXY[:-1], str(Path(__file__).with_name("hook.py")))
_ENDED = UsageError("link_closed", "The attempt that this shell belongs to has ended, so its link is closed.")
_REFUSAL = (
    "fanfold: an agent may not start {name}, which would spend outside the run's limits. "
    'To delegate, use the Agent tool with worker "{name}".'
)


class ServedLink(Link, Protocol):
    async def run_tasks(self, tasks: list[Json], plan: Json | None) -> Json:
        """Run `Task.given()` dicts as children, and apply their changes to the caller's tree.

        Returns a report as `--json` prints it, with the bounded receipts under `text`. Raises `UsageError`
        if they are refused.
        """

    async def hook(self, event: Json) -> Json | None:
        """The worker's reply to a hook of its CLI, if it has one."""


@dataclass(frozen=True, slots=True)
class Access:
    """How the processes of one attempt reach its link."""

    env: dict[str, str] = field(repr=False)
    """For every command of the agent. It holds the token."""

    mcp_server: list[str]
    hook_command: Sequence[str] = _HOOK


@dataclass(frozen=True, slots=True)
class _Served:
    link: ServedLink
    converses: bool
    connections: set[asyncio.Task[None]] = field(default_factory=set)


class LinkFolder(RuntimeFolder):
    """A run's private folder for the link socket and the programs on its agents' PATH. Methods block."""

    def __init__(self) -> None:
        super().__init__()
        self.socket = self.path / "socket"
        # -P, or a `fanfold` folder in the agent's tree would be imported instead.
        own = {"fanfold": f'exec {shlex.quote(sys.executable)} -P -m fanfold "$@"'}
        blockers = {
            name: f"echo {shlex.quote(_REFUSAL.format(name=name))} >&2; exit 2" for name in AGENT_CLIS
        }
        self.for_commands = self._programs("bin", own)
        self.for_models = self._programs("model-bin", own | blockers)

    def _programs(self, name: str, scripts: dict[str, str]) -> Path:
        folder = self.path / name
        folder.mkdir()
        for program, script in scripts.items():
            (folder / program).write_bytes(os.fsencode(f"#!/bin/sh\n{script}\n"))
            (folder / program).chmod(0o700)
        return folder


class LinkServer:
    """One for a run. Enter it, then wrap each attempt in `serving`."""

    def __init__(self) -> None:
        self._served: dict[str, _Served] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._importing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:

            def make_folder() -> None:
                self._folder = LinkFolder()
                stack.push_async_callback(in_thread, self._folder.remove)

            await in_thread(make_folder)
            stack.push_async_callback(_cancel_all, self._connections)
            listener = await asyncio.start_unix_server(
                self._accept, self._folder.socket, limit=TASKS_BYTES, backlog=1024
            )
            stack.callback(listener.close)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def folder(self) -> Path:
        return self._folder.path

    @asynccontextmanager
    async def serving(
        self, link: ServedLink, *, converses: bool, path: str | None = None
    ) -> AsyncIterator[Access]:
        """Leaving the block cancels the calls in flight, and waits for them."""
        token, folder = secrets.token_hex(16), self._folder
        programs = folder.for_models if converses else folder.for_commands
        path = f"{programs}{os.pathsep}{path or os.environ.get('PATH', os.defpath)}"
        self._served[token] = _Served(link, converses)
        try:
            yield Access({VARIABLE: f"{folder.socket}#{token}", "PATH": path}, list(_MCP_PROXY))
        finally:
            await _cancel_all(self._served.pop(token).connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._connected(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            token, _, kind = (await reader.readuntil()).decode(errors="replace").strip().partition(" ")
            if not (served := self._served.get(token)):
                if kind == "ask":
                    await reader.readuntil()
                    await _send(writer, json_lines.error_reply(_ENDED))
                return
            task = asyncio.current_task()
            assert task
            served.connections.add(task)
            task.add_done_callback(served.connections.discard)
            if kind == "mcp":
                async with self._importing:  # Otherwise many agents at once would fill the thread pool.
                    tools = await in_thread(import_module, "fanfold.executor.link.mcp_tools")
                await tools.serve(served.link, reader, writer)
            elif kind == "hook":
                with suppress(ValueError, RecursionError):  # Without a reply, hook.py refuses the tool call.
                    event = await in_thread(json_lines.decode, await reader.readuntil())
                    if event is not None and (reply := await served.link.hook(event)) is not None:
                        await _send(writer, reply)
            else:
                await _answer(served, reader, writer)


async def _answer(served: _Served, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    work = asyncio.create_task(_handle_request(served, await reader.readuntil()))
    hung_up = asyncio.create_task(reader.read(1))
    try:
        await asyncio.wait([work, hung_up], return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            await _send(writer, work.result())
    finally:
        await _cancel_all([work, hung_up])


async def _handle_request(served: _Served, line: bytes) -> Json:
    try:
        match request := await in_thread(json_lines.decode, line):
            case {"tool": str(tool), "arguments": dict(arguments)}:
                check_size(len(line), MESSAGE_BYTES)
                return {"text": await served.link.call(tool, arguments)}
            case {"tasks": list(tasks), "plan": dict() | None as plan} if all(type(t) is dict for t in tasks):
                return await served.link.run_tasks(tasks, plan)
            case dict() if not request:
                return {"converses": served.converses}
        raise UsageError("bad_request", "The run does not understand this request. Use the fanfold on PATH.")
    except FanfoldError as error:
        return json_lines.error_reply(error)


async def _send(writer: asyncio.StreamWriter, reply: Json) -> None:
    writer.write(await in_thread(json_lines.encode, reply))
    await writer.drain()


async def _cancel_all(tasks: Collection[asyncio.Task[object]]) -> None:
    if tasks:
        for task in tasks:
            task.cancel()
        await finish(asyncio.gather(*tasks, return_exceptions=True))
