"""The `Checker` interface: running checks on a commit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager

from fanfold.core.protocols import Place
from fanfold.core.secrets import Redactor
from fanfold.core.values import CheckResult
from fanfold.executor.commands import CommandResult, run_command

OnResult = Callable[[CheckResult, str], None]
"""Called with each check's result and output."""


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
    ) -> CommandResult | None:
        """Run `commands` on exactly `commit`. Returns the first that fails (twice, with `retry`)."""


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
    ) -> CommandResult | None:
        (command,) = commands
        async with self._place() as place:
            ran = await run_command(place, command, self._timeout, self._redact)
        on_result(CheckResult(ran.command, ran.exit_code, None), ran.output)
        return ran if ran.exit_code else None
