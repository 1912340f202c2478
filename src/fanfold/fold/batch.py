"""A batch of changes stacked on the tip, and the checks of its parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from fanfold.core.cancellation import in_thread
from fanfold.core.refs import Refs
from fanfold.core.regressions import NONE, mended
from fanfold.core.state import RunState
from fanfold.core.text import listing, plural
from fanfold.core.values import CheckResult
from fanfold.executor.checks import Checker, OnResult, Reference
from fanfold.executor.commands import CommandResult
from fanfold.fold.bisection import Fault
from fanfold.fold.found_tests import Programs, PutBack, put_back
from fanfold.fold.lost_tests import Doubt, Evidence, doubts_in, joined, naming
from fanfold.fold.suppressions import suppressed
from fanfold.results.scripts import names_a_runner
from fanfold.trees.git import shown
from fanfold.trees.repository import Repository


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    agent: str
    commit: str
    message: str
    check: str | None
    checker: Checker
    """The author's checker, which may also run combined checks."""
    edits_tests: bool = False
    excused: bool = False
    """What it does to the tests has had a second opinion."""
    must_mend: bool = False
    """It lands only if one of the tip's failures is gone, so it is checked alone."""
    suspect: bool = False
    """Its author's work has been seen to fail now and then, so one pass is not enough."""
    urgent: bool = False
    """Other tasks depend on it, so its batch does not wait for more changes."""
    on_result: OnResult = lambda *_: None
    on_turn: Callable[[str], None] = lambda _: None
    on_put_back: Callable[[PutBack], None] = lambda _: None

    def may_join(self, first: "Change") -> bool:
        """Whether it can be in the batch that `first` begins."""
        terms = [(each.checker.kind, each.edits_tests, each.excused) for each in (self, first)]
        return self is first or (terms[0] == terms[1] and not (self.must_mend or first.must_mend))


async def reference_at(checker: Checker, state: RunState, commit: str, checks: Sequence[str]) -> Reference:
    """What a tree that is built on `commit` is compared with. `checks` hold there, as far as the run asks."""
    tolerated = state.opened.settings.get("check") if state.tolerates_failures else None
    return await checker.reference(commit, checks, tolerated)


