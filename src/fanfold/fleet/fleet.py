"""`Fleet`: an open run, and the one way to start work."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import UsageError
from fanfold.core.events import Approved, Emit, Event, Noticed, RunClosed, RunOpened, Spawned
from fanfold.core.gc_tuning import seldom_collecting
from fanfold.core.report import report
from fanfold.core.role import Role
from fanfold.core.settings import Settings
from fanfold.core.state import RunState
from fanfold.core.task import Task
from fanfold.core.values import Json, Reason, Receipt
from fanfold.executor.function_registry import FunctionRegistry
from fanfold.fleet import gating
from fanfold.fleet.closing import final_check, note_unasked, outcome
from fanfold.fleet.delivery import Delivery
from fanfold.fleet.handle import Handle
from fanfold.fleet.opening import Earlier, claim_folder, discard, open_run, recover, save, settle_settings
from fanfold.fleet.orders import obey
from fanfold.fleet.preflight import Preflight
from fanfold.fleet.roster import Roster
from fanfold.fleet.run import OPEN_FLEET, Run
from fanfold.fleet.spec import Spec, reducer_for, settle
from fanfold.roles import DEFAULT_ROLE, catalog
from fanfold.store import control
from fanfold.trust.record import Request
from fanfold.trust.vetting import VettedProject


class Fleet:
    """A run, open for the length of an `async with` block.

    Entering tries the setup and the check, and raises `UsageError` if the run cannot start. Leaving waits
    for every agent. An exception stops the agents instead, and keeps their work.

    Args:
        tasks: Spawned on entering. They may come `after` one another in any order.
        folder: Where the run is. The default is the working folder.
        resume: The id of a run to go on with. A task that it has finished is not run again.
        on_event: Called with each event as it happens. It must not block or raise.
        approve: With `resume`, the names of tasks that the gate has blocked and that may now run.
        pr: Push the result and open a pull request; with "each", one for each task.
        source: Kept with the run, for a front door to find its tasks again. If its `digest` differs on a
            resume, the program has changed, and the branch is rebuilt from what it asks for.
        options: The run options, such as `jobs`, `check`, `worker` and `model`.
    """

    def __init__(
        self,
        *,
        tasks: Iterable[Task] = (),
        folder: str | os.PathLike[str] = ".",
        resume: str | None = None,
        on_event: Emit = lambda event: None,
        approve: Sequence[str] = (),
        pr: bool | str = False,
        source: Json | None = None,
        **options: Any,
    ) -> None:
        self._functions = FunctionRegistry()
        self._options = Settings.parse(self._functions.named(options)).given()
        self._roster = Roster(tasks)
        self._approve = [approve] if isinstance(approve, str) else list(approve)
        self._delivery = Delivery(pr) if pr else None
        self._folder = Path(folder)
        self._resume = resume
        self._listener = on_event
        self._source = source
        self._outer: Fleet | None = None
        self._said: list[Event] = []
        """The first lines, which come before there is a journal."""
        self._record: Emit | None = None
        self._run: Run | None = None
        self._stack = AsyncExitStack()
        self._entered = False
        self._state = RunState()
        self._project: VettedProject
        self._if_unconfined: Sequence[Request] = ()

    async def __aenter__(self) -> Self:
        if self._entered:
            raise UsageError("fleet_reused", "A Fleet opens once. To go on with its run: Fleet(resume=...)")
        self._entered = True
        try:
            await self._open()
        except BaseException:
            await finish(self._stack.aclose())
            raise
        self._outer = OPEN_FLEET.get()
        OPEN_FLEET.set(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        OPEN_FLEET.set(self._outer)
        try:
            if (run := self._run) and error:
                run.cut_short = True
            elif run:
                await run.all_ended()
                run.failure = run.failure or await run.unless_stopped(final_check(run))
                if self._delivery and outcome(run).status in ("done", "failed"):
                    run.failure = run.failure or await run.unless_stopped(self._delivery.deliver(run))
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            await finish(self._close(error))

    def spawn(self, task: str | Task, /, **keys: Any) -> Handle:
        """Queue a task, given as a `Task` or as a prompt and a task's keys."""
        run, keys = run_of(self), self._functions.named(keys)
        given = (
            task.model_dump(exclude_unset=True) | {"schema": task.schema}
            if isinstance(task, Task)
            else {"prompt": task}
        )
        return self._add(settle(self._roster.name(Task.parse(given | keys)), run.settings, run.roles))

    async def agent(self, task: str | Task, /, **keys: Any) -> Receipt:
        """Spawn a task and wait for its receipt. A failure gives one with `ok` false; it does not raise."""
        return await self.spawn(task, **keys).wait()

    async def read(self, output: str) -> str:
        """The full text behind a receipt's `output`."""
        agent = self._state.history.get(output.removeprefix("agent://"))
        if not (self._run and agent and agent.answer):
            raise UsageError("no_output", f"This run has no output at {output!r}.")
        return await self._run.recorder.read_output(agent.id)

    def report(self) -> Json:
        """The run as it stands, in the form that `--json` prints."""
        return report(self._state)

    async def _open(self) -> None:
        self._stack.enter_context(seldom_collecting())
        locks = self._stack.enter_context(ExitStack())
        preflight, earlier = await self._preflight(locks)
        approved = gating.blocked_among(self._state, self._approve)
        if self._delivery:
            await self._delivery.prepare(preflight)
        if preflight.settings.dry_run:
            await preflight.try_base()
            return self._rehearse(preflight)
        if earlier and not earlier.tried_base(preflight.settings):
            await earlier.unless_halted(preflight.try_base())
        store = earlier.store if earlier else await in_thread(claim_folder, preflight.trees, locks)
        refused = await self._stack.enter_async_context(AsyncExitStack())
        if not earlier:
            refused.push_async_callback(in_thread, discard, store, preflight.trees)
        await in_thread(self._project.trust.keep_with, store)
        self._roster.identify(store.run, preflight.base, preflight.specs)
        run = await open_run(store, self._state, preflight, self._listener, self._stack)
        digest = (self._source or {}).get("digest")
        rewritten = bool(digest and digest != (self._state.opened.source or {}).get("digest"))
        notice = await recover(run, set(self._roster.ids.values()), rewritten=rewritten) if earlier else None
        self._record_opening(run, preflight, notice)
        for agent in approved:
            run.emit(Approved(agent))
        if run.trees:
            await run.queue.publish()
        await self._stack.enter_async_context(control.serve(store, partial(obey, run)))
        await save(run)
        if not earlier:
            await run.unless_stopped(preflight.try_base())  # Now that `ps` and `stop` can find the run.
        refused.pop_all()
        self._run = run
        return self._roster.start_all(run, preflight.specs)

    async def _preflight(self, locks: ExitStack) -> tuple[Preflight, Earlier | None]:
        folder, earlier = await in_thread(self._folder.resolve), None
        if self._resume is not None:
            earlier = await in_thread(Earlier.take, self._resume, folder, locks)
            self._state, folder = earlier.state, Path(earlier.state.opened.folder)
        elif not await in_thread(folder.is_dir):
            raise UsageError("no_folder", f"{folder} is not a folder.")
        settings = await in_thread(settle_settings, self._options, earlier)
        roles = await in_thread(catalog.load, folder, settings.roles, settings.agents)
        resumed = earlier.store.run if earlier else None
        self._project = await in_thread(VettedProject, folder, settings, roles, self._roster.tasks, resumed)
        settings = self._project.settings
        if self._project.notice:
            self._say(Noticed(self._project.notice))
        preflight = Preflight(
            folder,
            settings,
            await in_thread(lambda: [settle(task, settings, roles) for task in self._roster.tasks]),
            roles,
            earlier.state.opened if earlier else None,
            self._say,
        )
        for spec in preflight.specs:
            self._functions.vet(spec.worker, spec.isolation)
        await preflight.settle(self._stack, self._state, self._functions)
        return preflight, earlier

    def _say(self, event: Event) -> None:
        if self._record:
            return self._record(event)
        self._said.append(event)
        return self._listener(event)

    def _record_opening(self, run: Run, preflight: Preflight, notice: Noticed | None) -> None:
        """With no `await`, so that the journal never holds an opening without its tasks."""
        source, settings = self._source or run.state.opened.source, run.settings.given()
        run.emit(
            RunOpened(
                run.recorder.folder.run,
                str(run.folder),
                settings,
                preflight.base,
                preflight.head,
                source,
                preflight.onto,
                preflight.tag,
            )
        )
        for event in self._said:
            run.state.apply(event)
            run.recorder.event(event)
        self._record = run.emit
        if notice:
            run.emit(notice)
        for spec in preflight.specs:
            run.enrol(self._roster.ids[spec.name], spec)

    def _rehearse(self, preflight: Preflight) -> None:
        """A dry run's report: the tasks as they would be queued. Nothing is stored."""
        self._state = RunState()
        self._roster.identify("", None, preflight.specs)
        opened = RunOpened("", str(preflight.folder), preflight.settings.given(), preflight.base)
        spawned = [
            Spawned(
                self._roster.ids[spec.name],
                spec.name,
                spec.task.given(),
                risk=spec.risk.level if spec.risk else None,
            )
            for spec in preflight.specs
        ]
        for event in (opened, *self._said, *spawned, RunClosed("done")):
            self._state.apply(event)

    def _add(self, spec: Spec) -> Handle:
        self._functions.vet(spec.worker, spec.isolation)
        vet_isolation(self, spec)
        return Handle(self._roster.add(run_of(self), spec))

    async def _close(self, error: BaseException | None) -> None:
        async with self._stack:
            if run := self._run:
                if error:
                    interrupted = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
                    raised = Reason("stopped", run.redact(f"the program raised {error!r:.200}"))
                    run.stop(Reason("interrupted", "interrupted") if interrupted else raised)
                await run.all_ended()
                await run.alarm.sent()
                await run.executor.conclude()
                note_unasked(run)
                run.emit(outcome(run))
                await save(run)


