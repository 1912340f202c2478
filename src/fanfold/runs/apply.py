"""What can be done to a run that has ended: applying its result, and cleaning up after it."""

import asyncio
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Applied
from fanfold.core.refs import Refs, exchange_name
from fanfold.core.settings import Settings
from fanfold.core.state import RunState
from fanfold.core.text import plural
from fanfold.executor.command_environment import CommandEnvironment, CommandEnvironments, scratch_folder
from fanfold.executor.isolations import Isolations, options_from
from fanfold.executor.tree_lease import Trees, project_pool
from fanfold.fold.apply import Application
from fanfold.runs.clean import Cleaned, Stays, clean_run
from fanfold.store import journal
from fanfold.store.home import project_of
from fanfold.store.projects import Location
from fanfold.store.runs import RunFolder, list_runs
from fanfold.store.runtime import RuntimeFolder
from fanfold.trees import checkout, disk
from fanfold.trees.exchange import Exchange, address_of
from fanfold.trees.repository import Repository
from fanfold.workspace.project_secrets import learn_secrets


def repository_of(state: RunState) -> Repository | None:
    """The run's repository, if it had one and that still exists."""
    if RunFolder.of(state.run).location().replaced:
        return None
    start = Path(state.opened.folder)
    folder = next(above for above in (start, *start.parents) if above.is_dir())
    repo = Repository.find(folder) if state.opened.base else None
    return repo if repo and repo.resolve(str(state.opened.base)) else None


def require_repository(state: RunState) -> Repository:
    if repo := repository_of(state):
        return repo
    advice = " If you moved it, run this command there." if state.opened.base else ""
    raise UsageError("no_repository", f"Run {state.run} has no repository at {state.opened.folder}.{advice}")


def prepare_export(folder: RunFolder) -> None:
    """Make its project's secrets known to every `Redactor`, and refuse a damaged record. Blocks."""
    if repo := repository_of(folder.read()):
        learn_secrets(repo)


def refuse_from_copy(folder: RunFolder, here: Path) -> None:
    """In a copy of the run's repository, nobody expects an apply to change the original."""
    project = folder.location().project
    if project_of(here) == project:
        return
    with suppress(UsageError):  # `here` may be anywhere.
        copy = Repository.find(here)
        if not (copy and copy.refs(Refs(folder.run).prefix)):
            return
        if (original := repository_of(folder.read())) and original.common_dir != copy.common_dir:
            raise FanfoldError(
                "other_checkout",
                f"Run {folder.run} belongs to {project}, and this is a copy. Nothing was changed.\n"
                f"Apply it there, or take its branch here: git merge fanfold/{folder.run}",
            )


def apply_run(folder: RunFolder, say: Callable[[str], None]) -> str:
    repo = require_repository(journal.read_state(folder.journal))
    # The checkout's lock comes first, so that a second apply of the same run waits too.
    with checkout.locked(repo, lambda: say("Waiting for another apply to this checkout…")), folder.lock():
        state = journal.read_state(folder.journal)
        settings = Settings.parse(state.opened.settings)
        trees = Trees(repo, project_pool(repo), settings.setup, settings.timeout)
        site = partial(_site, Path(state.opened.folder), repo, settings, say)
        done = asyncio.run(Application(state, trees, site, say).apply())
        journal.append(folder.journal, Applied(str(state.published.commit)))
        return done


@asynccontextmanager
async def _site(
    folder: Path, repo: Repository, settings: Settings, say: Callable[[str], None]
) -> AsyncIterator[CommandEnvironment]:
    """Somewhere to check a merge, confined as the run's checks were."""
    still_there = {
        option: tuple(
            path for path in getattr(settings, option) if (folder / Path(path).expanduser()).exists()
        )
        for option in ("allow_read", "allow_write")
    }
    settings = settings.model_copy(update=still_there)
    options = options_from(settings, folder)
    isolations, sites = Isolations(options), CommandEnvironments(folder, repo, settings, options)
    try:
        async with sites.lease(
            secrets.token_hex(6), await isolations.confinement(settings.isolation, tell=say)
        ) as site:
            yield site
    finally:
        sites.remove()
        await isolations.aclose()


def clean_up(location: Location, runs: Sequence[RunFolder], *, force: bool) -> Cleaned:
    """Remove the project's idle trees, and whatever of `runs` can go."""
    cleaned = Cleaned()
    RuntimeFolder().remove()  # Making one sweeps away the temp folders of killed runs.
    # Trees first: one may hold the work of a killed run, which this moves to that run's refs.
    _clean_trees(location, cleaned, force=force)
    for folder in runs:
        try:
            with folder.lock():
                try:
                    state = journal.read_state(folder.journal)
                except UsageError as error:
                    if error.code != "bad_journal":
                        raise
                    _clean_damaged(folder, cleaned, force=force)
                    continue
                repo = repository_of(state)
                if repo:
                    project_pool(repo).rescue()
                    if not asyncio.run(_clean_exchange(state, repo, cleaned, force=force)):
                        continue
                clean_run(folder, state, repo, cleaned, force=force)
        except FanfoldError as error:
            reason = "it is still going" if error.code == "run_is_live" else error.message
            cleaned.stays.append(Stays(folder.run, disk.size_of(folder.path), reason))
    if (conversations := location.shared / "conversations").exists() and not list_runs(location.project):
        disk.remove(conversations)
        cleaned.removed.append("the agents' sessions")
    return cleaned


def _clean_damaged(folder: RunFolder, cleaned: Cleaned, *, force: bool) -> None:
    """Its refs and branch always stay: without the journal, nobody can tell which of them were applied."""
    prefix, found = Refs(folder.run).prefix, folder.location()
    if not force:
        reason = f"its journal cannot be read. Any work is on {prefix}, which --force leaves"
        return cleaned.stays.append(Stays(f"the record of {folder.run}", disk.size_of(folder.path), reason))
    folder.delete()
    cleaned.removed.append(f"the record of {folder.run}")
    if (repo := _repository_at(found)) and (refs := repo.refs(prefix)):
        reason = (
            f"it holds the work of a run whose journal was damaged. To list it: git for-each-ref {prefix}"
        )
        cleaned.stays.append(Stays(prefix, repo.size(list(set(refs.values()))), reason))
    return None


def _repository_at(location: Location) -> Repository | None:
    return Repository.find(location.project) if location.project.is_dir() and not location.replaced else None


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


def _clean_trees(location: Location, cleaned: Cleaned, *, force: bool) -> None:
    project, shared = location.project, location.shared
    if not shared.exists():
        return
    scratch_folder(shared).remove()
    cache = shared / "cache"
    if (size := disk.size_of(cache)) and not any(folder.is_live() for folder, _ in list_runs(project)):
        disk.remove(cache)
        cleaned.removed.append(f"the package cache ({size / 1e6:,.1f} MB)")
    if not (shared / "trees").exists():
        return
    if repo := _repository_at(location):
        freed, kept = project_pool(repo).clean()
        cleaned.removed += [f"idle trees ({freed / 1e6:,.1f} MB)"] if freed else []
        cleaned.stays += [Stays(str(tree.path), tree.size, tree.reason) for tree in kept]
    elif force:
        shutil.rmtree(shared)
        cleaned.removed.append(str(shared))
    else:
        cleaned.stays.append(Stays(str(shared), disk.size_of(shared), "its repository is gone"))
