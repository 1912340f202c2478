"""Opening a run, new or resumed, up to the point where agents can start."""

import asyncio
import os
import resource
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Emit, Noticed
from fanfold.core.refs import Refs
from fanfold.core.secrets import Redactor
from fanfold.core.settings import Settings
from fanfold.core.state import RunState
from fanfold.executor.checks import CHECKING
from fanfold.executor.link.client import enclosing_link
from fanfold.executor.tree_lease import Trees
from fanfold.fleet.preflight import Preflight, changed_what_passing_means
from fanfold.fleet.recovery import clear_ref_locks, rebuild, record_snapshots
from fanfold.fleet.run import Run
from fanfold.fleet.tracing import traced
from fanfold.models import PREFIXES, is_native
from fanfold.roles.instructions import project_instructions
from fanfold.scheduling import machine
from fanfold.store import projects
from fanfold.store.home import home, project_of
from fanfold.store.journal import check_memory, read_state
from fanfold.store.recorder import Recorder
from fanfold.store.runs import RunFolder, find_run, summarise
from fanfold.workers.selection import AGENT_CLIS, first_agent_cli, mismatch

_HALT_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Earlier:
    """A run that is being resumed. Its lock is held."""

    store: RunFolder
    state: RunState
    project: Path

    @classmethod
    def take(cls, run: str, folder: Path, locks: ExitStack) -> "Earlier":
        store = find_run(run, folder)
        locks.enter_context(store.lock())
        if not store.is_kept():  # A person is resuming it, which takes back an earlier order.
            store.halt.unlink(missing_ok=True)
        state = read_state(store.journal)
        check_memory(store.journal)
        if store.location().replaced or not Path(state.opened.folder).is_dir():
            raise UsageError(
                "no_folder",
                f"Run {store.run} was started in {state.opened.folder}, which is gone or is now another "
                "project. If you moved the repository, run this command there.",
            )
        return cls(store, state, project_of(Path(state.opened.folder)))

    def tried_base(self, settings: Settings) -> bool:
        """Whether the base is known to be fit for these settings."""
        begun = any(agent.attempt for agent in self.state.history.values())
        return begun and not changed_what_passing_means(self.state.opened.settings, settings)

    async def unless_halted(self, work: Coroutine[None, None, None]) -> None:
        """Slow work before the journal is touched. The run is listed as going, and can be stopped."""
        summary, working = summarise(self.state, self.project), asyncio.create_task(work)
        try:
            await in_thread(self.store.write_summary, summary | {"status": "running", "needs": None})
            while not (await asyncio.wait([working], timeout=_HALT_SECONDS))[0]:
                if await in_thread(self.store.halted):
                    raise FanfoldError("stopped", f"Run {self.store.run} was stopped before it had resumed.")
            working.result()
        except BaseException:
            working.cancel()
            await finish(asyncio.wait([working]))
            await in_thread(self.store.write_summary, summary)
            raise


def settle_settings(options: dict[str, Any], earlier: Earlier | None) -> Settings:
    """The options over those of the earlier run, with the default worker chosen. Blocks."""
    if enclosing_link():
        raise UsageError(
            "inside_a_run",
            "This program runs under one of a run's agents, and a second run would escape that run's limits. "
            "Use the Agent tool, or `fanfold run`, which joins it.",
        )
    # A check's private home has a state folder of its own, which is no choice of its tests.
    if CHECKING in os.environ and (os.environ[CHECKING] == str(home()) or not os.environ.get("FANFOLD_HOME")):
        raise UsageError(
            "inside_a_run",
            "A run's check or setup may not start another run, which would escape its limits. "
            "Tests of your own flows should set FANFOLD_HOME to a folder of their own.",
        )
    before = dict(earlier.state.opened.settings) if earlier else {}
    if options.get("worker", before.get("worker")) != before.get("worker"):
        before.pop("model", None)
    if is_native(options.get("model", "")):
        before.pop("worker", None)
    given = before | options
    native = is_native(given.get("model", ""))
    if native and given.get("worker") in AGENT_CLIS:
        raise UsageError("bad_option", mismatch(given["worker"], given["model"]))
    api, _, model = str(given.get("model", "")).partition(":")
    if (
        model
        and not (native or given.get("worker"))
        and (meant := get_close_matches(f"{api}:", PREFIXES, 1, 0.8))
    ):
        raise UsageError(
            "bad_option",
            f"Did you mean --model {meant[0]}{model}? For an agent CLI's model, add --worker.",
        )
    return Settings.parse(
        {**given, "worker": given.get("worker") or ("native" if native else first_agent_cli())}
    )


