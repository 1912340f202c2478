"""What another command may ask of a live run."""

from collections import defaultdict

from fanfold.core.attention import awaits_approval
from fanfold.core.errors import UsageError
from fanfold.core.events import Approved
from fanfold.core.state import AgentState
from fanfold.core.values import Json, Reason
from fanfold.fleet.agent import Agent
from fanfold.fleet.family import DISMISSED
from fanfold.fleet.run import Run

_BY_THE_USER = "stopped by the user"


def users_stop(agent: AgentState) -> Reason | None:
    """Why the agent ended, if the user stopped it."""
    reason = agent.end.reason if agent.end else None
    return reason if reason and reason.message == _BY_THE_USER else None


def obey(run: Run, order: Json) -> Json:
    if order.get("command") == "approve":
        return _approve(run, order.get("agent", ""))
    agent = run.agents.get(order.get("agent", ""))
    if "agent" in order and (not agent or agent.state.end):
        raise UsageError("not_going", "That agent is not going.")
    match order.get("command"), agent:
        case "stop", None:
            run.stop(Reason("stopped", "stopped by `fanfold stop`"))
        case "stop", _ if agent:
            agent.stop(Reason(DISMISSED if agent.parent else "stopped", _BY_THE_USER))
        case "pause", None:
            run.spending.pause(Reason("paused", "paused by `fanfold pause`"))
        case "send", _ if agent:
            agent.send(order["text"], order.get("from"))
        case _:
            raise UsageError("bad_request", "The run does not know that command.")
    return {}


def _approve(run: Run, name: str) -> Json:
    state, agent = run.state.agents.get(name), run.agents.get(name)
    if state and not agent:
        return {"later": True}  # The run is still opening.
    if not (agent and awaits_approval(agent.state)):
        raise UsageError("not_blocked", "That task does not wait for approval.")
    conducted = bool(run.own_work and not run.own_work.done())
    if run.state.status != "running" or not (
        conducted or any(not each.state.end for each in run.agents.values())
    ):
        return {"later": True}  # It is closing, and would not wait for another agent.
    run.emit(Approved(name))
    if conducted:  # A workflow or a reduce has had the receipt, and will not ask again until a resume.
        return {"started": False}
    again = _with_those_skipped_for(run, agent)
    for each in again:
        run.enrol(each.state.id, each.spec)
    for each in again:
        Agent(run, each.spec, each.state, each.upstream)
    return {"started": True}


def _with_those_skipped_for(run: Run, first: Agent) -> list[Agent]:
    skipped_after = defaultdict[str, list[Agent]](list)
    for agent in run.agents.values():
        for above in agent.upstream if agent.state.status == "skipped" else ():
            skipped_after[above.id].append(agent)
    found = [first]
    for agent in found:
        found += skipped_after.pop(agent.state.id, [])
    return list(dict.fromkeys(found))
