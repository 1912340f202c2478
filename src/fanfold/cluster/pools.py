"""Which nodes there are, and which of them can take a task."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fanfold.cluster.messages import PRESENCE, Advert, node_queue
from fanfold.cluster.temporal import Lost, Temporal
from fanfold.cluster.wire import Wire, text_of, value_of
from fanfold.core.errors import UsageError
from fanfold.core.text import listing
from fanfold.executor.protocol import Placement, Requirements

_ROLL_SECONDS = 4
_FRESH_SECONDS = 20
_FIT_SECONDS = 120


async def roll_call(temporal: Temporal) -> list[Advert]:
    async def hail(node: str) -> Advert | None:
        try:
            return value_of(
                Advert, json.loads(await temporal.ask(node_queue(node), "advert", "", "", _ROLL_SECONDS))
            )
        except Lost:
            return None

    adverts = await asyncio.gather(*map(hail, await temporal.pollers(PRESENCE)))
    return [advert for advert in adverts if advert and not advert.draining]


class NoNode(UsageError):
    def __init__(self, message: str) -> None:
        super().__init__("no_node", message)


class Pools:
    def __init__(self, temporal: Temporal, wire: Callable[[], Wire]) -> None:
        self._temporal = temporal
        self._wire = wire
        self.nodes: list[Advert] = []
        self._called_at = float("-inf")
        self._calling = asyncio.Lock()
        self._fits: dict[tuple[str, str], Placement | UsageError] = {}
        self._fitting: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._load: Counter[str] = Counter()

    async def refresh(self) -> None:
        async with self._calling:
            if time.monotonic() - self._called_at > (_FRESH_SECONDS if self.nodes else 1):
                self.nodes = await roll_call(self._temporal)
                self._called_at = time.monotonic()

    async def able(self, requirements: Requirements) -> dict[str, Placement]:
        """The pools that can meet it. If any has a sandbox where the default is wanted, only those."""
        placements: dict[str, Placement] = {}
        excuses: defaultdict[str, list[str]] = defaultdict(list)
        for node in self.nodes:
            found = node.lacks(requirements) or await self._placement(node, requirements)
            if isinstance(found, Placement):
                placements[node.pool] = found
            else:
                excuses[found].append(node.node)
        if not self.nodes:
            address = self._temporal.address
            raise NoNode(
                f"No node is connected to {address}. On each machine: fanfold node --cluster {address}"
            )
        if not placements:
            why = "; ".join(f"{excuse.rstrip('.')} ({listing(names)})" for excuse, names in excuses.items())
            raise NoNode(f"No node can take this task: {why}")
        return {
            pool: placement for pool, placement in placements.items() if placement.confines_writes
        } or placements

    async def placement(self, requirements: Requirements) -> Placement:
        """A limit in dollars must hold wherever it runs, and each way of paying is named."""
        first, *_ = placements = list((await self.able(requirements)).values())
        billing = " or ".join(dict.fromkeys(placement.terms.billing for placement in placements))
        priced = (
            False if any(placement.terms.priced is False for placement in placements) else first.terms.priced
        )
        notices = tuple(dict.fromkeys(notice for placement in placements for notice in placement.notices))
        return replace(first, terms=replace(first.terms, billing=billing, priced=priced), notices=notices)

    def doubt(self, pool: str) -> None:
        """Have its nodes try each wish again."""
        self._fits = {key: found for key, found in self._fits.items() if key[0] != pool}

    @contextmanager
    def least_busy(self, pools: dict[str, Placement]) -> Iterator[str]:
        room = Counter[str]()
        for node in self.nodes:
            room[node.pool] += node.jobs
        pool = min(pools, key=lambda pool: (self._load[pool] + 1) / (room[pool] or 1e-9))
        self._load[pool] += 1
        try:
            yield pool
        finally:
            self._load[pool] -= 1

    async def _placement(self, node: Advert, requirements: Requirements) -> Placement | str:
        """One node tries it for real, on behalf of its pool."""
        key = node.pool, text_of(requirements)
        async with self._fitting[key]:
            if key not in self._fits:
                try:
                    self._fits[key] = await self._wire().ask(
                        node_queue(node.node), "fit", requirements, Placement, _FIT_SECONDS
                    )
                except UsageError as refused:
                    if refused.code == "no_exchange":  # The rest of its pool may reach it.
                        return refused.message
                    self._fits[key] = refused
                except Lost:
                    return "it does not answer"
            found = self._fits[key]
        return found if isinstance(found, Placement) else found.message
