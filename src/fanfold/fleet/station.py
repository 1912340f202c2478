"""An agent's place on this machine, and making an attempt there."""

from collections import defaultdict
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fanfold.attempt.attempt import Attempt
from fanfold.attempt.checkers import Checker, FolderChecker
from fanfold.attempt.holding import HeldTree
from fanfold.attempt.sites import Confinement, Site
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Assignment, Outcome, Place, Terms, Worker
from fanfold.core.secrets import Redactor
from fanfold.core.settings import Settings
from fanfold.core.waiting import in_thread
from fanfold.fleet.briefing import prompt
from fanfold.fleet.executor import Ending, Line, Order, Station, Wish
from fanfold.fleet.isolations import Isolations
from fanfold.fleet.link import AgentLink
from fanfold.fleet.playing import playing, runs_commands
from fanfold.fleet.plugins import Plugins
from fanfold.fleet.serving.server import LinkServer
from fanfold.scheduling.throttle import Throttle
from fanfold.workspace.grants import Workspace


@dataclass(frozen=True, slots=True, kw_only=True)
class Equipment:
    """What one run's stations on a machine share."""

    plugins: Plugins
    isolations: Isolations
    links: LinkServer
    throttles: defaultdict[str | None, Throttle]
    redact: Redactor
    settings: Settings
    folder: Path
    root: Path

    async def serving(self, wish: Wish) -> tuple[Worker, Terms, Confinement]:
        worker, terms = await self.plugins.worker(str(wish.worker), wish.model)
        return worker, terms, await self.isolations.of_worker(wish, terms)


class LocalStation:
    def __init__(
        self, equipment: Equipment, site: Site, held: HeldTree | None, beside: Station | None
    ) -> None:
        self._equipment = equipment
        self._site = site
        self._held = held
        self.has_tree = held is not None
        self._seen = held or self.tree_of(beside)
        """A child that reads in place sees what its parent sees."""
        self.folder: Path = self._seen.folder if self._seen else equipment.folder
        self.root: Path = self._seen.tree.path if self._seen else equipment.root

    @staticmethod
    def tree_of(station: Station | None) -> HeldTree | None:
        return station._seen if isinstance(station, LocalStation) else None

    @property
    def checker(self) -> Checker:
        equipment = self._equipment
        return self._held or FolderChecker(self._place, equipment.settings.timeout, equipment.redact)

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

    async def rejoin(self, order: Order, line: Line) -> None:
        """Here no attempt outlives its coordinator."""

    async def attempt(self, order: Order, line: Line) -> None:
        equipment, wish, held = self._equipment, order.wish, self._held
        worker, terms, confined = await equipment.serving(wish)
        link = AgentLink(
            order, line, terms, equipment.throttles[terms.provider], equipment.redact, equipment.settings
        )
        stays = order.last_folder in (None, str(self.folder)) or self._site.mode.mounts
        moved = None if stays else prompt("moved", folder=self.folder)
        follow_up = "\n\n".join(filter(None, [order.cut_short, moved, order.follow_up])) or None
        if order.started.number > 1:
            link.log(
                f"\n── attempt {order.started.number} ──\n{follow_up or '' if terms.converses else ''}\n"
            )
        objection: str | None = None

        async def work(place: Place) -> Outcome:
            nonlocal objection
            async with AsyncExitStack() as stack:
                path = held.workspace.env.get("PATH") if held else None
                serving = equipment.links.serving(link, converses=terms.converses, path=path)
                access = await stack.enter_async_context(serving)
                beside = place = link.place(place, access.env)
                if terms.needs.program and runs_commands(wish.role):
                    # An agent CLI's place has its login and the network. Its role's commands do not.
                    beside = link.place(await stack.enter_async_context(self._place()), access.env)
                link.playing = await stack.enter_async_context(
                    playing(wish.role, beside, order.started.agent, link)
                )
                gate = link.playing.gate
                briefing = [
                    await self._instructions(order.instructions, terms),
                    order.briefing,
                    await gate.start(),
                ]
                assignment = Assignment(
                    prompt=order.prompt,
                    place=place,
                    briefing="\n\n".join(filter(None, briefing)),
                    follow_up=follow_up,
                    resumes=order.resumes,
                    memory=order.memory,
                    read_only=wish.read_only,
                    may_run=wish.read_only and wish.role.wants_shell and confined.guarantee.confines_writes,
                    max_turns=order.max_turns,
                    role=wish.role,
                    hook_command=access.hook_command,
                    mcp_server=access.mcp_server if link.tools else (),
                )
                outcome = await worker.run(assignment, link)
                if not outcome.failure:
                    objection = await gate.stop(outcome.text, again=order.objected)
                return outcome

        async def answer(outcome: Outcome) -> None:
            link.close()
            await line.answer(Ending(outcome, link.watch.left, objection, link.allowed > 0))

        attempt = Attempt(started=order.started, work=work, watch=link.watch, emit=line.note, answer=answer)
        try:
            if held and not wish.read_only:
                link.on_call = held.tree.note_call
                await attempt.write(held, self._place(confined), order.refs, order.message)
            else:
                await attempt.read(self._place(confined))
        finally:
            link.close()

    def _place(self, worker: Confinement | None = None) -> AbstractAsyncContextManager[Place]:
        link = self._equipment.links.folder if worker else None
        if self._held:
            return self._held.place(worker, link)
        if self._seen:
            workspace = replace(self._seen.workspace, read_only=True, home=None)
        else:
            workspace = Workspace(root=self.root, folder=self.folder, mode=self._site.mode, read_only=True)
        return self._site.place(workspace, worker=worker, link=link)

    async def _instructions(self, text: str, terms: Terms) -> str | None:
        folders = (
            folder for folder in (self.folder, *self.folder.parents) if folder.is_relative_to(self.root)
        )
        own = [folder / name for folder in folders for name in terms.reads] if text else []
        if not text or (own and await in_thread(lambda: any(map(Path.is_file, own)))):
            return None
        return prompt("project", text=text)
