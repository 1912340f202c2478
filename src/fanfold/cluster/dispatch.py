"""Handing work to a pool of nodes. Temporal chooses the node, and notices if it dies."""

import asyncio
import time
from collections.abc import Callable

from fanfold.cluster.messages import checks_queue
from fanfold.cluster.pools import NoNode, Pools
from fanfold.cluster.temporal import Declined, NotStarted
from fanfold.cluster.wire import Wire, text_of
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Noticed
from fanfold.executor.protocol import ExecutorContext, Placement, Requirements

TAKEN_SECONDS = 30
"""If no node takes a job in this time, the nodes are asked again what they can do."""


class Dispatch:
    def __init__(self, pools: Pools, wire: Callable[[], Wire], context: ExecutorContext) -> None:
        self.wire = wire
        self._pools = pools
        self._context = context
        self._placements: dict[str, Placement] = {}
        self.given_up: list[str] = []
        """Attempts whose nodes may yet come back with a result."""

    async def placement(self, requirements: Requirements) -> Placement:
        """Cached, so that if the nodes disappear later, the task waits for them and is not refused."""
        if (key := text_of(requirements)) not in self._placements:
            await self._pools.refresh()
            self._placements[key] = await self._pools.placement(requirements)
        return self._placements[key]

    async def run(self, name: str, verb: str, requirements: Requirements, job: Callable[[], object]) -> str:
        """Raises `Lost` if the job's node is lost. If this is cancelled, the caller must cancel the job."""
        wire, settings, deadline = self.wire(), self._context.settings, None
        while True:
            try:
                candidates = await self._pools.candidates(requirements)
            except NoNode as error:
                deadline = deadline or time.monotonic() + settings.stall
                if time.monotonic() > deadline:
                    raise FanfoldError("no_node", error.message) from None
                self._say(f"{error.message}. Waiting for one, for up to {settings.stall:g} s.")
                await asyncio.sleep(2)
            else:
                with self._pools.least_busy(candidates) as pool:
                    queue = checks_queue(pool) if verb == "check" else pool
                    await wire.temporal.begin(
                        name, queue, verb, wire.header, await wire.write(job()), TAKEN_SECONDS
                    )
                    try:
                        return await wire.temporal.result(name)
                    except Declined as declined:
                        self._say(declined.message)
                        self._pools.forget_placements(pool)
                        deadline = None
                    except NotStarted:
                        deadline = None
            await self._pools.refresh()

    def _say(self, text: str) -> None:
        if all(notice.text != text for notice in self._context.state.notices):
            self._context.emit(Noticed(text))
