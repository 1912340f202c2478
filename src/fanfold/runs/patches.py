"""A change as text to read, for the front doors that show one."""

from fanfold.core.state import AgentState, RunState
from fanfold.runs.apply import require_repository


def patch_of(state: RunState, agent: AgentState | None) -> str:
    """The agent's latest snapshot, or all that has landed; or else why there is nothing. Blocks."""
    if change := state.change(agent):
        return require_repository(state).patch(*change).decode(errors="replace")
    if not agent:
        return "Nothing has landed."
    return (
        "It changed nothing." if agent.work else "It has no snapshot yet. One is taken when its attempt ends."
    )
