"""The coordinator's `Workspace` and checker for work that runs on nodes. Neither keeps any state there."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable
from contextlib import suppress

from fanfold.cluster.dispatch import Dispatch
from fanfold.cluster.messages import Advance, AttemptJob, CheckJob, CheckReply, FinalReport, node_queue
from fanfold.cluster.remote_refs import RefLease
from fanfold.cluster.report_receiver import RemoteAttempt, ReportReceiver
from fanfold.cluster.temporal import Lost
from fanfold.cluster.wire import Wire, value_of
from fanfold.core.cancellation import finish, in_thread
from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Noticed, Snapshotted
from fanfold.core.protocols import Outcome
from fanfold.core.values import Reason
from fanfold.executor.attempt import open_conflicts
from fanfold.executor.commands import CommandResult
from fanfold.executor.protocol import AttemptRequest, AttemptResult, Reporter, Requirements, RunReporter
from fanfold.executor.tree_lease import SetupError, TreeChecker, Trees
from fanfold.trees.exchange import WIP

_CHECK_TRIES = 4
_STOP_SECONDS = 20
_TREE_SECONDS = 120


class RemoteChecker(TreeChecker):
    def __init__(self, trees: Trees, dispatch: Dispatch, lease: RefLease, requirements: Requirements) -> None:
        self._requirements = Requirements(isolation=requirements.isolation, labels=requirements.labels)
        super().__init__(trees)
        self._dispatch = dispatch
        self.lease = lease

    async def set_up_base(self, commit: str) -> None:
        if self.trees.settings.setup:
            ran, _ = await self._run_on_node(CheckJob(self._requirements, commit, None))
            if ran.exit_code:
                raise SetupError(ran)

    async def run(self, commit: str, command: str) -> CommandResult:
        return (await self._run_on_node(CheckJob(self._requirements, commit, command)))[0]

    async def edit(self, commit: str, command: str, *, set_up: bool) -> tuple[CommandResult, str]:
        job = CheckJob(self._requirements, commit, command, "set_up" if set_up else "bare")
        ran, edited = await self._run_on_node(job)
        if edited != commit:
            await self._dispatch.wire().exchange.fetch([edited])
            self.lease.adopt({f"in/{edited}": edited})
        return ran, edited

    async def _run_on_node(self, job: CheckJob) -> tuple[CommandResult, str]:
        wire, tries = self._dispatch.wire(), 0
        wire.refuse_secrets("The check", job.command)
        await self.lease.offer(job.commit)
        while True:
            name, tries = f"{wire.run.name}/check-{secrets.token_hex(6)}", tries + 1
            try:
                done = await wire.read(
                    await self._dispatch.run(name, "check", self._requirements, lambda: job), CheckReply
                )
            except Lost as lost:
                if tries == _CHECK_TRIES:
                    raise FanfoldError(lost.code, f"its check was lost on {tries} nodes: {lost}") from None
            except asyncio.CancelledError:
                await finish(wire.temporal.cancel(name))
                raise
            else:
                self.checking_seconds += done.seconds
                ran = CommandResult(done.command, done.exit_code, wire.redact(done.output), done.results)
                return ran, done.edited or job.commit


class RemoteWorkspace:
    folder = None
    has_tree = True

    def __init__(
        self, wire: Wire, dispatch: Dispatch, receiver: ReportReceiver, checker: RemoteChecker
    ) -> None:
        self._wire = wire
        self._exchange = wire.exchange
        self._dispatch = dispatch
        self._receiver = receiver
        self.checker = checker
        self._lease = checker.lease
        self._attempt: RemoteAttempt | None = None

    async def open(self, commit: str) -> None:
        """Each attempt opens a tree of its own, a reviewer's too."""

    async def attempt(self, request: AttemptRequest, reporter: Reporter) -> None:
        async def dispatched(name: str, attempt: RemoteAttempt) -> str:
            reporter.doing("waiting for a node")
            started = request.started
            await self._lease.offer(started.start, started.carried, started.ignored, started.moved)
            return await self._dispatch.run(
                name,
                "attempt",
                request.requirements,
                lambda: AttemptJob(request, self._receiver.directive(attempt)),
            )

        assert isinstance(reporter, RunReporter)
        self._wire.refuse_secrets("The task", request.prompt)
        began = time.monotonic()
        with self._receiver.listening(request.started.agent, request.started.number, reporter) as attempt:
            failure = await self._await_result(request, attempt, dispatched(self._activity(attempt), attempt))
        if failure:
            await reporter.answer(
                AttemptResult(Outcome(failure=failure), request.seconds - (time.monotonic() - began))
            )

    async def rejoin(self, request: AttemptRequest, reporter: Reporter) -> None:
        """If the attempt gave no result, the agent goes on from its work so far, as after any stop."""
        assert isinstance(reporter, RunReporter)
        with self._receiver.listening(request.started.agent, request.started.number, reporter) as attempt:
            await self._await_result(request, attempt, self._wire.temporal.result(self._activity(attempt)))

    async def checkpoint(self) -> str:
        node, name = self._where()
        commit = await self._wire.ask(node, "checkpoint", name, str, _TREE_SECONDS)
        await self._exchange.fetch([commit])
        self._lease.adopt({f"in/{commit}": commit})
        return commit

    async def advance(self, checkpoint: str, commit: str) -> None:
        node, name = self._where()
        await self._lease.offer(commit)
        await self._wire.ask(node, "advance", Advance(name, checkpoint, commit), bool, _TREE_SECONDS)

    def _where(self) -> tuple[str, str]:
        assert self._attempt
        return node_queue(str(self._attempt.agent.node)), self._attempt.name

    def _activity(self, attempt: RemoteAttempt) -> str:
        return f"{self._wire.run.name}/{attempt.name}"

    async def _await_result(
        self, request: AttemptRequest, attempt: RemoteAttempt, pending: Awaitable[str]
    ) -> Reason | None:
        """Wait for the attempt and record its result. Returns why it gave no answer, if it gave none."""
        self._attempt, outcome = attempt, asyncio.ensure_future(pending)
        try:
            await asyncio.wait([outcome])
            return await self._collect(request, attempt, outcome)
        except asyncio.CancelledError:
            attempt.stopping = True
            await finish(self._stop(request, attempt, outcome))
            raise

    async def _stop(
        self, request: AttemptRequest, attempt: RemoteAttempt, outcome: asyncio.Future[str]
    ) -> None:
        """What cannot be fetched now is still on the exchange for a resume, or for `clean`."""
        activity = self._activity(attempt)
        outcome.cancel()
        await asyncio.wait([outcome])
        with suppress(FanfoldError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._wire.temporal.cancel(activity)
                await asyncio.wait([outcome := asyncio.ensure_future(self._wire.temporal.result(activity))])
                await self._collect(request, attempt, outcome)
        outcome.cancel()

    async def _collect(
        self, request: AttemptRequest, attempt: RemoteAttempt, outcome: asyncio.Future[str]
    ) -> Reason | None:
        name, node, failure, refs = attempt.name, attempt.agent.node, None, {}
        earlier = attempt.agent.work  # Set on a resume, when `clean` may have emptied the exchange.
        try:
            refs = await self._wire.read(outcome.result(), dict[str, str])
        except FanfoldError as error:
            failure = Reason(error.code, error.message)
            if isinstance(error, Lost):
                lost = f"its node{f' {node}' if node else ''} was lost"
                failure = Reason(Code.CRASHED, f"{lost}, with any of its latest changes: {error}")
        if failure or earlier:  # It may have pushed its result and died before it could say so.
            refs = await self._exchange.listed(f"work/{name}", f"work/{name}-*", f"text/{name}")
        await self._exchange.fetch(refs.values())
        final, fetched = FinalReport(), dict(refs)
        if packed := refs.pop(f"text/{name}", None):
            final = value_of(FinalReport, json.loads(await self._exchange.unpack(packed)))
        else:
            self._dispatch.given_up.append(name)
            if node and not (attempt.stopping or earlier):
                attempt.reporter.note(
                    Noticed(f"Node {node} was lost during {attempt.agent.name}.", attempt.agent.id)
                )
        partial = refs.pop(f"work/{name}{WIP}", None)
        before = earlier.commit if earlier else request.started.carried
        work = refs.pop(f"work/{name}", None if packed else partial or before)
        kept = {request.refs[0] + ref.removeprefix(f"work/{name}"): commit for ref, commit in refs.items()}
        self._receiver.apply(attempt, final.updates)
        if not request.requirements.read_only:
            attempt.reporter.note(await in_thread(self._snapshot, request, work, kept))
        if final.result:
            await finish(attempt.reporter.answer(final.result))
            self._lease.adopt(fetched)
            return None
        return failure or Reason(Code.CRASHED, f"its node {attempt.agent.node} ended it")

    def _snapshot(self, request: AttemptRequest, work: str | None, kept: dict[str, str]) -> Snapshotted:
        """What it changed is read here from the commit, and not taken from the node."""
        repo, started = self._exchange.repo, request.started
        repo.pin({**kept, **(dict.fromkeys(request.refs, work) if work else {})})
        files = repo.changes(str(started.start), work) if work else ()
        return Snapshotted(started.agent, started.start, work, files, open_conflicts(repo, started, work))
