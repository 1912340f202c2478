"""A batch of changes stacked on the tip, and the checks of its parts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath

from fanfold.core.cancellation import in_thread
from fanfold.core.refs import Refs
from fanfold.core.state import RunState
from fanfold.core.text import plural
from fanfold.core.values import Branch, CheckResult
from fanfold.executor.check_history import PASSES_AFTER_FAILURE
from fanfold.executor.checks import Checker, OnResult
from fanfold.executor.commands import TIMED_OUT, CommandResult
from fanfold.executor.protocol import Requirements
from fanfold.fold.bisection import Fault
from fanfold.fold.found_tests import PutBack
from fanfold.fold.ladder import Ladder, Merge, Reach
from fanfold.fold.original_tests import OriginalTests, reference_at
from fanfold.trees.repository import Repository

_PATH = re.compile(r"[\w@+./-]++")
_TEST_AFFIX = re.compile(r"^test_?|[._]?(?:test|spec)s?$", re.IGNORECASE)
_MOST_FAILURES_READ = 50


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    agent: str
    start: str
    commit: str
    message: str
    paths: frozenset[str] = frozenset()
    check: str | None = None
    branch: Branch | None = None
    closes: Sequence[str] = ()
    requirements: Requirements = Requirements()  # noqa: RUF009
    """Where its checks run."""
    reach: Reach = "all"
    edits_tests: bool = False
    excused: bool = False
    """What it does to the tests has had a second opinion."""
    must_mend: bool = False
    """It lands only if one of the tip's failures is gone, so it is checked alone."""
    suspect: bool = False
    """Its author's work has been seen to fail now and then, so one pass is not enough."""
    urgent: bool = False
    """Other tasks depend on it, so its batch does not wait for more changes."""
    repair_seconds: float = 0
    """How long others wait for its repair, if it is sent back."""
    on_result: OnResult = lambda *_: None
    on_turn: Callable[[str], None] = lambda _: None
    on_put_back: Callable[[PutBack], None] = lambda _: None
    on_wait: Callable[[], None] = lambda: None
    """Called when it has to wait for other agents' work."""
    on_displaced: Callable[[Sequence[str]], None] = lambda _: None
    """If it replaces a landing, called with the agents whose later landings do not hold on top of it."""

    async def onto(self, top: Merge, ladder: Ladder) -> Merge:
        return await ladder.stack(self.commit, top, self.message, self.reach, self.branch, self.closes)

    def may_join(self, first: "Change") -> bool:
        """Whether it can be in the batch that `first` begins."""
        terms = [(each.requirements, each.edits_tests, each.excused) for each in (self, first)]
        return self is first or (terms[0] == terms[1] and not (self.must_mend or first.must_mend))


async def check_alone(
    checker: Checker, state: RunState, change: Change, seen: CommandResult | None = None
) -> CommandResult | None:
    """Check a change where its author made it. `seen` is a failure of a batch that it was in."""
    later = {agent.id for agent in state.landed_since(change.start)}
    earlier = {landing.check for landing in state.landings if landing.agent not in later}
    held = [*state.checks_of_run, *([seen.command] if seen and seen.command in earlier else [])]
    return await checker.check(
        change.commit,
        [*held, *filter(None, [change.check])],
        change.on_result,
        against=await reference_at(checker, state, change.start, held),
        retry=not (seen and checker.history.is_steady(seen.command)),
        passes=PASSES_AFTER_FAILURE if change.suspect else 1,
    )


