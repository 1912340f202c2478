"""Trying the setup and the check on the base, in a tree and an isolation like the agents'."""

from collections.abc import Callable
from dataclasses import dataclass

from fanfold.attempt.checkers import TreeChecker
from fanfold.attempt.checks import Ran
from fanfold.attempt.editable import repoints
from fanfold.attempt.holding import SetupError
from fanfold.core.errors import UsageError
from fanfold.core.settings import Settings
from fanfold.core.waiting import in_thread

SETUP_FOR_LOCK_FILE = {
    "uv.lock": "uv sync",
    "poetry.lock": "poetry install",
    "Pipfile.lock": "pipenv sync --dev",
    "package-lock.json": "npm ci",
    "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
    "yarn.lock": "yarn install",
    "bun.lock": "bun install",
    "Gemfile.lock": "bundle install",
    "composer.lock": "composer install",
    "mix.lock": "mix deps.get",
}


@dataclass(frozen=True, slots=True)
class Trial:
    checker: TreeChecker
    base: str
    settings: Settings
    announce: Callable[[str], None]
    notify: Callable[[str], None]

    async def run(self, check: str | None) -> str | None:
        """Returns the check's output, if it passed. Raises `UsageError` to refuse the run."""
        setup = self.settings.setup
        if setup and self.settings.isolation not in ("container", "vm") and (danger := repoints(setup)):
            raise UsageError("setup_refused", danger)
        if steps := [name for name, command in (("setup", setup), ("check", check)) if command]:
            self.announce(f"trying the {' and '.join(steps)} on the base…")
        try:
            if warning := await self.checker.try_out(self.base):
                self.notify(warning)
        except SetupError as error:
            raise UsageError("setup_failed", _refusal("setup", error.ran)) from None
        outputs: list[str] = []
        failed = await self.checker.check(
            self.base,
            [check] if check else [],
            lambda _, output: outputs.append(output),
            retry=not self.settings.expect_failing,
        )
        if failed and self.settings.expect_failing:
            self.announce(f"the base fails, as expected: {failed.describe(200).splitlines()[0]}")
        elif failed:
            raise UsageError("base_check_failed", f"{_refusal('check', failed)}\n\n{await self._advice()}")
        return outputs[-1] if outputs and not failed else None

    async def _advice(self) -> str:
        names = await in_thread(self.checker.trees.repo.files_in, self.base)
        advice = "It ran in a fresh tree, which holds only what is committed or named in .worktreeinclude."
        lock = next((name for name in SETUP_FOR_LOCK_FILE if name in names), None)
        if lock and not self.settings.setup:
            advice += f' There is a {lock}, so try: --setup "{SETUP_FOR_LOCK_FILE[lock]}"'
        elif not self.settings.setup:
            advice += " To install or build something first: --setup CMD"
        return f"{advice}\nIf the tasks are meant to make it pass: --expect-failing"


def _refusal(what: str, ran: Ran) -> str:
    return f"The {what} fails on the base, so no agent was started.\n{ran.describe(4_000)}"