def current() -> Fleet:
    if fleet := OPEN_FLEET.get():
        return fleet
    raise UsageError(
        "fleet_not_open",
        "Call this in a workflow that `fanfold run` runs, or inside `async with Fleet(...)`.",
    )


def state_of(fleet: Fleet) -> RunState:
    """The live state, for fanfold's own views. Its shape is no promise, so it is not a method."""
    return fleet._state


def run_of(fleet: Fleet) -> Run:
    if not fleet._run or fleet._run.state.status != "running":
        raise UsageError(
            "fleet_not_open", "Spawn inside `async with Fleet(...) as fleet:`, and not in a dry run."
        )
    return fleet._run


def handles_of(fleet: Fleet) -> list[Handle]:
    """Those of the tasks that it was opened with."""
    roster, agents = fleet._roster, run_of(fleet).agents
    return [Handle(agents[roster.ids[str(task.name)]]) for task in roster.tasks]


def spawn_reducer(fleet: Fleet, prompt: str, keys: Mapping[str, Any]) -> Handle:
    run, keys = run_of(fleet), fleet._functions.named(keys)
    name = fleet._roster.name(Task(prompt=keys.pop("name", "reduce"))).name
    return fleet._add(reducer_for(run.settings, run.roles, **keys, prompt=prompt, name=name))


def spawn_recorder(fleet: Fleet, command: str) -> Handle:
    """A change of fanfold's own making, which is checked and queued like any other."""
    run = run_of(fleet)
    name = fleet._roster.name(Task(prompt="decisions")).name
    task = Task(prompt=command, name=name, worker="shell", role=DEFAULT_ROLE)
    return fleet._add(replace(settle(task, run.settings, run.roles, "record"), role=Role()))


def with_named_worker(fleet: Fleet, keys: Mapping[str, Any]) -> dict[str, Any]:
    return fleet._functions.named(keys)


def require_if_unconfined(fleet: Fleet, requests: Sequence[Request]) -> None:
    """`requests` are behind some of its options, and need trust before any task leaves the sandbox."""
    fleet._if_unconfined = requests


def vet_isolation(fleet: Fleet, spec: Spec) -> None:
    fleet._project.vet_isolation(spec.isolation, fleet._if_unconfined)
