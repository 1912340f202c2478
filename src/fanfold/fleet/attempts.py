"""Making one attempt for an agent: where it starts from, what it is told, and what is recorded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.events import AttemptStarted, Noticed, Progressed
from fanfold.core.refs import Refs
from fanfold.core.values import Json
from fanfold.executor.protocol import AttemptRequest
from fanfold.fleet import mail
from fanfold.fleet.briefing import briefing, prompt
from fanfold.fleet.line import RunReporter
from fanfold.fleet.receipts import roll
from fanfold.fleet.recovery import record_snapshots
from fanfold.trees import ignored_files
from fanfold.trees.git import GitError

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent

_MOST_ASKED = 50


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """How the next attempt begins. By default it begins afresh, from the tip."""

    keep_work: bool = False
    onto_tip: bool = False
    """Move the kept work onto the tip first, conflicts and all."""
    feedback: str | None = None
    cut_short: str | None = None
    """Why the last attempt ended early."""
    asks_about_ignored: bool = False


class Attempts:
    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self._run = run = agent.run
        self._state = agent.state
        self._spec = spec = agent.spec
        self._seconds = spec.timeout
        self._ignored: dict[int, ignored_files.IgnoredFiles | None] = {}
        """By attempt."""
        # A child's work is checked as part of its parent's.
        lands = not (spec.read_only or agent.parent or run.settings.expect_failing)
        self.checks = [check for check in (run.settings.check if lands else None, spec.task.check) if check]
        """What the agent's change has to pass on its own."""
        # Once, so that a provider's prompt cache lasts from one attempt to the next.
        self._briefing = briefing(spec, self.checks, agent.state, agent.upstream, run.state)

    async def make(self, step: Step) -> None:
        run, state, workspace, terms = self._run, self._state, self.agent.workspace, self.agent.terms
        run.emit(Progressed(state.id, "preparing"))
        started = await self._plan(step)
        await workspace.open(str(started.start))
        remembers = state.attempt or state.parent or self._spec.seat
        memory = await self.agent.memory.recall() if remembers else []
        reporter, news = RunReporter(self.agent, started.number, self._seconds), None
        if terms.converses and not terms.permits_each_call:
            news, reporter.told = mail.peek(state)
        request = self._request(step, started, reporter, news, memory)
        run.emit(started)
        if not (terms.converses or started.carried):
            self.agent.family.forget_collections()
        await run.recorder.flush()  # From here on a resume knows to look for this attempt's work.
        run.emit(Progressed(state.id, "working"))
        await workspace.attempt(request, reporter)
        self._seconds = reporter.seconds_left

    async def find_work(self) -> None:
        """Nothing may be judged, or done again, while the last attempt's work is unknown."""
        state = self._state
        if state.attempt and not (state.work or self._spec.read_only):
            await record_snapshots(self._run, [state])
            if not state.work:
                raise FanfoldError(
                    "tree",
                    f"Its work is still in {state.attempt.folder}, and could not be saved. "
                    "`fanfold clean` says why. Mend that, or delete the folder, and resume.",
                )

    async def question(self) -> Step | None:
        """The one turn in which an agent may add the ignored files that it seems to need."""
        attempt = self._state.attempt
        if not attempt or attempt.asked_about_ignored or not self.agent.terms.converses:
            return None
        if not (ignored := await self._ignored_files()):
            return None
        more = [f"and {len(ignored.paths) - _MOST_ASKED} more"] if ignored.paths[_MOST_ASKED:] else []
        feedback = self._run.redact(prompt("ignored", [*ignored.paths[:_MOST_ASKED], *more]))
        return Step(keep_work=True, feedback=feedback, asks_about_ignored=True)

    async def report_ignored(self) -> None:
        state = self._state
        with suppress(GitError):  # The agent may be ending with a git error of its own.
            if ignored := await self._ignored_files():
                text = self._run.redact(ignored.notice(state.name))
                if all(notice.text != text for notice in self._run.state.notices):
                    self._run.emit(Noticed(text, state.id))

    async def _ignored_files(self) -> ignored_files.IgnoredFiles | None:
        run, state = self._run, self._state
        if not (run.trees and state.attempt and state.work) or self._spec.read_only:
            return None
        if (number := state.attempt.number) not in self._ignored:
            self._ignored[number] = await in_thread(ignored_files.find, run.trees.repo, run.state.run, state)
        return self._ignored[number]

    async def rejoin(self) -> None:
        """An attempt on another machine may have gone on while the run had no coordinator."""
        if (started := self._state.attempt) and not self._state.answered:
            reporter = RunReporter(self.agent, started.number, self._seconds)
            self._run.emit(Progressed(self._state.id, "working"))
            await self.agent.workspace.rejoin(self._request(Step(), started, reporter), reporter)

    async def _plan(self, step: Step) -> AttemptStarted:
        state, workspace, trees = self._state, self.agent.workspace, self._run.trees
        started = AttemptStarted(
            state.id,
            number=state.attempt.number + 1 if state.attempt else 1,
            folder=str(workspace.folder or ""),
            start=state.start or self._run.state.tip,
            feedback=step.feedback,
            asked_about_ignored=step.asks_about_ignored
            or bool(state.attempt and state.attempt.asked_about_ignored),
        )
        if not (trees and workspace.has_tree and step.keep_work):
            await self.report_ignored()
            return started
        if ignored := await self._ignored_files():
            started = replace(started, ignored=ignored.commit)
        work = state.work
        if not (work and work.commit):
            return started
        if not step.onto_tip:
            return replace(started, start=work.start, carried=work.commit, conflicts=work.conflicts)
        repo, message = trees.repo, self._run.redact(self._spec.commit_message)
        graft = await in_thread(repo.graft, work.commit, str(started.start), message)
        await in_thread(repo.pin, {Refs(self._run.state.run).private(f"carried/{state.id}"): graft.commit})
        feedback = prompt("conflict", graft.conflicts) if graft.conflicts else step.feedback
        return replace(started, carried=graft.commit, conflicts=graft.conflicts, feedback=feedback)

    def _request(
        self,
        step: Step,
        started: AttemptStarted,
        reporter: RunReporter,
        news: str | None = None,
        memory: Sequence[Json] = (),
    ) -> AttemptRequest:
        run, state, spec, seat = self._run, self._state, self._spec, self._spec.seat
        before, refs, children = state.attempt, Refs(run.state.run), self.agent.family.children
        opening = seat.opening if seat and (not before or step.cut_short) else None
        early = [prompt("go_on", why=step.cut_short), children and prompt("children", roll=roll(children))]
        asked = seat.standing if seat else spec.full_prompt
        last = before.folder if before else seat.folder if seat else None
        return AttemptRequest(
            started=started,
            requirements=self.agent.admitted.requirements,
            prompt=asked if self.agent.terms.converses else spec.task.prompt,
            briefing=self._briefing,
            instructions=run.instructions,
            cut_short=_joined(*early) if step.cut_short else None,
            follow_up=_joined(opening, started.feedback, news),
            last_folder=str(last) if last else None,
            # The last answer in a seat's memory may be that of an earlier turn.
            resumes=bool(seat.begun if seat else before) and not (state.answered or started.feedback),
            objected=bool(state.answer and state.answer.objection),
            memory=memory,
            tools=reporter.tools,
            max_turns=spec.max_turns,
            seconds=self._seconds,
            refs=[refs.attempt(state.id, started.number), refs.task(state.name)],
            message=run.redact(spec.commit_message),
        )


def _joined(*parts: object) -> str | None:
    return "\n\n".join(str(part) for part in parts if part) or None