class Batch:
    def __init__(
        self,
        repo: Repository,
        state: RunState,
        checker: Checker,
        ladder: Ladder,
        tip: str,
        stacked: Sequence[tuple[Change, Merge]],
        standing: Sequence[str],
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """Each merge is the tip with the batch as far as that change. `standing` hold on the tip."""
        self._repo = repo
        self._state = state
        self._checker = checker
        self._ladder = ladder
        self._changes = [change for change, _ in stacked]
        self._merges = [merge for _, merge in stacked]
        self._standing = standing
        self._on_failure = on_failure
        self._tip = tip
        self._doing = "checking the merge"
        self._unreported: list[tuple[CheckResult, str]] = []
        self.seconds = 0.0
        """How long its latest check took."""

    async def check(self, count: int, *, retry: bool, passes: int = 1) -> Fault | None:
        part = self._changes[:count]
        if failed := await self._run(part, self._merges[:count], retry=retry, passes=passes):
            return failed
        if part[0].excused:
            return None

        def on_put_back(put: PutBack) -> None:
            for change in part:
                change.on_put_back(put)

        tests = OriginalTests(
            repo=self._repo,
            state=self._state,
            checker=self._checker,
            tip=self._tip,
            standing=self._standing,
            edits_tests=part[0].edits_tests,
            on_turn=lambda doing: _say(part, doing),
            on_put_back=on_put_back,
        )
        return await tests.doubt(self._merges[count - 1].commit, self._checks(part))

    async def check_on_tip(self, index: int, seen: CommandResult) -> CommandResult | None:
        change = self._changes[index]
        merge = await change.onto(await self._ladder.at(self._tip), self._ladder)
        if merge.conflicts:
            return None
        await in_thread(self._repo.pin, {Refs(self._state.run).private("tried"): merge.commit})
        failed = await self._run([change], [merge], retry=not self._checker.history.is_steady(seen.command))
        self._report(change)
        return failed

    async def check_alone(self, index: int, seen: CommandResult) -> CommandResult | None:
        change = self._changes[index]
        if await self._checker.tree_of(change.commit) == self._merges[0].tree and self._unreported:
            self._report(change)
            if seen.exit_code == TIMED_OUT:
                return seen
        change.on_turn("checking it alone")
        return await check_alone(self._checker, self._state, change, seen)

    def likeliest(self, seen: CommandResult, among: range) -> int | None:
        """A task's own check points to it, and so does a file that the failure names and few others touch."""
        changes = {index: self._changes[index] for index in among}
        owners = [index for index, change in changes.items() if change.check == seen.command]
        if len(owners) == 1 and seen.command not in self._standing:
            return owners[0]
        failures = seen.results.failures[:_MOST_FAILURES_READ] if seen.results else []
        said = (
            " ".join(f"{each.file or ''} {each.id} {each.message}" for each in failures)
            or seen.output[-2_000:]
        )
        named = {word.strip(".") for word in _PATH.findall(said)}
        names = {word.rpartition("/")[2] for word in named}
        stems = {_TEST_AFFIX.sub("", PurePosixPath(each.file).stem) for each in failures if each.file}
        scores = dict.fromkeys(changes, 0.0)
        for path in {path for change in changes.values() for path in change.paths}:
            file = PurePosixPath(path)
            weight = 4 if path in named else 2 if file.name in names else file.stem in stems
            authors = [index for index, change in changes.items() if path in change.paths] if weight else []
            for index in authors:
                scores[index] += weight / len(authors)
        best = max(scores, key=scores.__getitem__)
        return (
            best
            if scores[best] >= 1 and len([*filter(None, scores.values())]) <= max(len(among) // 2, 2)
            else None
        )

    def _checks(self, part: Sequence[Change]) -> list[str]:
        return list(dict.fromkeys([*self._standing, *(change.check for change in part if change.check)]))

    def _report(self, change: Change) -> None:
        results, self._unreported = self._unreported, []
        for result in results:
            change.on_result(*result)

    async def _run(
        self, part: Sequence[Change], merges: Sequence[Merge], *, retry: bool, passes: int = 1
    ) -> CommandResult | None:
        """A failure is recorded for a change only if no other was checked with it, and once it counts."""
        _say(part, self._doing + (f", with {plural(len(part) - 1, 'other')}" if part[1:] else ""))
        self._doing = "looking for what breaks a batch"
        results: list[tuple[CheckResult, str]] = []
        checker, checks, before = self._checker, self._checks(part), self._checker.checking_seconds
        held = await reference_at(checker, self._state, self._tip, self._standing)
        failed = await checker.check(
            merges[-1].commit,
            checks,
            lambda *result: results.append(result),
            against=held,
            retry=retry,
            passes=passes,
        )
        self.seconds = checker.checking_seconds - before or self.seconds
        for count, merge in enumerate(merges, 1):
            for commit in merge.with_own_tests:
                failed = failed or await checker.check(
                    commit, self._checks(part[:count]), against=held, retry=retry
                )
        if failed:
            self._on_failure()
        self._unreported = results if failed and not (part[1:] or retry) else []
        if not failed or (retry and not part[1:]):
            own = (
                (change, result)
                for change, result in product(part, results)
                if self._is_for(change, result[0])
            )
            for change, result in own:
                change.on_result(*result)
        return failed

    def _is_for(self, change: Change, result: CheckResult) -> bool:
        return result.command == change.check or result.command in self._standing


def _say(part: Sequence[Change], doing: str) -> None:
    for change in part:
        change.on_turn(doing)
