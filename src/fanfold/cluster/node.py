"""`fanfold node`: taking attempts and checks from a cluster until told to stop."""

import asyncio
import json
import os
import shutil
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from fanfold.cluster.hosted_run import Host, Hosting
from fanfold.cluster.messages import (
    PRESENCE,
    PROTOCOL,
    Advance,
    Advert,
    AttemptJob,
    CheckJob,
    RunCard,
    checks_queue,
    node_queue,
)
from fanfold.cluster.repo_cache import find_leftovers, push_leftovers
from fanfold.cluster.slots import Slots
from fanfold.cluster.temporal import Declined, Handler, Temporal, forget_settings
from fanfold.cluster.wire import refusal, text_of, value_of
from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.protocols import IsolationOptions
from fanfold.core.secrets import MODEL_KEYS, Redactor
from fanfold.executor.isolations import Isolations
from fanfold.executor.plugins import available, load
from fanfold.executor.protocol import Requirements
from fanfold.scheduling.machine import allow_files_for
from fanfold.workers.selection import AGENT_CLIS

_LINGER_SECONDS = 60
"""A run's workers and connections are kept this long after its last request."""
_DECLINE_SECONDS = 2
_PROGRAMS = {"container": ("podman", "docker"), "vm": ("qemu-system-x86_64", "qemu-system-aarch64")}


async def advert_for(
    name: str, jobs: int, labels: Sequence[str], workers: Sequence[str], isolations: Sequence[str]
) -> Advert:
    """With no `workers` or `isolations`, all that this machine has."""
    for kind, names in (("worker", workers), ("isolation", isolations)):
        for each in names:
            await in_thread(load, kind, each)
    has = [each for each in workers or available("worker") if each not in AGENT_CLIS or shutil.which(each)]
    levels = [level for level in isolations or available("isolation") if await _has(level)]
    if lacking := [each for each in (*workers, *isolations) if each not in (*has, *levels)]:
        raise UsageError("bad_option", f"This machine cannot offer {lacking[0]}. To see why: fanfold doctor")
    return Advert(
        node=name,
        protocol=PROTOCOL,
        jobs=jobs,
        workers=tuple(sorted(set(has))),
        isolations=tuple(sorted(set(levels))),
        labels=tuple(sorted(set(labels))),
        keys=tuple(key for key in MODEL_KEYS if os.environ.get(key)),
    )


async def _has(level: str) -> bool:
    if level in _PROGRAMS:  # They can be tried only with a run's image.
        return any(map(shutil.which, _PROGRAMS[level]))
    isolations = Isolations(IsolationOptions())
    try:
        return bool(await isolations.confinement(level))
    except UsageError:
        return False
    finally:
        await isolations.aclose()


@dataclass(slots=True)
class _Hosted:
    ready: asyncio.Future[Hosting | Exception]
    users: int = 0
    idle: asyncio.Event = field(default_factory=asyncio.Event)


