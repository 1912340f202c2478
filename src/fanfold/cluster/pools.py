"""Which nodes there are, and which of them can take a task."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fanfold.cluster.messages import PRESENCE, NodeInfo, node_queue
from fanfold.cluster.temporal import Lost, Temporal
from fanfold.cluster.wire import Wire, text_of, value_of
from fanfold.core.errors import UsageError
from fanfold.core.text import listing
from fanfold.executor.protocol import Placement, Requirements

_INFO_SECONDS = 4
_FRESH_SECONDS = 20
_PLACEMENT_SECONDS = 120


async def list_nodes(temporal: Temporal) -> list[NodeInfo]:
    async def describe(node: str) -> NodeInfo | None:
        try:
            return value_of(
                NodeInfo, json.loads(await temporal.ask(node_queue(node), "advert", "", "", _INFO_SECONDS))
            )
        except Lost:
            return None

    infos = await asyncio.gather(*map(describe, await temporal.pollers(PRESENCE)))
    return [info for info in infos if info and not info.draining]


class NoNode(UsageError):
    def __init__(self, message: str) -> None:
        super().__init__("no_node", message)


class Pools:
    def __init__(self, temporal: Temporal, wire: Callable[[], Wire]) -> None:
        self._temporal = temporal
        self._wire = wire
        self.nodes: list[NodeInfo] = []
        self._refreshed_at = float("-inf")
        self._refreshing = asyncio.Lock()
        self._placements: dict[tuple[str, str], Placement | UsageError] = {}
        self._placing: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._load: Counter[str] = Counter()

    async def refresh(self) -> None:
        async with self._refreshing:
            if time.monotonic() - self._refreshed_at > (_FRESH_SECONDS if self.nodes else 1):
                self.nodes = await list_nodes(self._temporal)
                self._refreshed_at = time.monotonic()

    async def candidates(self, requirements: Requirements) -> dict[str, Placement]:
        """The pools that can meet the requirements. If any confines writes, only those that do."""
        placements: dict[str, Placement] = {}
        reasons: defaultdict[str, list[str]] = defaultdict(list)
        for node in self.nodes:
            found = node.lacks(requirements) or await self._placement(node, requirements)
            if isinstance(found, Placement):
                placements[node.pool] = found
            else:
                reasons[found].append(node.node)
        if not self.nodes:
            address = self._temporal.address
            raise NoNode(
                f"No node is connected to {address}. On each machine: fanfold node --cluster {address}"
            )
        if not placements:
            why = "; ".join(f"{reason.rstrip('.')} ({listing(names)})" for reason, names in reasons.items())
            raise NoNode(f"No node can take this task: {why}")
        confining = {pool: placement for pool, placement in placements.items() if placement.confines_writes}
        return confining or placements

    async def placement(self, requirements: Requirements) -> Placement:
        """The pools' placements combined: priced only if all are, and naming every way of paying."""
        first, *_ = placements = list((await self.candidates(requirements)).values())
        billing = " or ".join(dict.fromkeys(placement.terms.billing for placement in placements))
        priced = False if any(each.terms.priced is False for each in placements) else first.terms.priced
        notices = tuple(dict.fromkeys(notice for placement in placements for notice in placement.notices))
        return replace(first, terms=replace(first.terms, billing=billing, priced=priced), notices=notices)

    def forget_placements(self, pool: str) -> None:
        """Make the pool's nodes test all requirements again."""
        self._placements = {key: found for key, found in self._placements.items() if key[0] != pool}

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

    async def _placement(self, node: NodeInfo, requirements: Requirements) -> Placement | str:
        """One node tests the requirements on behalf of its pool."""
        key = node.pool, text_of(requirements)
        async with self._placing[key]:
            if key not in self._placements:
                try:
                    self._placements[key] = await self._wire().ask(
                        node_queue(node.node), "placement", requirements, Placement, _PLACEMENT_SECONDS
                    )
                except UsageError as refused:
                    if refused.code == "no_exchange":  # The rest of its pool may reach it.
                        return refused.message
                    self._placements[key] = refused
                except Lost:
                    return "it does not answer"
            found = self._placements[key]
        return found if isinstance(found, Placement) else found.message
