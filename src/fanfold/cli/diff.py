from fanfold.cli.output import print_exactly, warn
from fanfold.cli.run_arguments import find_target
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import one_line
from fanfold.runs.repository import require_repository


def command(run: str | None = None, task: str | None = None, /) -> None:
    """
    Parameters
    ----------
    run
        A run's id or the start of it, or a task of the latest run. Default: the latest run.
    task
        A task of that run, whether it landed or not. Default: everything that landed.
    """
    target = find_target(run, task)
    state, agent = target.state, target.agent
    if change := state.change(agent):
        print_exactly(_preamble(state, agent) + require_repository(state).diff(*change))
    else:
        warn(_why_not(state, agent))


def _preamble(state: RunState, agent: AgentState | None) -> bytes:
    """`git apply` and `patch` skip what comes before the first file."""
    agents = [agent] if agent else [state.history[landing.agent] for landing in state.landings]
    lines = [one_line(f"# {each} when {who.name} landed.", 400) for who in agents for each in who.resolved]
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _why_not(state: RunState, agent: AgentState | None) -> str:
    if not agent:
        return f"Nothing has landed in run {state.run}."
    if agent.attempt and not agent.work and agent.status != "done":
        return (
            f"{agent.name} has no snapshot yet. Any work is in {agent.attempt.folder}, or saved from there."
        )
    return f"{agent.name} changed nothing."
