"""What an agent is told besides its task."""

import json
from collections.abc import Sequence
from itertools import islice

from fanfold.core.schemas import as_json_schema
from fanfold.core.state import AgentState, RunState
from fanfold.fleet.spec import Spec
from fanfold.formats.prompts import Prompts

_MOST_SIBLINGS = 30
_UPSTREAM_CHARS = 16_000

prompt = Prompts(__file__)


def briefing(
    spec: Spec, checks: Sequence[str], agent: AgentState, upstream: Sequence[AgentState], state: RunState
) -> str:
    """What all agents share comes first, so that providers can cache it."""
    lists = {
        "checks": [f"`{check}`" for check in checks],
        "owns": list(spec.task.owns),
        "siblings": [] if spec.read_only or not agent.decides else _siblings(agent, state),
        "upstream": _summaries(upstream),
    }
    parts = [prompt(name, lines) for name, lines in lists.items() if lines]
    if (schema := as_json_schema(spec.task.schema)) is not None:
        parts.append(prompt("schema", schema=json.dumps(schema, ensure_ascii=False)))
    own = spec.seat.briefing if spec.seat else None
    standing = [own or prompt("reading" if spec.read_only else "writing"), spec.role.prompt]
    return "\n\n".join([*standing, *[prompt("child")] * bool(agent.parent and not spec.duty), *parts])


def _siblings(own: AgentState, state: RunState) -> list[str]:
    tasks = (agent for agent in state.agents.values() if agent is not own and not agent.parent)
    others = list(islice(tasks, _MOST_SIBLINGS + 1))
    lines = [
        f"{agent.name} (owns {', '.join(agent.task['owns'])})" if agent.task.get("owns") else agent.name
        for agent in others[:_MOST_SIBLINGS]
    ]
    return [*lines, "and more"] if len(others) > len(lines) else lines


def _summaries(upstream: Sequence[AgentState]) -> list[str]:
    share = _UPSTREAM_CHARS // (len(upstream) or 1)
    summaries = ((agent.name, agent.answer.summary if agent.answer else "") for agent in upstream)
    return [f"{name}: {text[:share]}{' [cut]' if len(text) > share else ''}" for name, text in summaries]
