"""The loop that keeps the schedules."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import replace
from pathlib import Path

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.values import Reason
from fanfold.flows.workflow_lookup import locate
from fanfold.gateway import replies
from fanfold.gateway.outbox import Outbox
from fanfold.gateway.records import Answer, Thread
from fanfold.gateway.schedules.config import Schedule
from fanfold.gateway.schedules.decisions import Firing, State, adopted, ended, woken
from fanfold.gateway.store import Store

NAP = 15
"""The longest sleep. Timers neither count a suspension nor see the clock change, so it is read this often."""
MOST_DEATHS = 4
_log = logging.getLogger(__name__)


def vet_schedules(schedules: Sequence[Schedule], folder: Path, channels: Container[str]) -> None:
    """Blocks."""
    for schedule in (each for each in schedules if each.enabled):
        problem = None
        for thread in (schedule.thread, schedule.alert_thread):
            if thread.chat and (name := thread.address.channel) not in channels:
                problem = f"posts to {name}, but there is no [gateway.channels.{name}]"
        if schedule.run and not locate(schedule.run, folder):
            if not (folder / schedule.run).is_file():
                problem = f"runs {schedule.run!r}, but there is no such task file or workflow in {folder}"
            elif schedule.args:
                problem = "has 'args', which only a workflow takes"
        if problem:
            raise UsageError("bad_schedule", f"Schedule {schedule.name!r} {problem}.")


class Schedules:
    def __init__(
        self,
        schedules: Sequence[Schedule],
        store: Store,
        carry_out: Callable[[Firing, Thread], Awaitable[Answer]],
        outbox: Outbox,
        clock: Callable[[], float] = time.time,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._schedules = {schedule.name: schedule for schedule in schedules}
        self._store = store
        self._carry_out = carry_out
        self._outbox = outbox
        self._clock = clock
        self._sleep = sleep

    async def run(self) -> None:
        """Until cancelled. A firing that this cuts off is taken up at the next start."""
        stored = await self._store.all("schedule", State)
        async with asyncio.TaskGroup() as group:
            for name in {**stored, **self._schedules}:
                state = adopted(stored.get(name, State()), self._schedules.get(name), self._clock())
                group.create_task(self._keep(name, state))

    async def _keep(self, name: str, state: State) -> None:
        """One schedule's steps, each stored before the next. As they come in turn, firings cannot overlap."""
        while True:
            self._store.put("schedule", name, state)
            if firing := state.firing:
                # A workflow runs in this process. One that ends it must not do so at every start.
                self._store.put(
                    "schedule", name, replace(state, firing=replace(firing, deaths=firing.deaths + 1))
                )
                try:
                    await self._store.flush()
                    answer = await self._fire(firing)
                except asyncio.CancelledError:
                    self._store.put("schedule", name, state)
                    raise
                state, notice = ended(state, answer, self._clock())
                if notice:
                    self._outbox.post(
                        notice.kind, None, notice.to, notice.text, schedule=name, **answer.facts
                    )
            elif state.schedule is None:
                return
            else:
                while (changed := woken(state, now := self._clock())) == state:
                    await self._sleep(min(state.due - now, NAP))
                state = changed

    async def _fire(self, firing: Firing) -> Answer:
        if firing.deaths >= MOST_DEATHS:
            return replies.failure(Reason("crashed", f"the gateway died {firing.deaths} times while it ran"))
        try:
            return await self._carry_out(firing, firing.schedule.thread)
        except FanfoldError as error:
            return replies.failure(Reason(error.code, error.message))
        except Exception as error:
            _log.exception("Schedule %s crashed", firing.schedule.name)
            return replies.failure(Reason("error", f"fanfold crashed with {type(error).__name__}"))
