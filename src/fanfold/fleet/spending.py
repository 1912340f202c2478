"""Holding agents to the run's budget and to those of the subtrees that they are in."""

from collections.abc import Callable, Iterator

from fanfold.core.events import Emit, Noticed
from fanfold.core.settings import Settings
from fanfold.core.state import AgentState, RunState, Tally
from fanfold.core.values import Reason, Usage
from fanfold.scheduling.budget import Budget


class Spending:
    """Spend is read from the run's state, so it takes in every vendor, every level and earlier sessions."""

    def __init__(self, settings: Settings, state: RunState, emit: Emit, on_pause: Callable[[], None]) -> None:
        self._budget = Budget(settings.budget, settings.max_tokens)
        self._state = state
        self._emit = emit
        self._on_pause = on_pause
        self._warned: set[Budget] = set()
        self.paused: Reason | None = None
        self.shared: Callable[[], tuple[Budget, Tally]] | None = None
        """A budget that other runs in this process draw on too."""

    def pause(self, reason: Reason) -> None:
        """Start no further model call or attempt. Those under way go on."""
        if not self.paused:
            self.paused = reason
            self._emit(Noticed(f"The run is pausing: {reason.message}"))
            self._on_pause()

    def hold_on(self, agent: AgentState) -> Reason | None:
        """Why `agent` may spend no more, if it may not."""
        for budget, spent in self._over(agent):
            if reason := budget.exhausted(spent):
                if budget.owner:
                    return self.paused or reason
                self.pause(reason)
        return self.paused

    def left_for(self, agent: AgentState) -> tuple[float | None, int | None]:
        """Dollars and tokens, under the tightest of its limits. None is no limit."""
        over = list(self._over(agent))
        usd = [budget.usd - spent.known_cost for budget, spent in over if budget.usd]
        tokens = [budget.tokens - spent.usage.tokens for budget, spent in over if budget.tokens]
        return min(usd, default=None), min(tokens, default=None)

    def counts_dollars(self, agent: AgentState) -> bool:
        return any(budget.usd for budget, _ in self._over(agent))

    def review(self, agent: AgentState, reported: Usage) -> None:
        for budget, spent in self._over(agent):
            if budget not in self._warned and (warning := budget.warning(spent)):
                self._warned.add(budget)
                self._emit(Noticed(warning))
        if reported.unpriced and self.counts_dollars(agent):
            self.pause(Reason("budget", unpriced(f"the model of {agent.name}")))

    def _over(self, agent: AgentState) -> Iterator[tuple[Budget, Tally]]:
        if self._budget:
            yield self._budget, self._state.total
        if self.shared:
            yield self.shared()
        for above in self._state.ancestry(agent):
            if budget := Budget(above.task.get("budget"), above.task.get("max_tokens"), above.name):
                yield budget, above.subtree


def unpriced(what: str) -> str:
    return f"No price is known for {what}, so a budget in dollars cannot hold. Use --max-tokens instead."
