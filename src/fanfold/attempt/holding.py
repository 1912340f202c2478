"""A pooled tree while one agent holds it: opened at a commit, set up, and checked."""

import asyncio
import hashlib
import json
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from fanfold.attempt.checkers import TreeChecker
from fanfold.attempt.checks import Ran, run_command
from fanfold.attempt.editable import editable_warning, setup_env
from fanfold.attempt.sites import Confinement, Site
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Place
from fanfold.core.secrets import Redactor
from fanfold.core.values import CheckResult
from fanfold.core.waiting import in_thread
from fanfold.isolation.coordinator import still_running
from fanfold.store.home import make_private, project_state
from fanfold.trees.pool import TreePool
from fanfold.trees.repository import Repository
from fanfold.trees.tree import BEGUN, Tree

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class SetupError(FanfoldError):
    def __init__(self, ran: Ran) -> None:
        super().__init__("setup_failed", f"setup failed: {ran.describe(2_000)}")
        self.ran = ran


def _release(tree: Tree) -> None:
    """A thread cannot be killed. Until one that was abandoned ends, nobody else gets its tree."""
    if running := still_running(tree.path):
        running.add_done_callback(lambda _: _release(tree))
    else:
        tree.release()


def project_pool(repo: Repository) -> TreePool:
    """Blocks, so call it from a thread."""
    return TreePool(repo, make_private(project_state(repo.root) / "trees"))


@dataclass(slots=True)
class Trees:
    """What the trees of one run share."""

    repo: Repository
    pool: TreePool
    setup: str | None
    timeout: float
    redact: Redactor = field(default_factory=Redactor)
    cores: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(os.cpu_count() or 1))
    passed: set[CheckResult] = field(default_factory=set)
    """A check that has passed on a git tree is not run on it again."""
    failed: set[tuple[str, str]] = field(default_factory=set)
    """Checks, each with a git tree that it has failed on."""
    on_flaky: Callable[[str], None] = lambda _: None
    """Is told of a check that passes where it has failed."""

    def owes(self, folder: Path, ref: str) -> bool:
        """Whether the tree that `folder` is in has yet to put its work on `ref`. Blocks."""
        try:
            return json.dumps(ref) in (self._top_of(folder).parent / BEGUN).read_text()
        except (FileNotFoundError, IndexError):  # The folder may be another machine's, or none.
            return False

    def _top_of(self, folder: Path) -> Path:
        return (folder, *folder.parents)[len(Path(self.repo.prefix).parts)]

    @asynccontextmanager
    async def hold(self, site: Site, folder: Path | None = None) -> AsyncIterator["HeldTree"]:
        """A tree from the pool: the one that `folder` is in, if that is free."""
        prefer = folder and self._top_of(folder)
        held: list[Tree] = []  # Filled in the thread, so that a cancellation meanwhile cannot leak the tree.
        try:
            await in_thread(lambda: held.append(self.pool.acquire(prefer)))
            yield HeldTree(self, held[0], site)
        finally:
            for tree in held:
                await in_thread(_release, tree)


class HeldTree(TreeChecker):
    def __init__(self, trees: Trees, tree: Tree, site: Site) -> None:
        super().__init__(trees, site.checks.level)
        self.tree = tree
        self.site = site
        self.env: Mapping[str, str | None] = {}
        """What makes commands use the setup's output, and not the user's own environment."""
        self._using = asyncio.Lock()

    async def alone(self, use: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """For uses of the tree that may be wanted at the same time."""
        async with self._using:
            return await in_thread(use, *arguments)

    @property
    def folder(self) -> Path:
        """The tree's twin of the folder that the user started the run in."""
        return self.tree.path / self.trees.repo.prefix

    def place(
        self, worker: Confinement | None = None, link: Path | None = None
    ) -> AbstractAsyncContextManager[Place]:
        return self.site.place(self.tree.path, self.folder, worker=worker, link=link, env=self.env)

    async def open(self, commit: str) -> None:
        if still_running(self.tree.path):
            raise FanfoldError(
                "abandoned", "its last attempt's thread still runs, so it cannot be tried again"
            )
        setup = self.trees.setup
        if await in_thread(self._open, commit) and setup:
            ran = await self._run(setup)
            if ran.exit_code:
                raise SetupError(ran)
            await in_thread(self.tree.setup_done, str(self._setup_key))
            self.env = await in_thread(setup_env, self.folder)

    async def try_out(self, commit: str) -> str | None:
        await self.open(commit)
        async with self.place() as place:
            return await editable_warning(place, self.trees.repo.root)

    async def run(self, commit: str, command: str) -> Ran:
        """The tree is opened afresh, even for its own agent's snapshot.

        A file that git ignores, or one that an earlier check mended, could otherwise pass a check which the
        commit alone fails.
        """
        try:
            await self.open(commit)
        except SetupError as error:
            return error.ran
        async with self.trees.cores:
            began = time.monotonic()
            ran = await self._run(command)
            self.checking_seconds += time.monotonic() - began
        return ran

    @property
    def _setup_key(self) -> str | None:
        """The setup, and what else its output depends on: where it ran, and the agent's own values."""
        setup, confined = self.trees.setup, self.site.checks
        if not setup:
            return None
        own = [value for name, value in self.site.grants.env.items() if re.search(rf"\$\{{?{name}\b", setup)]
        facts = ascii([confined.level, confined.guarantee.description, own])
        return f"{setup}\n# {hashlib.sha256(facts.encode()).hexdigest()}"

    def _open(self, commit: str) -> bool:
        self.tree.open(commit)
        needed = self.tree.needs_setup(self._setup_key)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = setup_env(self.folder) if self.trees.setup else {}
        return needed

    async def _run(self, command: str) -> Ran:
        async with self.place() as place:
            return await run_command(place, command, self.trees.timeout, self.trees.redact)