class Node:
    def __init__(
        self, temporal: Temporal, advert: Advert, redact: Redactor, say: Callable[[str], None]
    ) -> None:
        self._temporal = temporal
        self._advert = advert
        self._redact = redact
        self._say = say
        self._host = Host(advert.node, temporal, Slots(advert.jobs), redact)
        self._hosted: dict[str, _Hosted] = {}
        self._holders: set[asyncio.Task[None]] = set()
        self._attempts: set[asyncio.Task[Any]] = set()

    async def run(self, drain: float) -> None:
        """Until a signal. Then attempts have `drain` seconds to finish, or until a second signal."""
        temporal, advert, signals = self._temporal, self._advert, asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        leftovers, grace = (
            await in_thread(find_leftovers),
            {"graceful_shutdown_timeout": timedelta(seconds=drain)},
        )
        own = {
            "advert": self._tell,
            "nudge": self._nudge,
            "fit": self._serving(Requirements, self._placement),
            "checkpoint": self._serving(str, Hosting.checkpoint),
            "advance": self._serving(Advance, Hosting.advance),
        }
        attempts = {"attempt": self._serving(AttemptJob, self._attempt)}
        checks = {"check": self._serving(CheckJob, self._check)}
        taking = [
            temporal.worker(advert.pool, attempts, tuner=self._host.slots.tuner, **grace),
            temporal.worker(
                checks_queue(advert.pool), checks, max_concurrent_activities=os.cpu_count(), **grace
            ),
            temporal.worker(PRESENCE, {"advert": self._tell}),
        ]
        answering = temporal.worker(node_queue(advert.node), own)
        running = [asyncio.create_task(worker.run()) for worker in (*taking, answering)]
        others = [
            asyncio.create_task(push_leftovers(leftovers)),
            told := asyncio.create_task(signals.acquire()),
        ]
        while advert.node not in await temporal.pollers(PRESENCE) and not any(
            t.done() for t in (told, *running)
        ):
            await asyncio.sleep(0.05)
        self._say(f"Node {advert.node} is ready for {advert.jobs} at once, at {temporal.address}.")
        await asyncio.wait([told, *running], return_when=asyncio.FIRST_COMPLETED)
        self._advert = replace(advert, draining=True)
        self._say(
            f"Draining: {len(self._attempts)} under way have {drain:g} s. Signal again to hand them back now."
        )
        others.append(asyncio.create_task(self._hand_back(signals)))
        await asyncio.gather(*(worker.shutdown() for worker in taking))
        await answering.shutdown()
        for task in (*others, *self._holders):
            task.cancel()
        await asyncio.wait([*running, *others, *self._holders])
        if fault := next(filter(None, (task.exception() for task in running)), None):
            raise FanfoldError("no_cluster", f"Temporal turned this node away: {fault.__cause__ or fault}")

    async def _hand_back(self, signals: asyncio.Semaphore) -> None:
        await signals.acquire()
        for task in self._attempts:
            task.cancel()
        await signals.acquire()
        os._exit(1)  # The cluster cannot be reached. The next start pushes what was left.

    async def _tell(self, card: str, request: str) -> str:
        return text_of(self._advert)

    async def _nudge(self, card: str, request: str) -> str:
        """A resume may have changed the run's settings, and so its card."""
        name = json.loads(card)["name"]
        for hosted in self._hosted.values():
            hosting = hosted.ready.result() if hosted.ready.done() else None
            if isinstance(hosting, Hosting) and hosting.wire.card.name == name:
                hosting.relay.now()
        return ""

    async def _placement(self, hosting: Hosting, requirements: Requirements) -> object:
        return await hosting.placement(self._vetted(requirements))

    async def _check(self, hosting: Hosting, job: CheckJob) -> object:
        await self._decline_unless_able(hosting)
        return await hosting.check(replace(job, requirements=self._vetted(job.requirements)))

    async def _attempt(self, hosting: Hosting, job: AttemptJob) -> object:
        task, name = (
            asyncio.current_task(),
            f"{hosting.wire.card.name}: {job.request.message.rpartition('Fanfold-Task: ')[2].strip()}",
        )
        assert task
        request = replace(job.request, requirements=self._vetted(job.request.requirements))
        await self._decline_unless_able(hosting)
        await self._temporal.confirm()
        self._attempts.add(task)
        self._say(f"began {name}")
        try:
            return await hosting.attempt(replace(job, request=request))
        finally:
            self._attempts.discard(task)
            self._say(f"ended {name}")

    async def _decline_unless_able(self, hosting: Hosting) -> None:
        """It shares a queue with nodes that may be better off."""
        try:
            await hosting.reach()
        except UsageError as error:
            self._say(why := self._redact(f"Node {self._advert.node} gives its work back: {error}"))
            await asyncio.sleep(_DECLINE_SECONDS)
            raise Declined(why) from None

    def _vetted(self, requirements: Requirements) -> Requirements:
        """What the node does not offer it does not do, whoever asks."""
        if lacks := self._advert.lacks(requirements):
            raise UsageError("no_node", f"Node {self._advert.node} refuses: {lacks}.")
        if requirements.isolation or {"sandbox", "process"} <= set(self._advert.isolations):
            return requirements
        return (
            replace(requirements, isolation="sandbox")
            if "sandbox" in self._advert.isolations
            else requirements
        )

    def _serving(self, shape: type[Any], handle: Callable[[Hosting, Any], Awaitable[object]]) -> Handler:
        async def serve(card: str, request: str) -> str:
            if card not in self._hosted:
                self._hosted[card] = _Hosted(asyncio.get_running_loop().create_future())
                self._holders.add(holder := asyncio.create_task(self._hold(card)))
                holder.add_done_callback(self._holders.discard)
            hosted = self._hosted[card]
            hosted.users += 1
            try:
                if isinstance(hosting := await asyncio.shield(hosted.ready), Exception):
                    return refusal(hosting, self._redact)
                return await hosting.wire.answer(request, shape, lambda value: handle(hosting, value))
            finally:
                hosted.users -= 1
                hosted.idle.set()

        return serve

    async def _hold(self, card: str) -> None:
        hosted = self._hosted[card]
        try:
            async with self._host.hosting(value_of(RunCard, json.loads(card))) as hosting:
                hosted.ready.set_result(hosting)
                while hosted.users or hosted.idle.is_set():
                    hosted.idle.clear()
                    await asyncio.sleep(_LINGER_SECONDS)
                del self._hosted[card]
        except Exception as error:
            if not hosted.ready.done():
                del self._hosted[card]
                hosted.ready.set_result(error)


async def serve(address: str, advert: Advert, drain: float, say: Callable[[str], None]) -> None:
    redact = Redactor()
    temporal = await Temporal.connect(address, identity=advert.node)
    temporal.say = say
    forget_settings()
    allow_files_for(advert.jobs)
    labels = f" · labels {', '.join(advert.labels)}" if advert.labels else ""
    say(f"workers {', '.join(advert.workers)} · isolations {', '.join(advert.isolations)}{labels}")
    await Node(temporal, advert, redact, lambda text: say(redact(text))).run(drain)
