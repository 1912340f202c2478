"""An agent's place on this machine, and making an attempt there."""

from collections import defaultdict
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Assignment, Outcome, Place, Terms, Worker
from fanfold.core.secrets import Redactor
from fanfold.core.settings import Settings
from fanfold.executor.attempt import Attempt
from fanfold.executor.checks import Checker, FolderChecker
from fanfold.executor.command_environment import CommandEnvironment, Confinement
from fanfold.executor.isolations import Isolations
from fanfold.executor.link.agent_link import AgentLink
from fanfold.executor.link.server import LinkServer
from fanfold.executor.plugins import Plugins
from fanfold.executor.protocol import AttemptRequest, AttemptResult, Reporter, Requirements, Workspace
from fanfold.executor.role_session import open_role_session, runs_commands
from fanfold.executor.throttle import Throttle
from fanfold.executor.tree_lease import TreeLease
from fanfold.formats.prompts import Prompts
from fanfold.workspace.grants import WorkspaceSpec

_prompt = Prompts(__file__)


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecutorServices:
    """What one run's stations on a machine share."""

    plugins: Plugins
    isolations: Isolations
    links: LinkServer
    throttles: defaultdict[str | None, Throttle]
    redact: Redactor
    settings: Settings
    folder: Path
    root: Path

    async def serving(self, requirements: Requirements) -> tuple[Worker, Terms, Confinement]:
        worker, terms = await self.plugins.worker(str(requirements.worker), requirements.model)
        return worker, terms, await self.isolations.of_worker(requirements, terms)


class LocalWorkspace:
    def __init__(
        self,
        services: ExecutorServices,
        site: CommandEnvironment,
        held: TreeLease | None,
        parent: Workspace | None,
    ) -> None:
        self._services = services
        self._site = site
        self._held = held
        self.has_tree = held is not None
        self._seen = held or self.tree_of(parent)
        """A child that reads in place sees what its parent sees."""
        self.folder: Path = self._seen.folder if self._seen else services.folder
        self.root: Path = self._seen.tree.path if self._seen else services.root

    @staticmethod
    def tree_of(workspace: Workspace | None) -> TreeLease | None:
        return workspace._seen if isinstance(workspace, LocalWorkspace) else None

    @property
    def checker(self) -> Checker:
        services = self._services
        return self._held or FolderChecker(self._place, services.settings.timeout, services.redact)

    async def open(self, commit: str) -> None:
        if self._held:
            await self._held.open(commit)

    async def checkpoint(self) -> str:
        assert self._held
        return await self._held.alone(self._held.tree.checkpoint)

    async def advance(self, checkpoint: str, commit: str) -> None:
        assert self._held
        try:
            await self._held.alone(self._held.tree.advance, checkpoint, commit)
        except FanfoldError:  # It may have got half way, as on a full disk.
            with suppress(FanfoldError):
                await self._held.alone(self._held.tree.advance, commit, checkpoint)
            raise

    async def rejoin(self, request: AttemptRequest, reporter: Reporter) -> None:
        """Here no attempt outlives its coordinator."""

    async def attempt(self, request: AttemptRequest, reporter: Reporter) -> None:
        services, requirements, held = self._services, request.requirements, self._held
        worker, terms, confined = await services.serving(requirements)
        link = AgentLink(
            request, reporter, terms, services.throttles[terms.provider], services.redact, services.settings
        )
        stays = request.last_folder in (None, str(self.folder)) or self._site.mode.mounts
        moved = None if stays else _prompt("moved", folder=self.folder)
        follow_up = "\n\n".join(filter(None, [request.cut_short, moved, request.follow_up])) or None
        if request.started.number > 1:
            link.log(
                f"\n── attempt {request.started.number} ──\n{follow_up or '' if terms.converses else ''}\n"
            )
        objection: str | None = None

        async def work(place: Place) -> Outcome:
            nonlocal objection
            async with AsyncExitStack() as stack:
                path = held.workspace.env.get("PATH") if held else None
                serving = services.links.serving(link, converses=terms.converses, path=path)
                access = await stack.enter_async_context(serving)
                role_place = place = link.place(place, access.env)
                if terms.needs.program and runs_commands(requirements.role):
                    # An agent CLI's place has its login and the network. Its role's commands do not.
                    role_place = link.place(await stack.enter_async_context(self._place()), access.env)
                link.role_session = await stack.enter_async_context(
                    open_role_session(requirements.role, role_place, request.started.agent, link)
                )
                gate = link.role_session.gate
                briefing = [
                    await self._instructions(request.instructions, terms),
                    request.briefing,
                    await gate.start(),
                ]
                assignment = Assignment(
                    prompt=request.prompt,
                    place=place,
                    briefing="\n\n".join(filter(None, briefing)),
                    follow_up=follow_up,
                    resumes=request.resumes,
                    memory=request.memory,
                    read_only=requirements.read_only,
                    may_run=requirements.read_only
                    and requirements.role.wants_shell
                    and confined.guarantee.confines_writes,
                    max_turns=request.max_turns,
                    role=requirements.role,
                    hook_command=access.hook_command,
                    mcp_server=access.mcp_server if link.tools else (),
                )
                outcome = await worker.run(assignment, link)
                if not outcome.failure:
                    objection = await gate.stop(outcome.text, again=request.objected)
                return outcome

        async def answer(outcome: Outcome) -> None:
            link.close()
            await reporter.answer(AttemptResult(outcome, link.watch.left, objection, link.allowed > 0))

        attempt = Attempt(
            started=request.started, work=work, watch=link.watch, emit=reporter.note, answer=answer
        )
        try:
            if held and not requirements.read_only:
                link.on_call = held.tree.note_call
                await attempt.write(held, self._place(confined), request.refs, request.message)
            else:
                await attempt.read(self._place(confined))
        finally:
            link.close()

    def _place(self, worker: Confinement | None = None) -> AbstractAsyncContextManager[Place]:
        link = self._services.links.folder if worker else None
        if self._held:
            return self._held.place(worker, link)
        if self._seen:
            workspace = replace(self._seen.workspace, read_only=True, home=None)
        else:
            workspace = WorkspaceSpec(
                root=self.root, folder=self.folder, mode=self._site.mode, read_only=True
            )
        return self._site.place(workspace, worker=worker, link=link)

    async def _instructions(self, text: str, terms: Terms) -> str | None:
        folders = (
            folder for folder in (self.folder, *self.folder.parents) if folder.is_relative_to(self.root)
        )
        own = [folder / name for folder in folders for name in terms.reads] if text else []
        if not text or (own and await in_thread(lambda: any(map(Path.is_file, own)))):
            return None
        return _prompt("project", text=text)
