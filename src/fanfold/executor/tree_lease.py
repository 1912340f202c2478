"""A pooled tree while one agent holds it: opened at a commit, set up, and checked."""

import asyncio
import os
import re
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.protocols import Place
from fanfold.core.secrets import Redactor
from fanfold.core.values import CheckResult
from fanfold.executor.checks import TIMED_OUT, Checker, OnResult, Ran, run_command
from fanfold.executor.command_environment import CommandEnvironment, Confinement
from fanfold.isolation.coordinator import still_running
from fanfold.store.home import make_private
from fanfold.store.projects import project_state
from fanfold.store.runtime import plain_root
from fanfold.trees.pool import TreePool
from fanfold.trees.repository import Repository
from fanfold.trees.tree import Tree
from fanfold.workspace.fallbacks import Fallbacks
from fanfold.workspace.grants import WorkspaceSpec
from fanfold.workspace.preparation import Preparation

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
    return TreePool(repo, make_private(project_state(repo.root) / "trees"), plain_root)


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

    @asynccontextmanager
    async def hold(self, site: CommandEnvironment, folder: Path | None = None) -> AsyncIterator["TreeLease"]:
        """A tree from the pool: the one that `folder` is in, if that is free."""
        held: list[Tree] = []  # Filled in the thread, so that a cancellation meanwhile cannot leak the tree.
        try:
            await in_thread(lambda: held.append(self.pool.acquire(folder, named=not site.mode.mounts)))
            yield TreeLease(self, held[0], site)
        finally:
            for tree in held:
                await in_thread(_release, tree)


class TreeChecker(Checker):
    def __init__(self, trees: Trees, kind: Hashable) -> None:
        self.trees = trees
        self.kind = kind

    @abstractmethod
    async def try_out(self, commit: str) -> None:
        """Set a tree up at the base `commit`, or raise `SetupError`."""

    async def adapt(self, failed: Ran) -> str | None:
        """After a failure on the base, prepare trees in another way, if there is one, and say how."""
        return None

    async def conclude_trial(self, failed: Ran | None) -> str:
        """Keep what the base has shown. Returns what else may explain its failure."""
        return ""

    @abstractmethod
    async def run(self, commit: str, command: str) -> Ran:
        """If the setup fails, that is the result."""

    async def check(
        self,
        commit: str,
        commands: Sequence[str],
        on_result: OnResult = lambda *_: None,
        *,
        retry: bool = True,
    ) -> Ran | None:
        if not commands:
            return None
        git_tree = await in_thread(self.trees.repo.tree_of, commit)
        for command in dict.fromkeys(commands):
            ran = await self._once(commit, command, git_tree, on_result)
            if retry and ran.exit_code not in (0, TIMED_OUT):
                ran = await self._once(commit, command, git_tree, on_result)
            if ran.exit_code:
                return ran
        return None

    async def _once(self, commit: str, command: str, git_tree: str, on_result: OnResult) -> Ran:
        trees, passing = self.trees, CheckResult(command, 0, git_tree)
        ran = Ran(command, 0, "") if passing in trees.passed else await self.run(commit, command)
        if ran.exit_code:
            trees.failed.add((command, git_tree))
        else:
            trees.passed.add(passing)
            if (command, git_tree) in trees.failed:
                trees.on_flaky(command)
        on_result(CheckResult(ran.command, ran.exit_code, git_tree), ran.output)
        return ran


