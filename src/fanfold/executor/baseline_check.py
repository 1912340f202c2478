"""Running the setup and the check on the base commit, in the same kind of tree and isolation as agents."""

from collections.abc import Callable
from dataclasses import dataclass

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.settings import Settings
from fanfold.executor.commands import CommandResult
from fanfold.executor.tree_lease import SetupError, TreeChecker
from fanfold.workspace.setup_command import FOR_LOCK_FILE


@dataclass(frozen=True, slots=True)
class BaselineCheck:
    checker: TreeChecker
    base: str
    settings: Settings
    announce: Callable[[str], None]

    async def run(self, check: str | None) -> str | None:
        """Returns the check's output, if it passed. Raises `UsageError` to refuse the run."""
        setup = self.settings.setup
        if steps := [name for name, command in (("setup", setup), ("check", check)) if command]:
            self.announce(f"trying the {' and '.join(steps)} on the base…")
        outputs: list[str] = []
        failures: list[CommandResult] = []
        while failed := await self._once(check, outputs):
            failures.append(failed)
            if not (change := await self.checker.adapt(failed)):
                break
            self.announce(change)
            self.checker.trees.failed.clear()  # A pass is no longer a sign of flakiness.
        causes = await self.checker.finish_baseline(failed)
        if not failed:
            return outputs[-1] if outputs else None
        if failed.command == setup:
            raise UsageError("setup_failed", _refusal("setup", failed))
        of_check = [each for each in failures if each.command == check]
        if of_check and self.settings.expect_failing:
            self.announce(f"the base fails, as expected: {_headline(of_check[-1])}")
            return None
        first = (of_check or failures)[0]
        parts = [_refusal("check" if of_check else "build", first)]
        if (failed.command, failed.exit_code) != (first.command, first.exit_code):
            parts.append(f"The last try fails too.\n{failed.describe(2_000)}")
        raise UsageError("base_check_failed", "\n\n".join([*parts, await self._advice(causes)]))

    async def _once(self, check: str | None, outputs: list[str]) -> CommandResult | None:
        try:
            await self.checker.set_up_base(self.base)
        except SetupError as error:
            return error.ran
        return await self.checker.check(
            self.base,
            [check] if check else [],
            lambda _, output: outputs.append(output),
            retry=not self.settings.expect_failing,
        )

    async def _advice(self, causes: str) -> str:
        names = await in_thread(self.checker.trees.repo.files_in, self.base)
        advice = "It ran in a fresh tree: what is committed, installed or named in .worktreeinclude."
        lock = next((name for name in FOR_LOCK_FILE if name in names), None)
        if causes:
            advice += f"\n{causes}"
        elif lock and self.settings.cluster and not self.settings.setup:
            advice += f' There is a {lock}, so try: --setup "{FOR_LOCK_FILE[lock]}"'
        elif not self.settings.setup:
            advice += " To install or build something first: --setup CMD"
        return f"{advice}\nIf the tasks are meant to make it pass: --expect-failing"


def _headline(ran: CommandResult) -> str:
    return ran.describe(200).splitlines()[0]


def _refusal(what: str, ran: CommandResult) -> str:
    return f"The {what} fails on the base, so no agent was started.\n{ran.describe(4_000)}"
