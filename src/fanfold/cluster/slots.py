"""A node's slots for attempts. Temporal gives it no work while none is free."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
    WorkerTuner,
)


class Slots(CustomSlotSupplier):
    def __init__(self, jobs: int) -> None:
        self._free = jobs
        self._freed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @property
    def tuner(self) -> WorkerTuner:
        unused = FixedSizeSlotSupplier(2)
        return WorkerTuner.create_composite(
            workflow_supplier=unused,
            activity_supplier=self,
            local_activity_supplier=unused,
            nexus_supplier=unused,
        )

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Free a parent's slot while it waits, or parents could hold every slot that their children need."""
        self._give()
        try:
            yield
        finally:
            self._free -= 1

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while self._free <= 0:
            self._freed.clear()
            await self._freed.wait()
        self._free -= 1
        return SlotPermit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        return None

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        """A reserved slot already counts as taken."""

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._give)  # The SDK calls this from a thread of its own.

    def _give(self) -> None:
        self._free += 1
        self._freed.set()