class TreeLease(TreeChecker):
    def __init__(self, trees: Trees, tree: Tree, site: CommandEnvironment) -> None:
        super().__init__(trees, site.checks.level)
        assert site.sites.project and site.temp
        self.tree = tree
        self.site = site
        self.folder = tree.path / trees.repo.prefix
        """The tree's twin of the folder that the user started the run in."""
        self._project = site.sites.project
        self._preparation = Preparation(
            tree, self._project, site.sites.layout, site.mode, site.temp, self._facts
        )
        self._base: str | None = None
        self._fallbacks: Fallbacks | None = None
        self._using = asyncio.Lock()

    async def alone(self, use: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """For uses of the tree that may be wanted at the same time."""
        async with self._using:
            return await in_thread(use, *arguments)

    @property
    def workspace(self) -> WorkspaceSpec:
        return self._preparation.workspace

    def place(
        self, worker: Confinement | None = None, link: Path | None = None, keep: Path | None = None
    ) -> AbstractAsyncContextManager[Place]:
        return self.site.place(self.workspace, worker=worker, link=link, keep=keep)

    async def open(self, commit: str) -> None:
        """For an agent, which may be there to repair a build that fails."""
        await self._set_up(commit, for_check=False)
        await self._run(self._preparation.steps, keep=self._preparation.layer)

    async def try_out(self, commit: str) -> None:
        self._base = commit
        self._fallbacks = self._fallbacks or await in_thread(Fallbacks, self._project, self.site.mode)
        self._project.base.forget_generated()
        await self._set_up(commit, for_check=True)
        if self._preparation.has_builds:
            if failed := await self._run(self._preparation.steps, keep=self._preparation.layer):
                raise SetupError(failed)
            await in_thread(self._preparation.share_generated, commit)

    async def adapt(self, failed: Ran) -> str | None:
        assert self._fallbacks
        return await in_thread(self._fallbacks.next, failed.command, failed.output)

    async def conclude_trial(self, failed: Ran | None) -> str:
        assert self._fallbacks
        return await in_thread(
            self._fallbacks.end, *((failed.command, failed.output) if failed else (None, ""))
        )

    async def run(self, commit: str, command: str) -> Ran:
        """The tree is opened afresh, even for its own agent's snapshot.

        A file that git ignores, or one that an earlier check mended, could otherwise pass a check which the
        commit alone fails.
        """
        preparation, is_base = self._preparation, commit == self._base
        for afresh in (False, True):
            try:
                await self._set_up(commit, for_check=True, afresh=afresh)
            except SetupError as error:
                return error.ran
            async with self.trees.cores:
                began = time.monotonic()
                ran = await self._last([*preparation.steps, command], preparation.layer if is_base else None)
                self.checking_seconds += time.monotonic() - began
            if not (ran.exit_code and ran.command == preparation.repeated_setup):
                break  # Otherwise the setup's earlier output may be in its way.
        if is_base and not ran.exit_code and await in_thread(preparation.share_builds, commit):
            self._base = None  # The check has yet to show that it can start from its own build.
            if (await self.run(commit, command)).exit_code:
                self._project.drop_base_builds()
        return ran

    def _facts(self, setup: str) -> list[object]:
        """What the output of `setup` depends on here: where it ran, and the agent's own values."""
        confined = self.site.checks
        own = [value for name, value in self.site.env.items() if re.search(rf"\$\{{?{name}\b", setup)]
        return [confined.level, confined.guarantee.description, own]

    async def _set_up(self, commit: str, *, for_check: bool, afresh: bool = False) -> None:
        if still_running(self.tree.path):
            raise FanfoldError(
                "abandoned", "its last attempt's thread still runs, so it cannot be tried again"
            )
        preparation = self._preparation
        if setup := await in_thread(partial(preparation.open, commit, for_check=for_check, afresh=afresh)):
            if failed := await self._run([setup], keep=preparation.setup_layer):
                raise SetupError(failed)
            await in_thread(partial(preparation.setup_done, is_base=commit == self._base))

    async def _run(self, commands: Sequence[str], keep: Path) -> Ran | None:
        """The first of `commands` that fails."""
        ran = await self._last(commands, keep) if commands else None
        return ran if ran and ran.exit_code else None

    async def _last(self, commands: Sequence[str], keep: Path | None) -> Ran:
        """Run `commands` in one place, until one fails."""
        trees = self.trees
        async with self.place(keep=keep) as place:
            for command in commands:
                ran = await run_command(place, self._preparation.here(command), trees.timeout, trees.redact)
                if ran.exit_code:
                    break
        return replace(ran, command=command)
