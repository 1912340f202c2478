"""What the keys do to the run. Each call blocks, and returns a line that says how it went."""

from fanfold.core.errors import FanfoldError
from fanfold.core.state import AgentState
from fanfold.core.values import Json
from fanfold.runs import background
from fanfold.store.control import order, reply_to
from fanfold.store.runs import RunFolder


def message(folder: RunFolder, agent: AgentState, text: str) -> str:
    _give(folder, {"command": "send", "agent": agent.id, "text": text})
    return f"Sent. {agent.name} reads it at its next turn."


def stop(folder: RunFolder, agent: AgentState) -> str:
    _give(folder, {"command": "stop", "agent": agent.id})
    return f"Stopped {agent.name}. Its work is kept."


def approve(folder: RunFolder, agent: AgentState) -> str:
    if (reply := reply_to(folder, {"command": "approve", "agent": agent.id})) is None:
        background.resume(folder, approve=[agent.name])
        return f"Approved {agent.name}, and resumed the run in the background."
    if reply["started"]:
        return f"Approved {agent.name}."
    return f"Approved {agent.name}. It runs at the next resume: press r once the run has paused."


def resume(folder: RunFolder) -> str:
    background.resume(folder)
    return "Resumed the run in the background."


def _give(folder: RunFolder, request: Json) -> None:
    if not order(folder, request):
        raise FanfoldError("not_going", "The run is not going.")
