"""Running the schedules: a loop for each, and the jobs that they start."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import replace
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.state import RunState
from fanfold.core.values import Reason
from fanfold.fleet import state_of
from fanfold.flows.config import overlay
from fanfold.flows.resuming import read_again
from fanfold.flows.source import Source
from fanfold.flows.workflow_lookup import locate
from fanfold.flows.workflow_runner import run_workflow
from fanfold.gateway import replies
from fanfold.gateway.config import Schedule
from fanfold.gateway.outbox import Outbox
from fanfold.gateway.records import Answer, Message, Thread
from fanfold.gateway.routing import escaped, key_of
from fanfold.gateway.runs import stored_run
from fanfold.gateway.schedule_state import Firing, State, after_firing, after_startup, at_time
from fanfold.gateway.sessions import Sessions
from fanfold.gateway.store import Kind, Store
from fanfold.gateway.subagents import Subagents
from fanfold.gateway.turns import Services

LONGEST_SLEEP = 15
"""Timers miss suspensions and clock changes, so the wall clock is read at least this often."""
MOST_CRASHES = 4
_LIVE_SECONDS = 1
_HEARTBEATS_REMEMBERED = 50
_log = logging.getLogger(__name__)


def check_schedules(schedules: Sequence[Schedule], folder: Path, channels: Container[str]) -> None:
    """Refuse a schedule whose channel or file is missing. Blocks."""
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


class Scheduler:
    def __init__(
        self,
        schedules: Sequence[Schedule],
        store: Store,
        run_job: Callable[[Firing, Thread], Awaitable[Answer]],
        outbox: Outbox,
        clock: Callable[[], float] = time.time,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._schedules = {schedule.name: schedule for schedule in schedules}
        self._store = store
        self._run_job = run_job
        self._outbox = outbox
        self._clock = clock
        self._sleep = sleep

    async def run(self) -> None:
        """Runs until cancelled. A firing that is interrupted resumes at the next start."""
        stored = await self._store.all(Kind.SCHEDULE, State)
        async with asyncio.TaskGroup() as group:
            for name in {**stored, **self._schedules}:
                state = after_startup(stored.get(name, State()), self._schedules.get(name), self._clock())
                group.create_task(self._loop(name, state))

    async def _loop(self, name: str, state: State) -> None:
        """One schedule's loop. Each state is stored before the next step, and firings cannot overlap."""
        while True:
            self._store.put(Kind.SCHEDULE, name, state)
            if firing := state.firing:
                # Count a crash in advance: a workflow that kills this process must not do so at every start.
                crashed = replace(firing, deaths=firing.deaths + 1)
                self._store.put(Kind.SCHEDULE, name, replace(state, firing=crashed))
                try:
                    await self._store.flush()
                    answer = await self._fire(firing)
                except asyncio.CancelledError:
                    self._store.put(Kind.SCHEDULE, name, state)
                    raise
                state, notice = after_firing(state, answer, self._clock())
                if notice:
                    self._outbox.send(
                        notice.kind, None, notice.to, notice.text, schedule=name, **answer.facts
                    )
            elif state.schedule is None:
                return
            else:
                while (changed := at_time(state, now := self._clock())) == state:
                    await self._sleep(min(state.due - now, LONGEST_SLEEP))
                state = changed

    async def _fire(self, firing: Firing) -> Answer:
        if firing.deaths >= MOST_CRASHES:
            return replies.failure(
                Reason(Code.CRASHED, f"the gateway died {firing.deaths} times while it ran")
            )
        try:
            return await self._run_job(firing, firing.schedule.thread)
        except FanfoldError as error:
            return replies.failure(Reason(error.code, error.message))
        except Exception as error:
            _log.exception("Schedule %s crashed", firing.schedule.name)
            return replies.crash(error)


class ScheduledJobs:
    """Runs a prompt as a turn, and a task file or workflow as a run. A repeated firing is resumed."""

    def __init__(self, services: Services, sessions: Sessions) -> None:
        self._services = services
        self._store = services.store
        self._sessions = sessions

    async def run(self, firing: Firing, thread: Thread) -> Answer:
        if not firing.schedule.run:
            return await self._prompt(firing, thread)
        async with self._sessions.subagent_lane:
            return replies.run_answer(await self._run_file(firing))

    async def _prompt(self, firing: Firing, thread: Thread) -> Answer:
        schedule, text = firing.schedule, str(firing.schedule.prompt)
        if not await self._store.find(firing.key):
            self._services.daily_budget.check()
            agent = schedule.agent or self._services.config.default_agent
            if schedule.heartbeat:
                session = self._sessions.get(key_of(agent, "cron", escaped(schedule.name)), agent)
                if session.turns >= _HEARTBEATS_REMEMBERED:
                    self._sessions.forget(session)
                text += f"\n\n{replies.prompt('heartbeat')}"
            else:
                session = Subagents(self._services, self._sessions).new(agent, schedule.name, firing.key)
                session.delete_after_run = True
            message = Message(
                key=firing.key,
                id=firing.key,
                session=session.key,
                agent=agent,
                thread=thread,
                text=text,
                quiet=True,
            )
            self._sessions.submit(session, message)
        return await self._sessions.answer(firing.key)

    async def _run_file(self, firing: Firing) -> RunState:
        schedule, agent_config, runs = firing.schedule, self._services.agent_config, self._services.runs
        key, run = (await self._store.all(Kind.SCHEDULED_RUN, tuple[str, str])).get(
            schedule.name, (None, None)
        )
        if folder := await in_thread(stored_run, run if key == firing.key else None):
            while await in_thread(folder.is_live):  # A person has resumed it meanwhile.
                await asyncio.sleep(_LIVE_SECONDS)
            state = await in_thread(folder.read)
            if not (state.reason and state.reason.code in (Code.COORDINATOR_DIED, Code.INTERRUPTED)):
                return state
            work = await in_thread(read_again, state, {}, as_recorded=True)
        else:
            self._services.daily_budget.check()
            flags = {"arg": schedule.args} if schedule.args else {}
            source = Source(schedule.run, flags=flags, pr=agent_config.pr, by_project=True)
            work = await in_thread(source.read, runs.folder, (), agent_config.options)
            work = replace(work, options=overlay(work.options, {"dry_run": False}))

        def on_open(run: str) -> None:
            self._store.put(Kind.SCHEDULED_RUN, schedule.name, (firing.key, run))

        async with runs.open(work, on_open, folder.run if folder else None) as fleet:
            if work.main:
                await run_workflow(fleet, work.main)
        return state_of(fleet)
