"""Somewhere to run checks, and the rules for when one is run again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from fanfold.core.cancellation import in_thread
from fanfold.core.protocols import Place
from fanfold.core.secrets import Redactor
from fanfold.core.values import CheckResult
from fanfold.executor.checks import TIMED_OUT, Ran, run_command

if TYPE_CHECKING:
    from fanfold.executor.tree_lease import Trees

OnResult = Callable[[CheckResult, str], None]
"""Is told each check's result and output."""


class Checker(ABC):
    kind: Hashable = None
    """Changes share a combined check only if their checkers are of one kind."""
    checking_seconds: float = 0

    @abstractmethod
    async def check(
        self,
        commit: str,
        commands: Sequence[str],
        on_result: OnResult = lambda *_: None,
        *,
        retry: bool = True,
    ) -> Ran | None:
        """Run `commands` on exactly `commit`, and return the first that fails, twice if `retry`."""


class TreeChecker(Checker):
    def __init__(self, trees: "Trees", kind: Hashable) -> None:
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


class FolderChecker(Checker):
    """Outside a repository, a read-only task's check runs on the folder as it is."""

    def __init__(
        self, place: Callable[[], AbstractAsyncContextManager[Place]], timeout: float, redact: Redactor
    ) -> None:
        self._place = place
        self._timeout = timeout
        self._redact = redact

    async def check(
        self,
        commit: str,
        commands: Sequence[str],
        on_result: OnResult = lambda *_: None,
        *,
        retry: bool = True,
    ) -> Ran | None:
        (command,) = commands
        async with self._place() as place:
            ran = await run_command(place, command, self._timeout, self._redact)
        on_result(CheckResult(ran.command, ran.exit_code, None), ran.output)
        return ran if ran.exit_code else None
