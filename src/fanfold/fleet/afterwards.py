"""What can be done to a run that has ended: applying its result, and cleaning up after it."""

import asyncio
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from fanfold.attempt.holding import Trees, project_pool
from fanfold.attempt.sites import Site, Sites
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Applied
from fanfold.core.refs import exchange_name
from fanfold.core.settings import Settings
from fanfold.core.state import RunState
from fanfold.core.text import plural
from fanfold.fleet.isolations import Isolations, options_from
from fanfold.fold.apply import Application
from fanfold.fold.leftovers import Cleaned, Stays, clean_run
from fanfold.store import journal
from fanfold.store.home import project_state
from fanfold.store.runs import RunFolder, list_runs
from fanfold.store.runtime import RuntimeFolder
from fanfold.trees import disk
from fanfold.trees.exchange import Exchange, address_of
from fanfold.trees.repository import Repository


def repository_of(state: RunState) -> Repository | None:
    """The run's repository, if it had one and that still exists."""
    start = Path(state.opened.folder)
    folder = next(above for above in (start, *start.parents) if above.is_dir())
    repo = Repository.find(folder) if state.opened.base else None
    return repo if repo and repo.resolve(str(state.opened.base)) else None


def require_repository(state: RunState) -> Repository:
    if repo := repository_of(state):
        return repo
    raise UsageError("no_repository", f"Run {state.run} has no repository at {state.opened.folder}.")


def apply_run(folder: RunFolder, say: Callable[[str], None]) -> str:
    with folder.lock():
        state = journal.read_state(folder.journal)
        repo, settings = require_repository(state), Settings.parse(state.opened.settings)
        trees = Trees(repo, project_pool(repo), settings.setup, settings.timeout)
        site = partial(_site, Path(state.opened.folder), repo, settings, say)
        done = asyncio.run(Application(state, trees, site, say).apply())
        journal.append(folder.journal, Applied(str(state.published.commit)))
        return done


@asynccontextmanager
async def _site(
    folder: Path, repo: Repository, settings: Settings, say: Callable[[str], None]
) -> AsyncIterator[Site]:
    """Somewhere to check a merge, confined as the run's checks were."""
    still_there = tuple(path for path in settings.allow_write if (folder / Path(path).expanduser()).exists())
    settings = settings.model_copy(update={"allow_write": still_there})
    isolations, sites = Isolations(options_from(settings, folder)), Sites(folder, repo)
    try:
        async with sites.lease(
            secrets.token_hex(6), await isolations.confinement(settings.isolation, tell=say)
        ) as site:
            yield site
    finally:
        sites.remove()
        await isolations.aclose()


def clean_up(project: Path, runs: Sequence[RunFolder], *, force: bool) -> Cleaned:
    """Remove the project's idle trees, and whatever of `runs` can go."""
    cleaned = Cleaned()
    RuntimeFolder().remove()  # Making one sweeps away the temp folders of killed runs.
    # Trees first: one may hold the work of a killed run, which this moves to that run's refs.
    _clean_trees(project, cleaned, force=force)
    for folder in runs:
        try:
            with folder.lock():
                state = journal.read_state(folder.journal)
                repo = repository_of(state)
                if repo:
                    project_pool(repo).rescue()
                    if not asyncio.run(_clean_exchange(state, repo, cleaned, force=force)):
                        continue
                clean_run(folder, state, repo, cleaned, force=force)
        except UsageError as error:
            reason = "it is still going" if error.code == "run_is_live" else error.message
            if force and error.code == "bad_journal":
                folder.delete()
                cleaned.removed.append(f"the record of {folder.run}")
            else:
                cleaned.stays.append(Stays(folder.run, disk.size_of(folder.path), reason))
    return cleaned


async def _clean_exchange(state: RunState, repo: Repository, cleaned: Cleaned, *, force: bool) -> bool:
    """Whether the run's record may go. Work that is only there is brought here first."""
    settings = state.opened.settings
    if not (settings.get("cluster") and settings.get("exchange")):
        return True
    url = address_of(repo, settings["exchange"], state.opened.folder)
    exchange = Exchange(repo, url, exchange_name(state.run, state.opened.tag), patience=0)
    try:
        if state.status == "running" and not force:
            raise FanfoldError("run_is_live", "nodes may still be at work for it; resume it first")
        await exchange.salvage(state.run)
        if count := await exchange.clear():
            cleaned.removed.append(f"{plural(count, 'ref')} from {url}")
    except FanfoldError as error:
        cleaned.stays.append(Stays(f"{exchange.prefix} on the exchange", 0, error.message))
        return force
    return True


def _clean_trees(project: Path, cleaned: Cleaned, *, force: bool) -> None:
    shared = project_state(project)
    if not shared.exists():
        return
    cache = shared / "cache"
    if (size := disk.size_of(cache)) and not any(folder.is_live() for folder, _ in list_runs(project)):
        disk.remove(cache)
        cleaned.removed.append(f"the package cache ({size / 1e6:,.1f} MB)")
    if not (shared / "trees").exists():
        return
    if repo := Repository.find(project) if project.is_dir() else None:
        freed, kept = project_pool(repo).clean()
        cleaned.removed += [f"idle trees ({freed / 1e6:,.1f} MB)"] if freed else []
        cleaned.stays += [Stays(str(tree.path), tree.size, tree.reason) for tree in kept]
    elif force:
        shutil.rmtree(shared)
        cleaned.removed.append(str(shared))
    else:
        cleaned.stays.append(Stays(str(shared), disk.size_of(shared), "its repository is gone"))