def allow_files_for(jobs: int) -> None:
    """Each agent at work holds pipes, locks and connections; the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + 16 * jobs
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def claim_folder(trees: Trees | None, locks: ExitStack) -> RunFolder:
    """A folder for a new run, under an id that this repository has not seen. Blocks."""

    def taken(run: str) -> bool:
        return bool(
            trees and (trees.repo.refs(Refs(run).prefix) or trees.repo.resolve(f"refs/heads/fanfold/{run}"))
        )

    store = RunFolder.create(taken)
    locks.enter_context(store.lock())
    return store


async def open_run(
    store: RunFolder, state: RunState, preflight: Preflight, listener: Emit, stack: AsyncExitStack
) -> Run:
    redact = Redactor()
    allow_files_for(preflight.settings.jobs)
    recorder = await in_thread(Recorder, store, redact)
    stack.push_async_callback(recorder.aclose)
    run: Run = Run(
        folder=preflight.folder,
        settings=preflight.settings,
        state=state,
        recorder=recorder,
        redact=redact,
        roles=preflight.roles,
        instructions=await in_thread(project_instructions, preflight.folder),
        executor=preflight.executor,
        workers=preflight.workers,
        listener=await traced(listener, lambda: run, stack),
        trees=preflight.trees,
    )
    if not run.settings.cluster:
        watching = asyncio.create_task(machine.watch(run.admission))
        stack.push_async_callback(asyncio.wait, [watching])
        stack.callback(watching.cancel)
    if run.trees:
        await in_thread(clear_ref_locks, run.trees.repo, store.run)
        await in_thread(run.trees.repo.pin, {Refs(store.run).private("base"): preflight.base})
    return run


async def recover(run: Run, standing: set[str], *, rewritten: bool) -> Noticed | None:
    """`standing` holds the ids of the run's tasks, if they are known. Other landings are taken back.

    A workflow's tasks are known only as it asks for them, so if it is `rewritten` all must land again.

    This comes before the new settings are recorded: no stop may leave them over a tip that never met them.
    """
    if not run.trees:
        return None
    await record_snapshots(run, run.state.history.values())
    if changed_what_passing_means(run.state.opened.settings, run.settings):
        return await rebuild(run, (), "The check or setup has changed")
    before = run.state.opened.settings
    if any(getattr(run.settings, key) not in (None, False, before.get(key)) for key in ("review", "gate")):
        return await rebuild(run, (), "What has landed has yet to pass this review or gate")
    if rewritten:
        return await rebuild(run, (), "The workflow or its arguments have changed")
    return await rebuild(run, standing) if standing else None


def discard(store: RunFolder, trees: Trees | None) -> None:
    """Remove a new run that was refused. Blocks."""
    if trees:
        trees.repo.pin(dict.fromkeys(trees.repo.refs(Refs(store.run).prefix)))
    store.delete()


async def save(run: Run) -> None:
    """Make the run, as it stands, visible to other commands."""
    await run.recorder.flush()
    project = await in_thread(project_of, Path(run.state.opened.folder))
    await in_thread(projects.claim, run.recorder.folder.path, project)
    await in_thread(run.recorder.folder.write_summary, summarise(run.state, project))
