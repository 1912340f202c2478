"""The real admission under random trees of agents that spawn, wait, fail and are stopped at any step."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from fanfold.scheduling.admission import Admission
from tests.scheduling.simulation import VirtualLoop

NAMES = ["run", "role:a", "role:b", "provider:p"]
LANES = st.sampled_from([[], ["role:a"], ["role:b"], ["provider:p"], ["role:a", "provider:p"]])
LIMITS = st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(1, 3)))
WHO = st.integers(0, 30)
# A few steps of the loop leave grants half delivered for the next rule to meet. None is until all is quiet.
STEPS = st.sampled_from([None, None, 0, 1, 2])


class Failure(Exception):
    pass


class Agent:
    def __init__(self, world, parent, lanes, priority):
        self.world, self.lanes = world, ["run", *lanes]
        self.depth = parent.depth + 1 if parent else 0
        self.slot = world.admission.slot(self.lanes, priority=priority, depth=self.depth, on_wait=len)
        self.children, self.waits = [], []
        self.inside, self.open_blocks, self.working = False, 0, False
        self.end = world.loop.create_future()
        self.task = world.loop.create_task(self.live())

    async def live(self):
        try:
            async with self.slot:
                self.inside = self.working = True
                self.world.check_limits()
                try:
                    if await self.end == "fail":
                        raise Failure
                finally:
                    self.inside = self.working = False
        finally:
            owned = [*self.waits, *(child.task for child in self.children)]
            for task in owned:
                task.cancel()
            await asyncio.gather(*owned, return_exceptions=True)

    async def wait(self, child):
        self.open_blocks += 1
        self.working = False
        try:
            async with self.slot.released():
                await asyncio.wait([child.task])
        except asyncio.CancelledError:  # A wait that timed out. The agent goes on.
            await self.slot.reacquired()
        finally:
            self.open_blocks -= 1
        if self.inside and not self.open_blocks:
            self.working = True
            self.world.check_limits()


class Trees(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop, self.agents, self.passed = VirtualLoop(), [], []

    @initialize(limits=LIMITS)
    def open(self, limits):
        self.limits, self.admission = limits, Admission(limits)

    @rule(
        who=WHO, top=st.booleans(), lanes=LANES, priority=st.integers(0, 2), waits=st.booleans(), steps=STEPS
    )
    def spawn(self, who, top, lanes, priority, waits, steps):
        parent = None if top else pick([agent for agent in self.agents if agent.inside], who)
        self.agents.append(child := Agent(self, parent, lanes, priority))
        if parent:
            parent.children.append(child)
            if waits:
                parent.waits.append(self.loop.create_task(parent.wait(child)))
        self.advance(steps)

    @rule(who=WHO, whom=WHO, steps=STEPS)
    def wait(self, who, whom, steps):
        if parent := pick([agent for agent in self.agents if agent.inside and agent.children], who):
            parent.waits.append(self.loop.create_task(parent.wait(pick(parent.children, whom))))
        self.advance(steps)

    @rule(who=WHO, steps=STEPS)
    def give_up_waiting(self, who, steps):
        waits = [wait for agent in self.agents for wait in agent.waits]
        if wait := pick([wait for wait in waits if not wait.done() and not wait.cancelling()], who):
            wait.cancel()
        self.advance(steps)

    @rule(who=WHO, how=st.sampled_from(["finish", "fail"]), steps=STEPS)
    def end(self, who, how, steps):
        if agent := pick([agent for agent in self.agents if agent.inside and not agent.end.done()], who):
            agent.end.set_result(how)
        self.advance(steps)

    @rule(who=WHO, steps=STEPS)
    def stop(self, who, steps):
        if agent := pick([agent for agent in self.agents if not agent.task.done()], who):
            agent.task.cancel()
        self.advance(steps)

    @rule(reason=st.sampled_from(["no memory", None]))
    def hold(self, reason):
        self.admission.hold(reason)

    def check_limits(self):
        used = Counter(lane for agent in self.agents if agent.working for lane in agent.lanes)
        self.passed += [(lane, used[lane]) for lane in used if used[lane] > self.limits[lane]]

    def advance(self, steps):
        if steps is None:
            self.loop.run_until_complete(asyncio.sleep(1))
        for _ in range(steps or 0):
            self.loop.stop()
            self.loop.run_forever()
        assert not self.passed

    def teardown(self):
        """Only agents that hold their places may finish now, so all must end by getting them in turn."""
        if not self.agents:
            return self.loop.close()
        try:
            self.advance(None)
            while alive := [agent for agent in self.agents if not agent.task.done()]:
                able = [agent for agent in alive if agent.inside and not agent.open_blocks]
                assert able, "Deadlock"
                able[-1].end.set_result("finish")
                self.advance(None)
            tasks = [task for agent in self.agents for task in (agent.task, *agent.waits)]
            assert all(task.cancelled() or isinstance(task.exception(), Failure | None) for task in tasks)
            self.loop.run_until_complete(self.fill_every_lane())
        finally:
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.sleep(1))
            self.loop.close()

    async def fill_every_lane(self):
        """With a leaked place this waits for ever, which the loop reports."""
        self.admission.hold(None)
        async with AsyncExitStack() as held:
            for lane in Counter(self.limits).elements():
                await held.enter_async_context(self.admission.slot([lane], priority=0, depth=0, on_wait=len))


def pick(items, number):
    return items[number % len(items)] if items else None


TestNoLimitIsPassedNoPlaceLeaksAndNothingDeadlocks = Trees.TestCase
Trees.TestCase.settings = settings(max_examples=120, stateful_step_count=40)
