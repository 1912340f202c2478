"""Carrying out a schedule's firing: a prompt as a turn, and a task file or workflow as a run."""

import asyncio
from dataclasses import replace

from fanfold.core.cancellation import in_thread
from fanfold.core.state import RunState
from fanfold.fleet import state_of
from fanfold.flows.config import overlay
from fanfold.flows.source import Source, read_again
from fanfold.flows.workflow_runner import run_workflow
from fanfold.gateway import replies
from fanfold.gateway.limits import DailyBudget
from fanfold.gateway.records import Answer, Message, Thread
from fanfold.gateway.routing import escaped, key_of
from fanfold.gateway.runs import stored_run
from fanfold.gateway.schedules.decisions import Firing
from fanfold.gateway.sessions import Sessions
from fanfold.gateway.subagents import Subagents
from fanfold.gateway.turns import Services

_LIVE_SECONDS = 1
_BEATS_REMEMBERED = 50


class ScheduledJobs:
    """Given a firing again, as after a stop, it goes on with it or says how it ended."""

    def __init__(
        self, services: Services, sessions: Sessions, daily_budget: DailyBudget, default_agent: str
    ) -> None:
        self._services = services
        self._store = services.store
        self._sessions = sessions
        self._daily_budget = daily_budget
        self._default_agent = default_agent

    async def carry_out(self, firing: Firing, thread: Thread) -> Answer:
        if not firing.schedule.run:
            return await self._prompt(firing, thread)
        async with self._sessions.subagent_lane:
            return replies.run_answer(await self._run(firing))

    async def _prompt(self, firing: Firing, thread: Thread) -> Answer:
        schedule, text = firing.schedule, str(firing.schedule.prompt)
        if not await self._store.find(firing.key):
            self._daily_budget.vet()
            agent = schedule.agent or self._default_agent
            if schedule.heartbeat:
                session = self._sessions.get(key_of(agent, "cron", escaped(schedule.name)), agent)
                if session.turns >= _BEATS_REMEMBERED:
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

    async def _run(self, firing: Firing) -> RunState:
        schedule, agent_config, runs = firing.schedule, self._services.agent_config, self._services.runs
        key, run = (await self._store.all("errand", tuple[str, str])).get(schedule.name, (None, None))
        if folder := await in_thread(stored_run, run if key == firing.key else None):
            while await in_thread(folder.is_live):  # A person has resumed it meanwhile.
                await asyncio.sleep(_LIVE_SECONDS)
            state = await in_thread(folder.read)
            if not (state.reason and state.reason.code in ("coordinator_died", "interrupted")):
                return state
            work = await in_thread(read_again, state, {}, as_recorded=True)
        else:
            self._daily_budget.vet()
            flags = {"arg": schedule.args} if schedule.args else {}
            source = Source(schedule.run, flags=flags, pr=agent_config.pr, by_project=True)
            work = await in_thread(source.read, runs.folder, (), agent_config.options)
            work = replace(work, options=overlay(work.options, {"dry_run": False}))

        def named(run: str) -> None:
            self._store.put("errand", schedule.name, (firing.key, run))

        async with runs.open(work, named, folder.run if folder else None) as fleet:
            if work.main:
                await run_workflow(fleet, work.main)
        return state_of(fleet)
