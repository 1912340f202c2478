"""The executor for this machine. A cluster's node uses it too."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from fanfold.attempt.checkers import TreeChecker
from fanfold.attempt.sites import Confinement, Sites
from fanfold.core.events import Noticed
from fanfold.core.protocols import Terms
from fanfold.core.secrets import Redactor
from fanfold.core.waiting import in_thread
from fanfold.fleet import isolations, plugins
from fanfold.fleet.enforcing import vet_limits
from fanfold.fleet.executor import Fit, Ground, Stay, Wish
from fanfold.fleet.playing import runs_commands
from fanfold.fleet.serving.server import LinkServer
from fanfold.fleet.station import Equipment, LocalStation
from fanfold.fleet.trespass import CheckoutWatch
from fanfold.scheduling.throttle import Throttle


class LocalExecutor:
    def __init__(self, ground: Ground) -> None:
        self._ground = ground
        self._trees = ground.trees
        self._stack = AsyncExitStack()
        self._checkout: CheckoutWatch | None = None
        """Set once something is to run that could write to the user's checkout."""
        self._watching = asyncio.Lock()

    async def prepare(self, announce: Callable[[str], None]) -> None:
        ground, stack = self._ground, self._stack
        self._plugins = plugins.Plugins(plugins.worker_options(ground.settings), ground.functions)
        stack.push_async_callback(self._plugins.aclose)
        options = await in_thread(isolations.options_from, ground.settings, ground.folder)
        self._isolations = isolations.Isolations(options)
        stack.push_async_callback(self._isolations.aclose)
        repo = self._trees.repo if self._trees else None
        self._sites = await in_thread(Sites, ground.folder, repo, ground.settings, options)
        stack.push_async_callback(in_thread, self._sites.remove)
        self._opening = self._isolations.opening(repo.root) if repo else None
        self._equipment = Equipment(
            plugins=self._plugins,
            isolations=self._isolations,
            links=await stack.enter_async_context(LinkServer()),
            throttles=defaultdict(Throttle),
            redact=Redactor(),
            settings=ground.settings,
            folder=ground.folder,
            root=repo.root if repo else ground.folder,
        )

    async def fit(self, wish: Wish) -> Fit:
        terms, notices = Terms(billing="no model"), []
        if wish.worker:
            worker, terms = await self._plugins.worker(wish.worker, wish.model)
            notices = [*terms.notices, *vet_limits(wish.worker, worker, wish.role)]
        confined = await self._isolations.of_worker(wish, terms, notices.append)
        await self._isolations.of_role(wish, notices.append)
        guarantee = confined.guarantee
        if wish.read_only and not (self._trees or terms.enforces_read_only or guarantee.confines_writes):
            kind = str(wish.worker).partition(":")[0]
            notices += [
                f"With no repository and no sandbox, nothing keeps a read-only {kind} task from writing."
            ]
        if self._opening:
            notices += [f"--allow-write {self._opening} lets agents write in your checkout."]
        return Fit(
            terms=terms,
            isolation=f"{confined.level} ({guarantee.description})",
            confines_writes=guarantee.confines_writes,
            notices=tuple(notices),
        )

    @asynccontextmanager
    async def station(self, stay: Stay) -> AsyncIterator[LocalStation]:
        wish, trees = stay.wish, self._trees
        _, terms, confined = await self._equipment.serving(wish)
        checks, commands = await self._isolations.of_role(wish), runs_commands(wish.role)
        confines = confined.guarantee.confines_writes
        may_run = wish.role.wants_shell and confines
        only_reads = (
            wish.read_only and terms.permits_each_call and not (stay.runs_more or commands or may_run)
        )
        kept_from_writing = wish.read_only and (terms.enforces_read_only or confines)
        in_place = not trees or (
            kept_from_writing and not stay.needs_tree and (checks.guarantee.confines_writes or not commands)
        )
        async with AsyncExitStack() as holding:
            shares = only_reads and in_place and not LocalStation.tree_of(stay.beside)
            lease = self._sites.lease(stay.agent, checks, confined, runs_commands=not shares)
            site = await holding.enter_async_context(lease)
            if not only_reads:
                await self._watch_checkout(confined)
            held = None
            if trees and not in_place:
                held = await holding.enter_async_context(trees.hold(site, stay.folder))
            yield LocalStation(self._equipment, site, held, stay.beside)

    @asynccontextmanager
    async def checker(self, wish: Wish) -> AsyncIterator[TreeChecker]:
        assert self._trees
        confined = await self._isolations.confinement(wish.isolation)
        await self._watch_checkout(confined)
        async with self._sites.lease(secrets.token_hex(6), confined) as site, self._trees.hold(site) as held:
            yield held

    async def conclude(self) -> None:
        if self._checkout and (notice := await in_thread(self._checkout.notice)):
            self._ground.emit(Noticed(notice))

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _watch_checkout(self, confined: Confinement) -> None:
        """Commands are about to run. If `confined` lets them change the checkout, look at it first."""
        if self._trees and (self._opening or not confined.guarantee.confines_writes):
            async with self._watching:
                self._checkout = self._checkout or await in_thread(CheckoutWatch, self._trees.repo)
