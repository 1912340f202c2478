"""`Checker`: whether a commit passes its checks, with failures that may be flaky run again."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace

from fanfold.core.events import Tested
from fanfold.core.protocols import Place
from fanfold.core.regressions import new_failures
from fanfold.core.results import Results
from fanfold.core.secrets import Redactor
from fanfold.core.text import one_line
from fanfold.core.values import CheckResult
from fanfold.executor.check_history import CheckHistory, Sample, conclusion
from fanfold.executor.commands import TIMED_OUT, CommandResult, run_command

OnResult = Callable[[CheckResult, str], None]
"""Called with each check's result and output."""

_PROBES = 3
_PROBE_SECONDS = 60
"""A slow check is tried only once on the tip for each failure."""
_NAMED = 10


@dataclass(frozen=True, slots=True)
class Reference:
    """A commit to compare with: the base, or a tip."""

    commit: str | None = None
    tolerated: Mapping[str, Results | None] = field(default_factory=dict)
    """Each check that holds on `commit`, with its results there if their failures are tolerated."""


def failure_in(ran: CommandResult, tolerated: Results | None = None) -> CommandResult | None:
    """`ran`, if it counts as a failure. Of its results, only the failures that are not `tolerated` stay."""
    results = ran.results
    if not ran.exit_code:
        return None
    if not (tolerated and results and results.complete and results.failures) or ran.exit_code == TIMED_OUT:
        return ran
    new = {result.id: result for result in new_failures(tolerated, results)}
    return replace(ran, results=Results(new)) if new else None


def summary_of(ran: CommandResult, tree: str | None) -> CheckResult:
    if not ran.results:
        return CheckResult(ran.command, ran.exit_code, tree)
    failures = ran.results.failures
    passed = sum(each.status == "passed" and each.kind == "test" for each in ran.results.by_id.values())
    failing = tuple(one_line(each.id) for each in failures[:_NAMED])
    return CheckResult(ran.command, ran.exit_code, tree, failing=failing, passed=passed, failed=len(failures))


def tested_event(commit: str, ran: CommandResult) -> Tested:
    results, summary = ran.results, summary_of(ran, None)
    # A failure that no result accounts for could hide any other.
    usable = bool(results and results.complete and (results.failures or not ran.exit_code))
    return Tested(
        commit, ran.exit_code, usable and ran.exit_code != TIMED_OUT, summary.failed or 0, summary.failing
    )


def failure_names(failed: CommandResult | None) -> frozenset[str]:
    """With no single results, a failure is known by the line that describes it."""
    if not failed:
        return frozenset()
    if failed.results and (failures := failed.results.failures):
        return frozenset(each.id for each in failures)
    return frozenset([re.sub(r"\b\d[\d.]*", "N", failed.describe(200).partition("\n")[0])])


