"""The `Executor` for a cluster. It runs in the coordinator."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property

from fanfold.cluster.dispatch import Dispatch
from fanfold.cluster.messages import FinalReport, Report, RunInfo, ToolCall, attempt_name
from fanfold.cluster.pools import Pools
from fanfold.cluster.remote_refs import RemoteRefs
from fanfold.cluster.remote_workspace import RemoteChecker, RemoteWorkspace
from fanfold.cluster.report_receiver import ReportReceiver
from fanfold.cluster.temporal import Temporal
from fanfold.cluster.wire import Wire, value_of
from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Noticed
from fanfold.core.refs import exchange_name
from fanfold.core.secrets import Redactor
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import listing, plural
from fanfold.executor.protocol import ExecutorContext, Placement, Requirements, WorkspaceRequest
from fanfold.trees.exchange import Exchange, address_of
from fanfold.trees.repository_warnings import left_behind

_FOR_NODES = {
    *("check", "setup", "results", "baseline", "expect_failing", "timeout", "stall", "max_delegated"),
    *("withhold_key", "context_window", "allow_fetch", "searxng"),
    *("allow_write", "allow_read", "env", "no_network", "memory", "cpus", "cpu_time", "image", "kernel"),
}
_SALVAGE_SECONDS = 20


class TemporalExecutor:
    def __init__(self, context: ExecutorContext) -> None:
        self._context = context
        self._stack = AsyncExitStack()
        self._listening = AsyncExitStack()
        self._listens = False
        self._wires: dict[str, Wire] = {}
        self._fresh = not context.state.history

    async def prepare(self, announce: Callable[[str], None]) -> None:
        context, settings = self._context, self._context.settings
        if not context.trees:
            raise UsageError("no_repository", "--cluster needs a git repository: nodes see only its commits.")
        if not settings.exchange:
            raise UsageError(
                "bad_option", "--cluster needs --exchange: a git remote that all machines can reach."
            )
        self._trees = context.trees
        self._url = await in_thread(address_of, context.trees.repo, settings.exchange, str(context.folder))
        self._temporal = await Temporal.connect(str(settings.cluster))
        self._temporal.say = lambda text: context.emit(Noticed(text))
        self._pools = Pools(self._temporal, self._wire)
        self._receiver = ReportReceiver(context, self._wire)
        self._dispatch = Dispatch(self._pools, self._wire, context)
        await self._wire().exchange.reach()
        self._stack.push_async_callback(self._clear_exchange)
        self._stack.push_async_callback(self._listening.aclose)
        await self._pools.refresh()
        nodes, room = self._pools.nodes, sum(node.jobs for node in self._pools.nodes)
        names = listing([node.node for node in nodes], 5)
        if nodes:
            announce(
                f"cluster {settings.cluster}: {plural(len(nodes), 'node')} ({names}), with room for {room:,}"
            )
        for notice in await in_thread(left_behind, context.trees.repo):
            context.emit(Noticed(notice))

    async def placement(self, requirements: Requirements) -> Placement:
        return await self._dispatch.placement(requirements)

    @asynccontextmanager
    async def workspace(self, request: WorkspaceRequest) -> AsyncIterator[RemoteWorkspace]:
        await self._listen()
        async with self.checker(request.requirements) as checker:
            yield RemoteWorkspace(self._wire(), self._dispatch, self._receiver, checker)

    @asynccontextmanager
    async def checker(self, requirements: Requirements) -> AsyncIterator[RemoteChecker]:
        with self._refs.lease() as lease:
            yield RemoteChecker(self._trees, self._dispatch, lease, requirements)

    @cached_property
    def _refs(self) -> RemoteRefs:
        return RemoteRefs(self._wire().exchange)

    async def conclude(self) -> None:
        state, wire = self._context.state, self._wire()
        await cancel_attempts(self._temporal, state)  # Attempts that a resume did not rejoin.
        await self._listening.aclose()
        if self._fresh and not self._dispatch.given_up:
            return
        with suppress(FanfoldError, TimeoutError):  # `clean` looks again.
            async with asyncio.timeout(_SALVAGE_SECONDS):
                for ref in await wire.exchange.salvage(state.run):
                    self._context.emit(Noticed(f"Work from an attempt that was given up is kept on {ref}."))
                results = await wire.exchange.listed(
                    *(f"text/{name}" for name in self._dispatch.given_up or ["-"])
                )
                await wire.exchange.fetch(results.values())
                for name, commit in results.items():
                    result = value_of(FinalReport, json.loads(await wire.exchange.unpack(commit)))
                    self._receiver.record_spending(name.removeprefix("text/"), result.updates)

    async def aclose(self) -> None:
        await self._stack.aclose()

    def _wire(self) -> Wire:
        """A new run has no id until its preflight is nearly over."""
        context, repo = self._context, self._trees.repo
        name = exchange_name(context.state.run, context.tag)
        if name not in self._wires:
            run = RunInfo(
                name=name,
                exchange=self._url,
                prefix=repo.prefix,
                object_format=repo.object_format,
                settings={key: value for key, value in context.settings.given().items() if key in _FOR_NODES},
            )
            self._wires[name] = Wire(self._temporal, run, Exchange(repo, self._url, name), Redactor())
        return self._wires[name]

    async def _listen(self) -> None:
        if self._listens:
            return
        self._listens, wire, receiver = True, self._wire(), self._receiver
        worker = self._temporal.worker(
            wire.run.queue,
            {
                "report": lambda _, request: wire.answer(request, dict[str, Report], receiver.report),
                "call": lambda _, request: wire.answer(request, ToolCall, receiver.call),
            },
            max_concurrent_activities=10_000,  # A call waits for as long as the agent's children work.
        )
        working, nudging = asyncio.create_task(worker.run()), asyncio.create_task(receiver.nudge_nodes())

        async def end() -> None:
            nudging.cancel()
            closing = asyncio.create_task(worker.shutdown())
            # The SDK would wait for an unreachable server.
            await asyncio.wait([working, nudging, closing], timeout=5)

        self._listening.push_async_callback(lambda: finish(end()))

    async def _clear_exchange(self) -> None:
        """Clear the exchange after a refused or dry run, which leaves no record for `clean` to find."""
        if self._fresh and not any(agent.attempt for agent in self._context.state.history.values()):
            for wire in self._wires.values():
                with suppress(FanfoldError, TimeoutError):
                    async with asyncio.timeout(_SALVAGE_SECONDS):
                        await wire.exchange.clear()


async def cancel_attempts(temporal: Temporal, state: RunState, top: AgentState | None = None) -> None:
    """Cancel a dead coordinator's attempts on nodes: all of them, or those of `top` and its children."""
    run = exchange_name(state.run, state.opened.tag)
    names = [
        f"{run}/{attempt_name(agent.id, agent.attempt.number)}"
        for agent in (state.subtree(top) if top else state.history.values())
        if agent.attempt and not agent.answered
    ]
    await asyncio.gather(*map(temporal.cancel, names))
