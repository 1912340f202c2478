"""Whether a run is waiting for the user, and for what."""

from collections.abc import Iterable

from fanfold.core.codes import Code
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import listing, one_line

_CRASHED = (Code.GAVE_UP, Code.COORDINATOR_DIED)
_NAME_THE_STATUS = (Code.PAUSED, Code.GAVE_UP)
"""Reason codes whose message already says that the run has paused or stopped."""


def awaits_approval(agent: AgentState) -> bool:
    return bool(agent.end and agent.awaits_approval)


class BlockedTasks:
    """Finds the moments at which a run that is still at work newly needs a person."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()

    def add(self, agents: Iterable[AgentState]) -> bool:
        """Whether any of them is blocked for a reason that was not yet known."""
        before = len(self._known)
        self._known.update(
            (agent.id, agent.end.reason.code)
            for agent in agents
            if agent.end and agent.end.status == "blocked" and agent.end.reason and not agent.parent
        )
        return len(self._known) > before

    def any_new(self, state: RunState) -> bool:
        """False for a run that is about to end, since its end calls the user anyway."""
        if state.status != "running" or state.pausing or state.stopping:
            return False
        agents = state.agents.values()
        # A queued task may be about to be blocked or skipped too.
        working = any(not agent.end and agent.phase not in ("after", "queued") for agent in agents)
        return working and self.add(agents)


def needs(state: RunState) -> str | None:
    """Why the run cannot finish without a person, if it cannot."""
    blocked = [agent for agent in state.agents.values() if agent.status == "blocked" and not agent.parent]
    if names := [one_line(agent.name) for agent in blocked if awaits_approval(agent)]:
        return f"blocked: approve {listing(names)}, with `fanfold attach` or `resume --approve`"
    for agent in blocked:
        if (reason := agent.receipt().reason) and reason.code != Code.NEEDS_APPROVAL:
            return one_line(f"blocked: {agent.name}: {reason.message}", 300)
    if state.reason and (state.status == "paused" or state.reason.code in _CRASHED):
        why = one_line(state.reason.message, 300)
        return why if state.reason.code in _NAME_THE_STATUS else f"{state.status}: {why}"
    return None
