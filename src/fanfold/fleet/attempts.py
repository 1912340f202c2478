"""Making one attempt for an agent: where it starts from, what it is told, and what is recorded."""

import hashlib
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fanfold.attempt.attempt import Attempt
from fanfold.core.events import Answered, AttemptStarted, Progressed
from fanfold.core.protocols import Assignment, Outcome, Place
from fanfold.core.refs import Refs
from fanfold.core.schemas import MisfitError, value_in
from fanfold.core.text import inert
from fanfold.core.values import SUMMARY_CHARS, Reason
from fanfold.core.waiting import in_thread
from fanfold.fleet import mail
from fanfold.fleet.briefing import briefing, prompt
from fanfold.fleet.link import AgentLink
from fanfold.fleet.playing import playing, runs_commands
from fanfold.fleet.receipts import roll

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """How the next attempt begins. By default it begins afresh, from the tip."""

    keep_work: bool = False
    onto_tip: bool = False
    """Move the kept work onto the tip first, conflicts and all."""
    feedback: str | None = None
    cut_short: str | None = None
    """Why the last attempt ended early."""


class Attempts:
    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self._run = run = agent.run
        self._state = agent.state
        self._spec = spec = agent.spec
        self._seconds = spec.timeout
        # A child's work is checked as part of its parent's.
        lands = not (spec.read_only or agent.parent or run.settings.expect_failing)
        self.checks = [check for check in (run.settings.check if lands else None, spec.task.check) if check]
        """What the agent's change has to pass on its own."""
        # Once, so that a provider's prompt cache lasts from one attempt to the next.
        self._briefing = briefing(spec, self.checks, agent.state, agent.upstream, run.state)

    async def make(self, step: Step) -> None:
        run, state, spec = self._run, self._state, self._spec
        held, terms = self.agent.held, self.agent.terms
        run.emit(Progressed(state.id, "preparing"))
        before = state.attempt
        started = await self._plan(step)
        if held:
            await held.open(str(started.start))
        seat = spec.seat
        memory = await self.agent.memory.recall() if before or state.parent or seat else []
        link = AgentLink(self.agent.family, terms, started.number, self._seconds)
        news = None
        if terms.converses and not terms.permits_each_call:
            news, link.told = mail.peek(state)
        follow_up = self._follow_up(step, started, before, news)
        # The last answer in a seat's memory may be that of an earlier turn.
        resumes = bool(seat.begun if seat else before) and not (state.answered or started.feedback)
        run.emit(started)
        if not (terms.converses or started.carried):
            self.agent.family.forget_collections()
        await run.recorder.flush()  # From here on a resume knows to look for this attempt's work.
        run.emit(Progressed(state.id, "working"))
        if before:
            link.log(f"\n── attempt {started.number} ──\n{follow_up or '' if terms.converses else ''}\n")

        objection: str | None = None

        async def work(place: Place) -> Outcome:
            nonlocal objection
            async with AsyncExitStack() as stack:
                path = held.env.get("PATH") if held else None
                access = await stack.enter_async_context(
                    run.links.serving(link, converses=terms.converses, path=path)
                )
                beside = place = link.place(place, access.env)
                if terms.needs.program and runs_commands(spec.role):
                    # An agent CLI's place has its login and the network. Its role's commands do not.
                    beside = await stack.enter_async_context(self.agent.place(for_worker=False))
                    beside = link.place(beside, access.env)
                link.playing = await stack.enter_async_context(playing(spec.role, beside, state.id, link))
                gate = link.playing.gate
                assignment = Assignment(
                    prompt=(seat.standing if seat else spec.full_prompt)
                    if terms.converses
                    else spec.task.prompt,
                    place=place,
                    briefing="\n\n".join(
                        filter(None, [await self._instructions(), self._briefing, await gate.start()])
                    ),
                    follow_up=follow_up,
                    resumes=resumes,
                    memory=memory,
                    read_only=spec.read_only,
                    may_run=self.agent.may_run,
                    max_turns=spec.max_turns,
                    role=spec.role,
                    hook_command=access.hook_command,
                    mcp_server=access.mcp_server if link.tools else (),
                )
                outcome = await self.agent.worker.run(assignment, link)
                if not outcome.failure:
                    objection = await gate.stop(
                        outcome.text, again=bool(state.answer and state.answer.objection)
                    )
                return outcome

        async def answer(outcome: Outcome) -> None:
            link.close()
            if not outcome.failure:
                link.confirm_told()
            self._seconds = link.watch.left
            await self._record(outcome, objection, did_some=link.allowed > 0)

        attempt = Attempt(started=started, work=work, watch=link.watch, emit=run.emit, answer=answer)
        try:
            if held and not spec.read_only:
                refs = Refs(run.state.run)
                kept_on = [refs.attempt(state.id, started.number), refs.task(state.name)]
                await attempt.write(
                    held, self.agent.place(for_worker=True), kept_on, run.redact(spec.commit_message)
                )
            else:
                await attempt.read(self.agent.place(for_worker=True))
        finally:
            link.close()

    async def _plan(self, step: Step) -> AttemptStarted:
        state, held = self._state, self.agent.held
        started = AttemptStarted(
            state.id,
            number=state.attempt.number + 1 if state.attempt else 1,
            folder=str(self.agent.folder),
            start=state.start or self._run.state.tip,
            feedback=step.feedback,
        )
        work = state.work
        if not (held and step.keep_work and work and work.commit):
            return started
        if not step.onto_tip:
            return replace(started, start=work.start, carried=work.commit, conflicts=work.conflicts)
        repo, message = held.trees.repo, self._run.redact(self._spec.commit_message)
        graft = await in_thread(repo.graft, work.commit, str(started.start), message)
        await in_thread(repo.pin, {Refs(self._run.state.run).private(f"carried/{state.id}"): graft.commit})
        feedback = prompt("conflict", graft.conflicts) if graft.conflicts else step.feedback
        return replace(started, carried=graft.commit, conflicts=graft.conflicts, feedback=feedback)

    def _follow_up(
        self, step: Step, started: AttemptStarted, before: AttemptStarted | None, news: str | None
    ) -> str | None:
        parts = [started.feedback, news]
        seat = self._spec.seat
        if seat and (not before or step.cut_short):
            parts.insert(0, seat.opening)
        last = before.folder if before else seat and seat.folder and str(seat.folder)
        if last and last != started.folder:
            parts.insert(0, prompt("moved", folder=started.folder))
        if step.cut_short:
            children = self.agent.family.children
            parts[:0] = [
                prompt("go_on", why=step.cut_short),
                prompt("children", roll=roll(children)) if children else None,
            ]
        return "\n\n".join(filter(None, parts)) or None

    async def _instructions(self) -> str | None:
        """The project's, unless the worker finds them by itself."""
        text, agent = self._run.instructions, self.agent
        own = [
            folder / name for name in agent.terms.reads for folder in (agent.folder, *agent.folder.parents)
        ]
        if not text or (
            own and await in_thread(lambda: any(p.is_file() for p in own if p.is_relative_to(agent.root)))
        ):
            return None
        return prompt("project", text=text)

    async def _record(self, outcome: Outcome, hooks_say: str | None, *, did_some: bool) -> None:
        run, agent = self._run, self._state.id
        data = run.redact(outcome.text).encode(errors="replace")
        run.recorder.output(agent, data)
        summary = data.decode().strip()
        if len(summary) > SUMMARY_CHARS:
            cut = f"… [cut; all {len(data):,} bytes are at agent://{agent}]"
            summary = summary[: SUMMARY_CHARS - len(cut)] + cut
        failure, doubt = (
            reason and Reason(reason.code, inert(run.redact(reason.message))[:SUMMARY_CHARS])
            for reason in (outcome.failure, outcome.doubt)
        )
        value = json.loads(run.redact(json.dumps(outcome.value)))
        objection = Reason("hook", inert(run.redact(hooks_say))[:SUMMARY_CHARS]) if hooks_say else None
        if (schema := self._spec.task.schema) is not None and not failure:
            try:
                value = await in_thread(
                    value_in, data.decode() if value is None else json.dumps(value), schema
                )
            except MisfitError as misfit:
                value, objection = None, objection or Reason("invalid_result", str(misfit))
        # One that is only to answer has no diff with which to outweigh a refusal.
        answers = self._spec.read_only or not self._spec.role.edits
        if answers and doubt and doubt.code == "denied" and summary and (did_some or value is not None):
            doubt = None
        run.emit(Answered(agent, summary, hashlib.sha256(data).hexdigest(), failure, doubt, value, objection))
        await run.recorder.flush()
