"""Judging an agent's work by the evidence: secrets, its answer, its diff, checks, a review, and the merge."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from fanfold.core.cancellation import in_thread
from fanfold.core.codes import Code
from fanfold.core.events import Checked, Flagged, Judged, Noticed, Progressed, Snapshotted
from fanfold.core.ownership import strays
from fanfold.core.text import listing, one_line
from fanfold.core.values import CheckResult, Reason
from fanfold.executor.commands import CommandResult
from fanfold.fleet import approval, word
from fanfold.fleet.agent import Agent
from fanfold.fleet.briefing import prompt
from fanfold.fleet.coordinator import Coordinator
from fanfold.fleet.review import review
from fanfold.fold import change_flags
from fanfold.fold.queue import Change, Conflict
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

    async def discard_botched_repair(self) -> None:
        """Go back to before a repair that left a conflict open or dropped the whole change."""
        agent, run, whole = self._state, self._run, self._state.whole_work
        repairing = agent.attempt and agent.attempt.feedback
        if not (run.trees and repairing and agent.work and whole) or agent.work is whole:
            return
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
        repo, checks = self._run.repo, [*self._run.state.combined_check, *self._checks]
        self._flag(await in_thread(change_flags.large_files, repo, written))
        self._flag(await in_thread(change_flags.case_collisions, repo, work.commit, written))
        if change_flags.concerns((file.path for file in work.files), checks):
            for flag in await in_thread(change_flags.flags, repo, str(work.start), work.commit, checks):
                self._flag(flag)

    def _flag(self, flag: Reason | None) -> None:
        if flag and flag not in self._state.flags:
            self._run.emit(Flagged(self._state.id, flag))

    async def _check(self) -> CommandResult | None:
        agent = self._state
        # With no change the run's check is known to pass. The task's own check may be what it was to fix.
        checks = self._checks if agent.commit else [check for check in [self._spec.task.check] if check]
        if not checks:
            return None
        self._run.emit(Progressed(agent.id, "checking", " && ".join(checks)[:200]))
        assert agent.attempt
        return await self._checker.check(str(agent.commit or agent.attempt.start), checks, self._note_check)

    def _note_check(self, result: CheckResult, output: str) -> None:
        earlier = self._state.checks
        if not result.exit_code and any(e.exit_code and replace(e, exit_code=0) == result for e in earlier):
            command = one_line(result.command, 60)
            self._flag(Reason(Code.FLAKY_CHECK, f"passed `{command}`, which is flaky, at a second try"))
        if result not in earlier:
            self._run.emit(Checked(self._state.id, result))
            tree = (result.tree or "-")[:7]
            heading = f"\n── check `{result.command}` on tree {tree}: exit {result.exit_code} ──\n"
            self._run.log(self._state.id, heading + output)

    async def _review(self) -> Judged | None:
        """None if the change may go on."""
        agent, settings = self._state, self._run.settings
        if self._spec.duty or not (settings.review or (settings.gate and approval.is_deep(agent))):
            return None
        if isinstance(found := await review(self._coordinator, self._agent), Judged):
            return found
        if found.approved:
            return None
        findings = found.findings or ("It gave no reason.",)
        reason = Reason(Code.REVIEW, f"its reviewer does not approve: {' '.join(findings)}"[:_FOR_RECEIPT])
        return Judged(agent.id, "done", reason, "rejected", prompt("reviewed", findings))

    async def _land(self, written: list[Difference]) -> Judged:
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
            urgent=bool(self._agent.dependants),
            on_result=self._note_check,
            on_turn=say,
        )
        refusal = await run.queue.land(change)
        if isinstance(refusal, Conflict):
            files = listing(refusal.files, 20)
            reason = Reason(Code.CONFLICT, f"{agent.name} conflicts with landed work in {files}")
            return Judged(
                agent.id, "done", reason, "conflict", prompt("conflict", refusal.files), onto_tip=True
            )
        if refusal is not None:
            reason = Reason(Code.REJECTED, f"combined check failed: {refusal.describe(_FOR_RECEIPT)}")
            feedback = prompt("rejected", failure=refusal.describe(_FOR_AGENT))
            return Judged(agent.id, "done", reason, "rejected", feedback, onto_tip=True)
        # Another task may have landed the other spelling of a name meanwhile.
        self._flag(await in_thread(change_flags.case_collisions, run.repo, str(run.state.tip), written))
        if outside := strays(self._spec.task.owns, (change.path for change in agent.files)):
            run.emit(Noticed(f"{agent.name} changed {listing(outside)}, which it does not own.", agent.id))
        return Judged(agent.id, "done", merge="merged")
