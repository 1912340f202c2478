"""What a run has seen of its checks: which trees passed, which failures are flaky, and which clash."""

import asyncio
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence, Set
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from fanfold.executor.commands import CommandResult

PASSES_AFTER_FAILURE = 3
_STEADY_PASSES = 6
_MOST_EXCUSED = 8
"""A flaky test that fails this many times running is broken."""
_MOST_RESULTS = 500_000


@dataclass(frozen=True, slots=True)
class Sample:
    """One run of a check on a tree."""

    failing: frozenset[str] = frozenset()
    """The names of what failed. It is empty for a pass."""
    beside: bool = False
    """Another check ran at the same time."""
    has_results: bool = False
    """If not, `failing` is a line of the output."""


def held_against(samples: Sequence[Sample], flaky: Set[str], clashing: Set[str]) -> list[Sample]:
    """The failures that are not explained by the tip's flaky tests or by a known clash."""
    return [each for each in samples if each.failing - flaky - (clashing if each.beside else set())]


def conclusion(
    samples: Sequence[Sample], held: Sequence[Sample], passes: int = 1
) -> Literal["passed", "failed"] | None:
    """What a tree's runs show, or None if it must run again. `held` are the failures that count."""
    if not samples:
        return None
    if samples[-1].failing:
        recurs = len(held) > 1 and samples[-1] is held[-1]
        always = len(samples) >= _MOST_EXCUSED and all(each.failing for each in samples[-_MOST_EXCUSED:])
        return "failed" if recurs or always else None
    start = max((index for index, each in enumerate(samples) if held and each is held[-1]), default=0)
    streak = sum(not each.failing for each in samples[start:])
    return "passed" if streak >= (PASSES_AFTER_FAILURE if held else passes) else None


@dataclass(eq=False, slots=True)
class Turn:
    beside: bool


class CheckHistory:
    def __init__(self) -> None:
        self.flaky = defaultdict[str, set[str]](set)
        """By check, what has both failed and passed on the base or a tip."""
        self.clashing = defaultdict[str, set[str]](set)
        """By check, what has failed only beside another check. If there is any, checks take turns."""
        self.blamed = defaultdict[str, set[str]](set)
        """By check, what has failed twice on some change's tree."""
        self.probes = Counter[str]()
        """How often each check has been run again on a tip, to see whether it is flaky."""
        self.passes = Counter[str]()
        self._unsteady: set[str] = set()
        self.on_unsteady: Callable[[str, Set[str], bool], None] = lambda *_: None
        """Called with a check that failed and then passed on one tree, what failed, and if it clashed."""
        self._samples = defaultdict[tuple[str, str], list[Sample]](list)
        self._kept = OrderedDict[tuple[str, str], CommandResult]()
        self._kept_results = 0
        self._running: set[Turn] = set()
        self._admitting = asyncio.Lock()
        self._idle = asyncio.Event()

    @property
    def takes_turns(self) -> bool:
        return any(self.clashing.values())

    def is_steady(self, command: str) -> bool:
        """Whether it has passed often enough, and never after failing, for a failure to be believed."""
        return self.passes[command] >= _STEADY_PASSES and not (
            command in self._unsteady or self.flaky[command]
        )

    def samples(self, command: str, tree: str | None) -> list[Sample]:
        return self._samples[command, tree] if tree else []

    def held(self, command: str, samples: Sequence[Sample]) -> list[Sample]:
        return held_against(samples, self.flaky[command], self.clashing[command])

    def vouch(self, command: str, tree: str | None) -> None:
        """`tree` is the base or a tip, and has passed. So whatever failed on it is flaky."""
        for sample in self.samples(command, tree):
            self.flaky[command] |= sample.failing - self.clashing[command]

    def note_pass(self, command: str, samples: Sequence[Sample]) -> None:
        """A tree has passed, perhaps after failures."""
        failures = [each for each in samples if each.failing - self.clashing[command]]
        if names := {name for each in failures for name in each.failing}:
            self._unsteady.add(command)
            clash = all(each.beside for each in failures) and not names <= self.flaky[command]
            if clash:
                self.clashing[command] |= names
            self.on_unsteady(command, names if all(each.has_results for each in failures) else set(), clash)

    def kept(self, command: str, tree: str | None) -> CommandResult | None:
        if not tree or (command, tree) not in self._kept:
            return None
        self._kept.move_to_end((command, tree))
        return self._kept[command, tree]

    def keep(self, command: str, tree: str | None, ran: CommandResult) -> None:
        """Remember how a check went, so that it need not run on `tree` again."""
        if not tree:
            return
        self._kept_results += _count(ran) - _count(self._kept.pop((command, tree), None))
        while self._kept and self._kept_results > _MOST_RESULTS:
            self._kept_results -= _count(self._kept.popitem(last=False)[1])
        self._kept[command, tree] = ran

    @asynccontextmanager
    async def turn(self, *, alone: bool) -> AsyncIterator[Turn]:
        """Time in which to run a check. With `alone`, or after a clash, no other runs meanwhile."""
        await self._admitting.acquire()
        alone, turn = alone or self.takes_turns, Turn(beside=False)
        try:
            while alone and self._running:
                self._idle.clear()
                await self._idle.wait()
            for other in self._running:
                other.beside = turn.beside = True
            self._running.add(turn)
            if not alone:
                self._admitting.release()
            yield turn
        finally:
            self._running.discard(turn)
            self._idle.set()
            if alone:
                self._admitting.release()


def _count(ran: CommandResult | None) -> int:
    return len(ran.results.by_id) if ran and ran.results else 0
