"""The executor for this machine. A cluster's node uses it too."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.events import Noticed
from fanfold.core.protocols import Terms, TriedWorker
from fanfold.core.secrets import Redactor
from fanfold.executor import isolations, plugins
from fanfold.executor.checkout_watch import CheckoutWatch
from fanfold.executor.command_environment import CommandEnvironments, Confinement
from fanfold.executor.link.server import LinkServer
from fanfold.executor.protocol import ExecutorContext, Placement, Requirements, WorkspaceRequest
from fanfold.executor.role_limits import check_limits
from fanfold.executor.role_session import runs_commands
from fanfold.executor.throttle import Throttle
from fanfold.executor.tree_lease import TreeChecker
from fanfold.executor.workspace import ExecutorServices, LocalWorkspace
from fanfold.workspace.grants import WorkspaceSpec


class LocalExecutor:
    def __init__(self, context: ExecutorContext) -> None:
        self._context = context
        self._trees = context.trees
        self._stack = AsyncExitStack()
        self._checkout: CheckoutWatch | None = None
        """Set once something is to run that could write to the user's checkout."""
        self._watching = asyncio.Lock()
        self._trials: dict[tuple[int, str], asyncio.Task[None]] = {}

    async def prepare(self, announce: Callable[[str], None]) -> None:
        context, stack = self._context, self._stack
        self._plugins = plugins.Plugins(
            plugins.worker_options(context.settings, context.folder), context.functions
        )
        stack.push_async_callback(self._plugins.aclose)
        options = await in_thread(isolations.options_from, context.settings, context.folder)
        self._isolations = isolations.Isolations(options)
        stack.push_async_callback(self._isolations.aclose)
        repo = self._trees.repo if self._trees else None
        self._environments = await in_thread(
            CommandEnvironments, context.folder, repo, context.settings, options
        )
        stack.push_async_callback(in_thread, self._environments.remove)
        self._writable_in_checkout = self._isolations.writable_in(repo.root) if repo else None
        self._services = ExecutorServices(
            plugins=self._plugins,
            isolations=self._isolations,
            links=await stack.enter_async_context(LinkServer()),
            throttles=defaultdict(Throttle),
            redact=Redactor(),
            settings=context.settings,
            folder=context.folder,
            root=repo.root if repo else context.folder,
        )

    async def placement(self, requirements: Requirements) -> Placement:
        terms, notices = Terms(billing="no model"), []
        if requirements.worker:
            worker, terms = await self._plugins.worker(requirements.worker, requirements.model)
            notices = [*terms.notices, *check_limits(requirements.worker, worker, requirements.role)]
        confined = await self._isolations.of_worker(requirements, terms, notices.append)
        await self._isolations.of_role(requirements, notices.append)
        guarantee = confined.guarantee
        if requirements.worker and guarantee.confines_writes and isinstance(worker, TriedWorker):
            if (key := (id(worker), confined.level)) not in self._trials:
                root, folder = self._services.root, self._services.folder
                trial = try_worker(worker, confined, self._environments, root, folder)
                self._trials[key] = asyncio.create_task(trial)
            await finish(self._trials[key])
        if requirements.read_only and not (
            self._trees or terms.enforces_read_only or guarantee.confines_writes
        ):
            kind = str(requirements.worker).partition(":")[0]
            notices += [
                f"With no repository and no sandbox, nothing keeps a read-only {kind} task from writing."
            ]
        if self._writable_in_checkout:
            notices += [f"--allow-write {self._writable_in_checkout} lets agents write in your checkout."]
        return Placement(
            terms=terms,
            isolation=f"{confined.level} ({guarantee.description})",
            confines_writes=guarantee.confines_writes,
            notices=tuple(notices),
        )

    @asynccontextmanager
    async def workspace(self, request: WorkspaceRequest) -> AsyncIterator[LocalWorkspace]:
        requirements, trees = request.requirements, self._trees
        _, terms, confined = await self._services.worker_for(requirements)
        checks, commands = await self._isolations.of_role(requirements), runs_commands(requirements.role)
        confines = confined.guarantee.confines_writes
        may_run = requirements.role.wants_shell and confines
        only_reads = (
            requirements.read_only
            and terms.permits_each_call
            and not (request.runs_more or commands or may_run)
        )
        kept_from_writing = requirements.read_only and (terms.enforces_read_only or confines)
        in_place = not trees or (
            kept_from_writing
            and not request.needs_tree
            and (checks.guarantee.confines_writes or not commands)
        )
        async with AsyncExitStack() as stack:
            shares = only_reads and in_place and not LocalWorkspace.tree_of(request.parent)
            leasing = self._environments.lease(request.agent, checks, confined, runs_commands=not shares)
            environment = await stack.enter_async_context(leasing)
            if not only_reads:
                await self._watch_checkout(confined)
            lease = None
            if trees and not in_place:
                lease = await stack.enter_async_context(trees.lease(environment, request.folder))
            yield LocalWorkspace(self._services, environment, lease, request.parent)

    @asynccontextmanager
    async def checker(self, requirements: Requirements) -> AsyncIterator[TreeChecker]:
        assert self._trees
        confined = await self._isolations.confinement(requirements.isolation)
        await self._watch_checkout(confined)
        async with (
            self._environments.lease(secrets.token_hex(6), confined) as environment,
            self._trees.lease(environment) as lease,
        ):
            yield lease

    async def conclude(self) -> None:
        if self._checkout and (notice := await in_thread(self._checkout.notice)):
            self._context.emit(Noticed(notice))

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _watch_checkout(self, confined: Confinement) -> None:
        """Before commands run that could change the checkout, record its state."""
        if self._trees and (self._writable_in_checkout or not confined.guarantee.confines_writes):
            async with self._watching:
                self._checkout = self._checkout or await in_thread(CheckoutWatch, self._trees.repo)


async def try_worker(
    worker: TriedWorker, confined: Confinement, environments: CommandEnvironments, root: Path, folder: Path
) -> None:
    """Let the worker try itself in the kind of place that an agent gets which reads `root`."""
    async with environments.lease(secrets.token_hex(6), confined) as environment:
        workspace = WorkspaceSpec(root=root, folder=folder, mode=environment.mode, read_only=True)
        async with environment.place(workspace, worker=confined) as place:
            await worker.try_in(place)
