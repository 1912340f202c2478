"""Judging an agent's work by the evidence: secrets, its answer, its diff, checks, a review, and the merge."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from fanfold.core.cancellation import in_thread
from fanfold.core.codes import Code
from fanfold.core.events import Checked, Excused, Flagged, Judged, Noticed, Progressed, Snapshotted
from fanfold.core.ownership import strays
from fanfold.core.regressions import NONE, fails
from fanfold.core.results import Results
from fanfold.core.text import listing, one_line
from fanfold.core.values import CheckResult, Reason, Review
from fanfold.executor.check_history import PASSES_AFTER_FAILURE
from fanfold.executor.checks import Reference
from fanfold.executor.commands import CommandResult
from fanfold.fleet import approval, word
from fanfold.fleet.agent import Agent
from fanfold.fleet.briefing import prompt
from fanfold.fleet.coordinator import Coordinator
from fanfold.fleet.review import needs_review, review, second_opinion
from fanfold.fold import change_flags
from fanfold.fold.batch import Change
from fanfold.fold.found_tests import PutBack
from fanfold.fold.lost_tests import Doubt
from fanfold.fold.queue import Conflict, MendsNothing, Refusal
from fanfold.trees.git import shown
from fanfold.trees.leaks import Scanner
from fanfold.trees.repository import Difference

_FOR_RECEIPT = 2_000
_FOR_AGENT = 8_000


class Landing:
    def __init__(self, coordinator: Coordinator, agent: Agent, checks: Sequence[str]) -> None:
        """`checks` are those that the agent's change must pass on its own."""
        self._coordinator = coordinator
        self._agent = agent
        self._checks = checks
        self._run = agent.run
        self._state = agent.state
        self._spec = agent.spec
        self._checker = agent.workspace.checker
        self._failed_earlier = {check.tree for check in agent.state.checks if check.exit_code}
        """The trees that failed before a resume."""
        self._unsteady = False
        """A check has both failed and passed on one tree of the agent's."""

    async def verdict(self) -> Judged:
        """Check the agent's work and land it. Doing so twice is harmless, so a resume simply does."""
        agent = self._state
        await self.discard_botched_repair()
        written = await self._written(agent.work)
        fault = await self._secrets(agent.work, written) or word.verdict(
            agent, is_turn=bool(self._agent.turn)
        )
        if fault := fault or self._objection() or await self._markers():
            return fault
        if cured := await self.cured():
            return cured
        await self._flag_change(written)
        lands = bool(agent.commit and self._spec.task.land and not agent.parent)
        with self._run.queue.expecting() if lands else nullcontext():
            failed = await self._check()
        if failed:
            reason = Reason(Code.CHECK_FAILED, f"check failed: {failed.describe(_FOR_RECEIPT)}")
            feedback = prompt("check_failed", failure=failed.describe(_FOR_AGENT))
            return Judged(agent.id, "failed", reason, feedback=None if self._spec.read_only else feedback)
        if not lands:  # A child's parent collects its change.
            return Judged(agent.id, "done" if self._spec.read_only or agent.commit else "unchanged")
        if blocked := approval.before_landing(self._run, self._spec, agent):
            return Judged(agent.id, "blocked", blocked)
        return await self._review() or await self._land(written)

    async def cured(self) -> Judged | None:
        """The verdict on a task that was to mend failures, if others have mended them all."""
        run, wanted = self._run, self._spec.mends
        if not (wanted and run.state.tolerates_failures):
            return None
        ran = await self._checker.result(str(run.state.tip), str(run.settings.check))
        if any(fails(ran.results or NONE, each) for each in wanted):
            return None
        return Judged(self._state.id, "unchanged")

    async def discard_botched_repair(self) -> None:
        """Go back to before a repair that left a conflict open or dropped the whole change."""
        agent, run, whole = self._state, self._run, self._state.whole_work
        repairing = agent.attempt and agent.attempt.feedback
        if not (run.trees and repairing and agent.work and whole) or agent.work is whole:
            return
        if not agent.commit and agent.word and (agent.word.withholds or agent.word.kind == "unneeded"):
            return  # It has withdrawn its change on purpose.
        if await self._secrets(whole, await self._written(whole)):
            return  # Never restore a commit that holds a secret.
        await in_thread(run.repo.pin, {run.refs.task(agent.name): whole.commit})
        run.emit(replace(whole, at=time.time()))

    async def _written(self, work: Snapshotted | None) -> list[Difference]:
        """The files that `work` adds or edits."""
        if not (self._run.trees and work and work.commit):
            return []
        differences = await in_thread(self._run.repo.differences, str(work.start), work.commit)
        return [item for item in differences if item.new]

    async def _secrets(self, work: Snapshotted | None, written: list[Difference]) -> Judged | None:
        """A child's change is scanned too, since it would otherwise become its parent's."""
        if not (self._run.trees and work and work.commit):
            return None
        scanner = Scanner(self._run.repo, str(work.start), self._run.redact)
        if not (leaks := await in_thread(scanner.in_change, work.commit, written)):
            return None
        lines = [one_line(self._run.redact(f"{leak.secret} in {leak.path}"), 300) for leak in leaks[:50]]
        reason = Reason(Code.SECRET, f"its change holds a secret: {listing(lines, 10)}")
        return Judged(self._state.id, "failed", reason, feedback=prompt("secret", lines))

    def _objection(self) -> Judged | None:
        if not (objection := self._state.answer and self._state.answer.objection):
            return None
        if objection.code == Code.HOOK:
            fault, feedback = "a stop hook objects", prompt("objection", why=objection.message)
        else:
            fault, feedback = "its answer does not fit the schema", prompt("misfit", faults=objection.message)
        reason = Reason(objection.code, f"{fault}: {objection.message}")
        return Judged(self._state.id, "failed", reason, feedback=feedback)

    async def _markers(self) -> Judged | None:
        agent = self._state
        if not (self._run.trees and agent.commit) or agent.parent:
            return None
        if not (marked := await in_thread(self._run.repo.stray_markers, agent.commit)):
            return None
        why = f"leaves conflict markers in {listing(marked, 20)}. If they are meant to be there, give "
        reason = Reason(Code.MARKERS, f"{why}the file a conflict-marker-size in your .gitattributes")
        return Judged(agent.id, "failed", reason, feedback=prompt("markers", marked))

    async def _flag_change(self, written: list[Difference]) -> None:
        work = self._state.work
        if not (self._run.trees and work and work.commit) or self._state.parent:
            return
        repo = self._run.repo
        self._flag(await in_thread(change_flags.large_files, repo, written))
        self._flag(await in_thread(change_flags.case_collisions, repo, work.commit, written))

    def _flag_put_back(self, put: PutBack) -> None:
        """`put` is for the change's whole batch."""
        own = {file.path for file in self._state.files}
        settings, deleted = (
            [path for path in map(shown, paths) if path in own] for paths in (put.settings, put.deleted)
        )
        if settings:
            self._flag(Reason(Code.EDITS_CHECK, f"edits {listing(settings)}, which the check runs"))
        if deleted and not self._run.state.combined_check and not self._spec.task.check:
            self._flag(Reason(Code.WEAKENS_TESTS, f"deletes {listing(deleted)}"))

    def _flag(self, flag: Reason | None) -> None:
        if flag and flag not in self._state.flags:
            self._run.emit(Flagged(self._state.id, flag))

    async def _check(self) -> CommandResult | None:
        agent = self._state
        # With no change the run's check is known to pass. The task's own check may be what it was to fix.
        checks = self._checks if agent.commit else [check for check in [self._spec.task.check] if check]
        if not checks:
            self._unsteady |= bool(self._failed_earlier)
            return None
        self._run.emit(Progressed(agent.id, "checking", " && ".join(checks)[:200]))
        assert agent.attempt
        start = str(agent.work.start if agent.work else agent.attempt.start)
        commit = agent.commit or start
        self._unsteady |= (
            bool(self._failed_earlier) and await self._checker.tree_of(commit) in self._failed_earlier
        )
        against = Reference(start, {check: None for check in checks if check != self._spec.task.check})
        passes = PASSES_AFTER_FAILURE if self._unsteady else 1
        failed = await self._checker.check(commit, checks, self._note_check, against=against, passes=passes)
        self._note_flaky(passed=not failed)
        return failed

    def _note_flaky(self, *, passed: bool) -> None:
        runs = self._state.checks
        failed = {(run.command, run.tree): run for run in runs if run.exit_code}
        for failure in (failed.get((run.command, run.tree)) for run in runs if not run.exit_code):
            if failure and not passed:
                self._unsteady = True
            elif failure and not self._checker.history.clashing[failure.command]:
                names = f" ({listing(failure.failing)})" if failure.failing else ""
                why = f"failed `{one_line(failure.command, 60)}`{names}, which is flaky, and then passed it"
                self._flag(Reason(Code.FLAKY_CHECK, why))

    def _note_check(self, result: CheckResult, output: str) -> None:
        earlier = self._state.checks
        if result not in earlier:
            self._run.emit(Checked(self._state.id, result))
            tree = (result.tree or "-")[:7]
            heading = f"\n── check `{result.command}` on tree {tree}: exit {result.exit_code} ──\n"
            self._run.log(self._state.id, heading + output)

    async def _review(self) -> Judged | None:
        """None if the change may go on."""
        if not needs_review(self._agent):
            return None
        if isinstance(found := await review(self._coordinator, self._agent), Judged):
            return found
        return None if found.approved else self._refused(found)

    def _refused(self, review: Review, what: str = "") -> Judged:
        findings = review.findings or ("It gave no reason.",)
        why = f"{what}its reviewer does not approve: {' '.join(findings)}"[:_FOR_RECEIPT]
        return Judged(
            self._state.id, "done", Reason(Code.REVIEW, why), "rejected", prompt("reviewed", findings)
        )

    async def _second_opinion(self, doubt: Doubt) -> Judged | None:
        """None if a reviewer accepts what the change does to the tests."""
        run, agent = self._run, self._state
        self._flag(Reason(Code.WEAKENS_TESTS, one_line(doubt.summary, 600)))
        what = f"The change {doubt.summary}\n{doubt.details}".strip()
        run.log(agent.id, f"\n── {what}\n")
        found = await second_opinion(self._coordinator, self._agent, what, doubt.paths)
        if isinstance(found, Review):
            if not found.approved:
                return self._refused(found, f"it {doubt.summary}, and ")
            run.emit(Excused(agent.id))
            return None
        if found and found.status == "paused":
            return found
        lacking = (
            one_line(found.reason.message, 300) if found and found.reason else "there is no model to ask"
        )
        why = f"it {doubt.summary}. That needs a second opinion, and {lacking}. It waits for your approval"
        return Judged(agent.id, "blocked", Reason(Code.NEEDS_APPROVAL, why))

    async def _queue(self) -> Refusal | None:
        run, agent = self._run, self._state
        assert agent.commit

        def say(doing: str) -> None:
            run.emit(Progressed(agent.id, "landing", doing))

        say("in the merge queue")
        change = Change(
            agent=agent.id,
            commit=agent.commit,
            message=self._agent.commit_message,
            check=self._spec.task.check,
            checker=self._checker,
            edits_tests=self._spec.edits_tests,
            excused=agent.excused == agent.commit,
            must_mend=bool(self._spec.mends),
            suspect=self._unsteady,
            urgent=bool(self._agent.dependants),
            on_result=self._note_check,
            on_turn=say,
            on_put_back=self._flag_put_back,
        )
        refusal = await run.queue.land(change)
        self._note_flaky(passed=not isinstance(refusal, CommandResult))
        return refusal

    def _turned_away(self, refusal: Conflict | CommandResult | MendsNothing) -> Judged:
        agent = self._state
        if isinstance(refusal, Conflict):
            reason = Reason(
                Code.CONFLICT, f"{agent.name} conflicts with landed work in {listing(refusal.files, 20)}"
            )
            return Judged(
                agent.id, "done", reason, "conflict", prompt("conflict", refusal.files), onto_tip=True
            )
        if isinstance(refusal, MendsNothing):
            seen = (refusal.ran.results or NONE).by_id
            own = Results({each: seen[each] for each in self._spec.mends if each in seen})
            name, what, failed = "mends_nothing", "it mends nothing", replace(refusal.ran, results=own)
        elif self._run.state.tolerates_failures and refusal.command == self._run.settings.check:
            name, what, failed = "worse", "it adds failures", refusal
        else:
            name, what, failed = "rejected", "combined check failed", refusal
        reason = Reason(Code.REJECTED, f"{what}: {failed.describe(_FOR_RECEIPT)}")
        feedback = prompt(name, failure=failed.describe(_FOR_AGENT))
        return Judged(agent.id, "done", reason, "rejected", feedback, onto_tip=True)

    async def _land(self, written: list[Difference]) -> Judged:
        run, agent = self._run, self._state
        while refusal := await self._queue():
            if cured := await self.cured():
                return cured
            if not isinstance(refusal, Doubt):
                return self._turned_away(refusal)
            if verdict := await self._second_opinion(refusal):
                return verdict
        # Another task may have landed the other spelling of a name meanwhile.
        self._flag(await in_thread(change_flags.case_collisions, run.repo, str(run.state.tip), written))
        if outside := strays(self._spec.task.owns, (change.path for change in agent.files)):
            run.emit(Noticed(f"{agent.name} changed {listing(outside)}, which it does not own.", agent.id))
        return Judged(agent.id, "done", merge="merged")
