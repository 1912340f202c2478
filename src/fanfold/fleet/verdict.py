"""Judging an agent's answer by the evidence: its diff, its checks, and whether it lands."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from time import time

from fanfold.core.cancellation import in_thread
from fanfold.core.events import Checked, Ended, Flagged, Noticed, Progressed, Snapshotted
from fanfold.core.ownership import strays
from fanfold.core.refs import Refs
from fanfold.core.text import listing, one_line
from fanfold.core.values import CheckResult, Reason
from fanfold.executor.checks import Ran
from fanfold.fleet import gating
from fanfold.fleet.attempts import Attempts, Step
from fanfold.fleet.briefing import prompt
from fanfold.fleet.review import review
from fanfold.fold import change_flags
from fanfold.fold.queue import Change, Conflict
from fanfold.trees.leaks import Scanner
from fanfold.trees.repository import Difference

_FOR_RECEIPT = 2_000
_FOR_AGENT = 8_000


@dataclass(frozen=True, slots=True)
class Verdict:
    end: Ended
    """How the agent ends if it does nothing more."""
    repair: Step | None = None


def _sent_back(agent: str, objection: Reason) -> Verdict:
    if objection.code == "hook":
        fault, feedback = "a stop hook objects", prompt("objection", why=objection.message)
    else:
        fault, feedback = "its answer does not fit the schema", prompt("misfit", faults=objection.message)
    end = Ended(agent, "failed", Reason(objection.code, f"{fault}: {objection.message}"))
    return Verdict(end, Step(keep_work=True, feedback=feedback))


class Judge:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._run = attempts.agent.run
        self._agent = attempts.agent.state
        self._spec = attempts.agent.spec
        self._trees = self._run.trees
        self._checker = attempts.agent.workspace.checker

    async def verdict(self) -> Verdict:
        """Check the agent's work and land it. Doing so twice is harmless, so a resume simply does."""
        agent = self._agent
        await self.discard_botched_repair()
        written = await self._written(agent.work)
        if leaked := await self._secrets(agent.work, written):
            return leaked
        if objection := agent.answer and agent.answer.objection:
            return _sent_back(agent.id, objection)
        if marked := await self._scrutinise(written):
            return marked
        lands = bool(agent.commit and self._spec.task.land and not agent.parent)
        with self._run.queue.expecting() if lands else nullcontext():
            failed = await self._check()
        if failed:
            end = Ended(
                agent.id, "failed", Reason("check_failed", f"check failed: {failed.describe(_FOR_RECEIPT)}")
            )
            feedback = prompt("check_failed", failure=failed.describe(_FOR_AGENT))
            return Verdict(end, None if self._spec.read_only else Step(keep_work=True, feedback=feedback))
        if not lands:  # A child's parent collects its change.
            return Verdict(Ended(agent.id, "done" if self._spec.read_only or agent.commit else "unchanged"))
        if barred := gating.before_landing(self._run, self._spec, agent):
            return Verdict(barred)
        return await self._review() or await self._land(written)

    async def _written(self, work: Snapshotted | None) -> list[Difference]:
        """The files that `work` adds or edits."""
        if not (self._trees and work and work.commit):
            return []
        differences = await in_thread(self._trees.repo.differences, str(work.start), work.commit)
        return [item for item in differences if item.new]

    async def _secrets(self, work: Snapshotted | None, written: list[Difference]) -> Verdict | None:
        """A child's change too, which would otherwise become its parent's."""
        if not (self._trees and work and work.commit):
            return None
        scanner = Scanner(self._trees.repo, str(work.start), self._run.redact)
        if not (leaks := await in_thread(scanner.in_change, work.commit, written)):
            return None
        lines = [one_line(self._run.redact(f"{leak.secret} in {leak.path}"), 300) for leak in leaks[:50]]
        reason = Reason("secret", f"its change holds a secret: {listing(lines, 10)}")
        repair = Step(keep_work=True, feedback=prompt("secret", lines))
        return Verdict(Ended(self._agent.id, "failed", reason), repair)

    async def _scrutinise(self, written: list[Difference]) -> Verdict | None:
        agent, work = self._agent, self._agent.work
        if not (self._trees and work and work.commit) or agent.parent:
            return None
        repo, checks = self._trees.repo, [*self._run.state.combined_check, *self._attempts.checks]
        if marked := await in_thread(repo.stray_markers, work.commit):
            why = f"leaves conflict markers in {listing(marked, 20)}. If they are meant to be there, give "
            reason = Reason("markers", f"{why}the file a conflict-marker-size in your .gitattributes")
            return Verdict(
                Ended(agent.id, "failed", reason), Step(keep_work=True, feedback=prompt("markers", marked))
            )
        self._flag(await in_thread(change_flags.large_files, repo, written))
        self._flag(await in_thread(change_flags.case_collisions, repo, work.commit, written))
        if change_flags.concerns((file.path for file in work.files), checks):
            for flag in await in_thread(change_flags.flags, repo, str(work.start), work.commit, checks):
                self._flag(flag)
        return None

    def _flag(self, flag: Reason | None) -> None:
        if flag and flag not in self._agent.flags:
            self._run.emit(Flagged(self._agent.id, flag))

    async def _review(self) -> Verdict | None:
        """None if the change may go on."""
        agent, settings = self._agent, self._run.settings
        if self._spec.duty or not (settings.review or (settings.gate and gating.is_deep(agent))):
            return None
        if isinstance(found := await review(self._attempts.agent), Ended):
            return Verdict(found)
        if found.approved:
            return None
        findings = found.findings or ("It gave no reason.",)
        reason = Reason("review", f"its reviewer does not approve: {' '.join(findings)}"[:_FOR_RECEIPT])
        repair = Step(keep_work=True, feedback=prompt("reviewed", findings))
        return Verdict(Ended(agent.id, "done", reason, "rejected"), repair)

    async def _land(self, written: list[Difference]) -> Verdict:
        run, agent = self._run, self._agent
        assert agent.commit and self._trees

        def say(doing: str) -> None:
            run.emit(Progressed(agent.id, "landing", doing))

        say("in the merge queue")
        change = Change(
            agent=agent.id,
            commit=agent.commit,
            message=run.redact(self._spec.commit_message),
            check=self._spec.task.check,
            checker=self._checker,
            urgent=bool(self._attempts.agent.dependants),
            on_result=self._note_check,
            on_turn=say,
        )
        refusal = await run.queue.land(change)
        if refusal is None:
            # Another task may have landed the other spelling meanwhile.
            self._flag(
                await in_thread(change_flags.case_collisions, self._trees.repo, str(run.state.tip), written)
            )
            if outside := strays(self._spec.task.owns, (change.path for change in agent.files)):
                self._run.emit(
                    Noticed(f"{agent.name} changed {listing(outside)}, which it does not own.", agent.id)
                )
            return Verdict(Ended(agent.id, "done", merge="merged"))
        if isinstance(refusal, Conflict):
            reason = Reason(
                "conflict", f"{agent.name} conflicts with landed work in {listing(refusal.files, 20)}"
            )
            feedback = prompt("conflict", refusal.files)
            return Verdict(
                Ended(agent.id, "done", reason, "conflict"),
                Step(keep_work=True, onto_tip=True, feedback=feedback),
            )
        reason = Reason("rejected", f"combined check failed: {refusal.describe(_FOR_RECEIPT)}")
        feedback = prompt("rejected", failure=refusal.describe(_FOR_AGENT))
        return Verdict(
            Ended(agent.id, "done", reason, "rejected"),
            Step(keep_work=True, onto_tip=True, feedback=feedback),
        )

    async def discard_botched_repair(self) -> bool:
        """Go back to before a repair that left a conflict open or dropped the whole change."""
        agent, trees = self._agent, self._trees
        repairing = agent.attempt and agent.attempt.feedback
        if not (trees and repairing and agent.work and agent.whole_work) or agent.work is agent.whole_work:
            return False
        if await self._secrets(agent.whole_work, await self._written(agent.whole_work)):
            return False  # The file with the secret was all of it.
        await in_thread(trees.repo.pin, {Refs(self._run.state.run).task(agent.name): agent.whole_work.commit})
        self._run.emit(replace(agent.whole_work, at=time()))
        return True

    async def _check(self) -> Ran | None:
        agent, attempts = self._agent, self._attempts
        # With no change the run's check is known to pass. The task's own check may be what it was to mend.
        checks = attempts.checks if agent.commit else [check for check in [self._spec.task.check] if check]
        if not checks:
            return None
        self._run.emit(Progressed(agent.id, "checking", " && ".join(checks)[:200]))
        assert agent.attempt
        return await self._checker.check(str(agent.commit or agent.attempt.start), checks, self._note_check)

    def _note_check(self, result: CheckResult, output: str) -> None:
        if not result.exit_code and any(
            earlier.exit_code and replace(earlier, exit_code=0) == result for earlier in self._agent.checks
        ):
            self._flag(
                Reason(
                    "flaky_check", f"passed `{one_line(result.command, 60)}`, which is flaky, at a second try"
                )
            )
        if result not in self._agent.checks:
            self._run.emit(Checked(self._agent.id, result))
            tree = (result.tree or "-")[:7]
            heading = f"\n── check `{result.command}` on tree {tree}: exit {result.exit_code} ──\n"
            self._run.recorder.log(
                self._agent.id, self._run.redact(heading + output).encode(errors="replace")
            )
