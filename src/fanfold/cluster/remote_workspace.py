"""An agent's station and checker when its work is done on nodes. Neither holds anything there."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable
from contextlib import suppress

from fanfold.cluster.dispatch import Dispatch
from fanfold.cluster.messages import Advance, AttemptJob, Checked, CheckJob, Result, attempt_name, node_queue
from fanfold.cluster.remote_refs import Loan
from fanfold.cluster.report_receiver import Away, Hearing
from fanfold.cluster.temporal import Lost
from fanfold.cluster.wire import Wire, value_of
from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Noticed, Snapshotted
from fanfold.core.protocols import Outcome
from fanfold.core.values import Reason
from fanfold.executor.attempt import open_conflicts
from fanfold.executor.checks import Ran
from fanfold.executor.protocol import AttemptRequest, AttemptResult, Reporter, Requirements, RunReporter
from fanfold.executor.tree_lease import SetupError, TreeChecker, Trees
from fanfold.trees.exchange import WIP

_CHECK_TRIES = 4
_STOP_SECONDS = 20
_TREE_SECONDS = 120


class RemoteChecker(TreeChecker):
    def __init__(self, trees: Trees, dispatch: Dispatch, loan: Loan, requirements: Requirements) -> None:
        self._wish = Requirements(isolation=requirements.isolation, labels=requirements.labels)
        super().__init__(trees, (requirements.isolation, requirements.labels))
        self._dispatch = dispatch
        self.loan = loan

    async def try_out(self, commit: str) -> None:
        if self.trees.setup and (ran := await self._on_a_node(commit, None)).exit_code:
            raise SetupError(ran)

    async def run(self, commit: str, command: str) -> Ran:
        return await self._on_a_node(commit, command)

    async def _on_a_node(self, commit: str, command: str | None) -> Ran:
        wire, job, tries = self._dispatch.wire(), CheckJob(self._wish, commit, command), 0
        wire.vet("The check", command)
        await self.loan.offer(commit)
        while True:
            name, tries = f"{wire.card.name}/check-{secrets.token_hex(6)}", tries + 1
            try:
                done = await wire.read(
                    await self._dispatch.run(name, "check", self._wish, lambda: job), Checked
                )
            except Lost as lost:
                if tries == _CHECK_TRIES:
                    raise FanfoldError(lost.code, f"its check was lost on {tries} nodes: {lost}") from None
            except asyncio.CancelledError:
                await finish(wire.temporal.call_off(name))
                raise
            else:
                self.checking_seconds += done.seconds
                return Ran(done.command, done.exit_code, wire.redact(done.output))


class RemoteWorkspace:
    folder = None
    has_tree = True

    def __init__(self, wire: Wire, dispatch: Dispatch, hearing: Hearing, checker: RemoteChecker) -> None:
        self._wire = wire
        self._exchange = wire.exchange
        self._dispatch = dispatch
        self._hearing = hearing
        self.checker = checker
        self._loan = checker.loan
        self._away: Away | None = None

    async def open(self, commit: str) -> None:
        """Each attempt opens a tree of its own, a reviewer's too."""

    async def attempt(self, request: AttemptRequest, reporter: Reporter) -> None:
        async def dispatched(name: str, away: Away) -> str:
            reporter.doing("waiting for a node")
            await self._loan.offer(request.started.start, request.started.carried, request.started.ignored)
            return await self._dispatch.run(
                name,
                "attempt",
                request.requirements,
                lambda: AttemptJob(request, self._hearing.standing(away)),
            )

        assert isinstance(reporter, RunReporter)
        self._wire.vet("The task", request.prompt)
        began = time.monotonic()
        with self._hearing.listening(request.started.agent, request.started.number, reporter) as away:
            trouble = await self._see_out(request, away, dispatched(self._activity(away), away))
        if trouble:
            await reporter.answer(
                AttemptResult(Outcome(failure=trouble), request.seconds - (time.monotonic() - began))
            )

    async def rejoin(self, request: AttemptRequest, reporter: Reporter) -> None:
        """If it came to no end, the agent goes on from its work so far, as after any stop."""
        assert isinstance(reporter, RunReporter)
        with self._hearing.listening(request.started.agent, request.started.number, reporter) as away:
            await self._see_out(request, away, self._wire.temporal.result(self._activity(away)))

    async def checkpoint(self) -> str:
        node, name = self._where()
        commit = await self._wire.ask(node, "checkpoint", name, str, _TREE_SECONDS)
        await self._exchange.fetch([commit])
        self._loan.adopt({f"in/{commit}": commit})
        return commit

    async def advance(self, checkpoint: str, commit: str) -> None:
        node, name = self._where()
        await self._loan.offer(commit)
        await self._wire.ask(node, "advance", Advance(name, checkpoint, commit), bool, _TREE_SECONDS)

    def _where(self) -> tuple[str, str]:
        assert self._away
        return node_queue(str(self._away.agent.node)), attempt_name(self._away.agent.id, self._away.number)

    def _activity(self, away: Away) -> str:
        return f"{self._wire.card.name}/{attempt_name(away.agent.id, away.number)}"

    async def _see_out(self, request: AttemptRequest, away: Away, coming: Awaitable[str]) -> Reason | None:
        """Record whatever comes of the attempt. Returns why it gave no answer, if it gave none."""
        self._away, ending = away, asyncio.ensure_future(coming)
        try:
            await asyncio.wait([ending])
            return await self._collect(request, away, ending)
        except asyncio.CancelledError:
            away.stopping = True
            await finish(self._stop(request, away, ending))
            raise

    async def _stop(self, request: AttemptRequest, away: Away, ending: asyncio.Future[str]) -> None:
        """What cannot be fetched now is still on the exchange for a resume, or for `clean`."""
        activity = self._activity(away)
        ending.cancel()
        await asyncio.wait([ending])
        with suppress(FanfoldError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._wire.temporal.call_off(activity)
                await asyncio.wait([ending := asyncio.ensure_future(self._wire.temporal.result(activity))])
                await self._collect(request, away, ending)
        ending.cancel()

    async def _collect(
        self, request: AttemptRequest, away: Away, ending: asyncio.Future[str]
    ) -> Reason | None:
        name, node, trouble, refs = attempt_name(away.agent.id, away.number), away.agent.node, None, {}
        earlier = away.agent.work  # A resume finds one, and by then `clean` may have emptied the exchange.
        try:
            refs = await self._wire.read(ending.result(), dict[str, str])
        except FanfoldError as error:
            trouble = Reason(error.code, error.message)
            if isinstance(error, Lost):
                lost = f"its node{f' {node}' if node else ''} was lost"
                trouble = Reason("crashed", f"{lost}, with any of its latest changes: {error}")
        if trouble or earlier:  # It may have pushed its result and died before it could say so.
            refs = await self._exchange.listed(f"work/{name}", f"work/{name}-*", f"text/{name}")
        await self._exchange.fetch(refs.values())
        result, fetched = Result(), dict(refs)
        if packed := refs.pop(f"text/{name}", None):
            result = value_of(Result, json.loads(await self._exchange.unpack(packed)))
        else:
            self._dispatch.given_up.append(name)
            if node and not (away.stopping or earlier):
                away.reporter.note(Noticed(f"Node {node} was lost during {away.agent.name}.", away.agent.id))
        sofar = refs.pop(f"work/{name}{WIP}", None)
        before = earlier.commit if earlier else request.started.carried
        work = refs.pop(f"work/{name}", None if packed else sofar or before)
        kept = {request.refs[0] + ref.removeprefix(f"work/{name}"): commit for ref, commit in refs.items()}
        self._hearing.hear(away, result.news)
        if not request.requirements.read_only:
            away.reporter.note(await in_thread(self._snapshot, request, work, kept))
        if result.ending:
            await finish(away.reporter.answer(result.ending))
            self._loan.adopt(fetched)
            return None
        return trouble or Reason("crashed", f"its node {away.agent.node} ended it")

    def _snapshot(self, request: AttemptRequest, work: str | None, kept: dict[str, str]) -> Snapshotted:
        """What it changed is read here from the commit, and not taken from the node."""
        repo, started = self._exchange.repo, request.started
        repo.pin({**kept, **(dict.fromkeys(request.refs, work) if work else {})})
        files = repo.changes(str(started.start), work) if work else ()
        return Snapshotted(started.agent, started.start, work, files, open_conflicts(repo, started, work))