class Batch:
    def __init__(
        self, repo: Repository, state: RunState, changes: Sequence[Change], stacked: Sequence[str]
    ) -> None:
        """`stacked` has a commit for each change: the tip, with the batch up to and including that change."""
        self._repo = repo
        self._state = state
        self._changes = changes
        self._stacked = stacked
        self._tip = str(state.tip)
        self._checker = changes[0].checker
        self._standing = [check for check in state.combined_check if check != state.deferred_check]
        self._doing = "checking the merge"
        self.has_failed = False
        self.seconds = 0.0
        """How long its latest check took."""

    async def check(self, count: int, *, retry: bool, passes: int = 1) -> Fault | None:
        part, commit = self._changes[:count], self._stacked[count - 1]
        failed = await self._run(part, commit, retry=retry, passes=passes)
        return failed or await self._doubt(part, commit)

    async def check_alone(self, index: int) -> CommandResult | None:
        change = self._changes[index]
        graft = await in_thread(self._repo.graft, change.commit, self._tip, change.message)
        return None if graft.conflicts else await self._run([change], await self._pinned(graft.commit))

    def _checks(self, part: Sequence[Change]) -> list[str]:
        return list(dict.fromkeys(self._standing + [change.check for change in part if change.check]))

    async def _reference(self) -> Reference:
        return await reference_at(self._checker, self._state, self._tip, self._standing)

    async def _pinned(self, commit: str) -> str:
        await in_thread(self._repo.pin, {Refs(self._state.run).private("tried"): commit})
        return commit

    async def _run(
        self, part: Sequence[Change], commit: str, *, retry: bool = True, passes: int = 1
    ) -> CommandResult | None:
        """A failure is recorded for a change only if it was checked alone."""
        for change in part:
            others = f", with {plural(len(part) - 1, 'other')}" if part[1:] else ""
            change.on_turn(self._doing + others)
        self._doing = "looking for what breaks a batch"
        results: list[tuple[CheckResult, str]] = []
        checker, before = self._checker, self._checker.checking_seconds
        failed = await checker.check(
            commit,
            self._checks(part),
            lambda *result: results.append(result),
            against=await self._reference(),
            retry=retry,
            passes=passes,
        )
        self.seconds = checker.checking_seconds - before or self.seconds
        self.has_failed |= bool(failed)
        if not failed or len(part) == 1:
            for change, result in product(part, results):
                change.on_result(*result)
        return failed

    async def _doubt(self, part: Sequence[Change], commit: str) -> Doubt | None:
        """Whether the tests that the tip has still run and pass on `commit`, as the tip has them."""
        if part[0].excused:
            return None
        checker, deferred, keeps = self._checker, self._state.deferred_check, part[0].edits_tests
        after = {check: await checker.result(commit, check) for check in self._checks(part)}
        put = await self._put_back(commit, after, [*after, *filter(None, [deferred])], keeps)
        if deferred and (put.commit or put.programs):
            ran = await checker.result(commit, deferred)
            after |= {} if ran.exit_code else {deferred: ran}
        doubts = await self._doubts_with(put, part, commit, after)
        for check, ran in after.items() if put.programs else ():
            # Only a check that fails on the tip can need an edit to the program that decides it.
            held = check in self._standing and not self._state.still_failing
            more = await self._put_back(
                commit, {check: ran}, [check], keeps, "deciding" if held else "checking"
            )
            if set(more.settings) - set(put.settings):
                doubts += await self._doubts_with(more, part, commit, {check: ran})
        return joined(doubts)

    async def _doubts_with(
        self, put: PutBack, part: Sequence[Change], commit: str, after: dict[str, CommandResult]
    ) -> list[Doubt]:
        checker, keeps, doubts = self._checker, part[0].edits_tests, list[Doubt]()
        for change in part:
            change.on_put_back(put)
        for check, ran in after.items():
            evidence = Evidence(
                before=await self._before(check, ran, put),
                after=ran,
                as_found=await self._as_found(check, put, part),
                may_edit=await self._edited(commit) if keeps and ran.results else (),
                edits_tests=keeps and bool(put.tests),
                flaky=checker.history.flaky[check],
            )
            found = (
                await in_thread(doubts_in, evidence) if ran.results or put.commit or evidence.before else []
            )
            if not (found or ran.results or keeps) and put.deleted:
                found = [Doubt(f"deletes {listing([shown(path) for path in put.deleted])}")]
            doubts += [replace(doubt, paths=(*put.tests, *put.settings)) for doubt in found]
            if evidence.before and evidence.before.exit_code:
                doubts += await in_thread(self._suppressions, commit, evidence.before, ran)
        return doubts

    def _suppressions(self, commit: str, before: CommandResult, after: CommandResult) -> list[Doubt]:
        gone = [r for r in mended(before.results or NONE, after.results or NONE) if r.kind == "finding"]
        if not (hidden := gone and suppressed(self._repo, self._tip, commit, gone)):
            return []
        doubt = naming(f"may suppress {plural(len(hidden), 'finding')} and not mend them", hidden)
        return [replace(doubt, paths=tuple(str(each.file) for each in hidden))]

    async def _put_back(
        self,
        commit: str,
        after: dict[str, CommandResult],
        checks: Sequence[str],
        keeps: bool,
        programs: Programs | None = None,
    ) -> PutBack:
        def find() -> PutBack:
            results = (
                result for ran in after.values() if ran.results for result in ran.results.by_id.values()
            )
            files = {result.file for result in results if result.kind == "test" and result.file}
            return put_back(
                self._repo, self._tip, commit, checks, test_files=files, keep_tests=keeps, programs=programs
            )

        put = await in_thread(find)
        if put.commit and checks:
            await self._pinned(put.commit)
        return put

    async def _edited(self, commit: str) -> set[str]:
        """Source files count, since they may hold tests such as doctests."""
        return {item.path for item in await in_thread(self._repo.differences, self._tip, commit) if item.old}

    async def _before(self, check: str, ran: CommandResult, put: PutBack) -> CommandResult | None:
        """How `check` goes on the tip. If that is not known, it runs only where it could show a loss."""
        checker, state = self._checker, self._state
        if known := checker.history.kept(check, await checker.tree_of(self._tip)):
            return known if known.results else None
        if check == state.opened.settings.get("check"):
            base = state.tested.get(state.opened.base)
            matters = bool(ran.results or (base and base.has_results))
        elif ran.results:
            skips = any(result.status == "skipped" for result in ran.results.by_id.values())
            matters = bool(skips or put.tests or put.settings or ran.results.failures)
        else:
            matters = names_a_runner(check)
        return await checker.result(self._tip, check) if matters else None

    async def _as_found(self, check: str, put: PutBack, part: Sequence[Change]) -> CommandResult | None:
        if not put.commit:
            return None
        for change in part:
            change.on_turn("checking it with the original tests")
        failed = await self._checker.check(put.commit, [check], against=await self._reference())
        if not failed:
            return await self._checker.result(put.commit, check)
        # A task's own check may name a test that the task adds, and which is now gone.
        names_none = failed.results and not any(
            each.file or each.kind == "test" for each in failed.results.failures
        )
        return None if names_none and check not in self._standing else failed