class Checker(ABC):
    checking_seconds: float = 0

    def __init__(self, history: CheckHistory) -> None:
        self.history = history

    @abstractmethod
    async def run(self, commit: str, command: str) -> CommandResult:
        """Run `command` once, on exactly `commit`. If the setup fails, that is the result."""

    @abstractmethod
    async def tree_of(self, commit: str) -> str | None: ...

    async def result(self, commit: str, command: str) -> CommandResult:
        """How `command` goes on `commit`, pass or fail. It runs only if that is not known."""
        tree = await self.tree_of(commit)
        if not (ran := self.history.kept(command, tree)):
            async with self.history.turn(alone=True):
                ran = await self.run(commit, command)
            self.history.keep(command, tree, ran)
        return ran

    async def try_base(self, commit: str, command: str, *, retry: bool) -> CommandResult:
        """No change is at stake, so one pass will do, and a failure before it shows a flaky test."""
        tree = await self.tree_of(commit)
        samples = self.history.samples(command, tree)
        ran, failed = await self._sample(commit, command, None, samples)
        if retry and failed and failed.exit_code != TIMED_OUT:
            ran, failed = await self._sample(commit, command, None, samples)
        if failed:
            samples.clear()  # These failures may be tolerated, and are no sign of flakiness.
        else:
            self.history.vouch(command, tree)
            self.history.note_pass(command, samples)
            self.history.keep(command, tree, ran)
        return ran

    async def reference(
        self, commit: str, commands: Sequence[str], tolerated: str | None = None
    ) -> Reference:
        """`commands` hold on `commit`. `tolerated` is the one of them, if any, that may have failures."""
        held: dict[str, Results | None] = dict.fromkeys(commands)
        if tolerated in held:
            held[str(tolerated)] = (await self.result(commit, str(tolerated))).results
        return Reference(commit, held)

    async def check(
        self,
        commit: str,
        commands: Sequence[str],
        on_result: OnResult = lambda *_: None,
        *,
        against: Reference = Reference(),
        retry: bool = True,
        passes: int = 1,
    ) -> CommandResult | None:
        """The first of `commands` that fails on `commit` (twice, with `retry`) before `passes` passes."""
        for command in dict.fromkeys(commands):
            if failed := await self._settle(commit, command, on_result, against, retry, passes):
                return failed
        return None

    async def _settle(
        self, commit: str, command: str, on_result: OnResult, against: Reference, retry: bool, passes: int
    ) -> CommandResult | None:
        history, tree, tolerated = self.history, await self.tree_of(commit), against.tolerated.get(command)
        samples = history.samples(command, tree)
        if against.commit and command in against.tolerated:
            history.vouch(command, await self.tree_of(against.commit))
        known = history.kept(command, tree)
        if known and not failure_in(known, tolerated):
            so_far = samples or [Sample()]
            if conclusion(so_far, history.held(command, so_far), passes) == "passed":
                on_result(summary_of(known, tree), "")
                return None
        while True:
            ran, failed = await self._sample(commit, command, tolerated, samples)
            on_result(summary_of(ran, tree), ran.output)
            held = history.held(command, samples)
            concluded = conclusion(samples, held, passes)
            if not failed:
                history.keep(command, tree, replace(ran, output=ran.output if ran.exit_code else ""))
                if concluded:
                    history.note_pass(command, samples)
                    return None
                continue
            if failed.exit_code == TIMED_OUT or (not retry and held and held[-1] is samples[-1]):
                return failed
            if concluded and not await self._is_flaky_on(against, command, samples):
                return failed

    async def _sample(
        self, commit: str, command: str, tolerated: Results | None, samples: list[Sample], alone: bool = False
    ) -> tuple[CommandResult, CommandResult | None]:
        """Run the check once. After a failure it runs alone, which tells a clash from a fault."""
        async with self.history.turn(alone=alone or any(each.failing for each in samples)) as turn:
            ran = await self.run(commit, command)
        failed = failure_in(ran, tolerated)
        self.history.passes[command] += not failed
        samples.append(Sample(failure_names(failed), turn.beside, bool(ran.results and ran.results.failures)))
        return ran, failed

    async def _is_flaky_on(self, against: Reference, command: str, samples: Sequence[Sample]) -> bool:
        """Run the check on the reference, to see whether the failures in `samples` also happen there."""
        history = self.history
        if not (against.commit and command in against.tolerated and history.held(command, samples)[1:]):
            return False
        tree, began = await self.tree_of(against.commit), time.monotonic()
        there, comes_and_goes = history.samples(command, tree), not all(each.failing for each in samples)
        if history.is_steady(command) and not comes_and_goes:
            return False
        # Each run there tries every test, so a few will do for the whole run, unless a failure keeps coming.
        names = samples[-1].failing
        most = 3 * _PROBES if names <= history.blamed[command] else _PROBES
        history.blamed[command] |= names
        for _ in range(_PROBES if comes_and_goes else min(most - history.probes[command], _PROBES)):
            history.probes[command] += 1
            await self._sample(against.commit, command, against.tolerated[command], there, alone=True)
            history.vouch(command, tree)
            if len(history.held(command, samples)) < 2:
                return True
            if time.monotonic() - began > _PROBE_SECONDS:
                break
        return False


class FolderChecker(Checker):
    """Outside a repository, a read-only task's check runs on the folder as it is."""

    def __init__(
        self, place: Callable[[], AbstractAsyncContextManager[Place]], timeout: float, redact: Redactor
    ) -> None:
        super().__init__(CheckHistory())
        self._place = place
        self._timeout = timeout
        self._redact = redact

    async def run(self, commit: str, command: str) -> CommandResult:
        async with self._place() as place:
            return await run_command(place, command, self._timeout, self._redact)

    async def tree_of(self, commit: str) -> None:
        return None
