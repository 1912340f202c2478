"""What an agent is told besides its task: its situation, and its children's receipts, in bounded text."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice

from fanfold.core.schemas import as_json_schema
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import listing, one_line
from fanfold.core.values import RECEIPTS_CHARS
from fanfold.fleet.resolve import Spec
from fanfold.formats.prompts import Prompts

_MOST_SIBLINGS = 30
_UPSTREAM_CHARS = 16_000
_ANNOUNCED_CHARS = 1_000
_MOST_LISTED = 50

prompt = Prompts(__file__)


def briefing(
    spec: Spec,
    checks: Sequence[str],
    agent: AgentState,
    upstream: Sequence[AgentState],
    state: RunState,
    situation: str | None,
) -> str:
    """What all agents share comes first, so that providers can cache it. `situation` replaces that part."""
    lists = {
        "checks": [f"`{check}`" for check in checks],
        "owns": list(spec.task.owns),
        "siblings": [] if spec.read_only or not agent.decides else _siblings(agent, state),
        "upstream": _summaries(upstream),
    }
    parts = [prompt(name, lines) for name, lines in lists.items() if lines]
    if (schema := as_json_schema(spec.task.schema)) is not None:
        parts.append(prompt("schema", schema=json.dumps(schema, ensure_ascii=False)))
    standing = [situation or prompt("reading" if spec.read_only else "writing"), spec.role.prompt]
    if agent.parent and not spec.duty:
        standing.append(prompt("child"))
    return "\n\n".join([*standing, *parts])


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


def receipts(children: Sequence[AgentState], patches: Mapping[str, str], most: int = RECEIPTS_CHARS) -> str:
    """`most` bounds the answers and patches together. The whole never passes `RECEIPTS_CHARS`."""
    listed = children[:_MOST_LISTED]
    heading_chars = RECEIPTS_CHARS // 2 // max(len(listed), 1)
    headings = [_heading(child)[:heading_chars] for child in listed]
    more = (
        [f"And {len(children) - len(listed)} more. Wait for them by name."] if children[len(listed) :] else []
    )
    room = RECEIPTS_CHARS - sum(map(len, headings + more)) - 4 * len(listed)
    share = room // max(len(listed), 1)
    parts = []
    for child, heading in zip(listed, headings, strict=True):
        patch = patches.get(child.id, "")
        answer = _answer(child, min(share // 2 if patch else share, max(most // len(listed), 100)))
        patch = _cut(
            patch, share - len(answer), f"read the rest with ReadOutput(agent://{child.id}, patch=true)"
        )
        parts.append("\n".join(filter(None, [heading, answer, patch])))
    return "\n\n".join(parts + more)


def announcement(child: AgentState) -> str:
    ending = f"Your background agent has ended. {_heading(child)}"
    return "\n".join(filter(None, [ending, _answer(child, _ANNOUNCED_CHARS)]))


def child_list(children: Sequence[AgentState]) -> str:
    """One line a child."""
    lines = [one_line(_heading(child), 300) for child in children[:_MOST_LISTED]]
    if more := len(children) - len(lines):
        lines.append(f"And {more} more.")
    return "\n".join(lines) or "You have started no agents."


def _heading(child: AgentState) -> str:
    end = child.end
    who = f"{child.nickname} ({one_line(child.name.rpartition('/')[2], 40)}, agent://{child.id})"
    if not end:
        return f"{who}: still {child.status}."
    files = listing([one_line(change.path, 80) for change in child.files], 10)
    if end.merge == "merged":
        change = f" Its change is now in your files: {files}."
    elif end.merge:
        change = " Nothing was applied: make its change yourself from this patch, or send it a FollowUp."
    elif files:
        change = (
            f" Wait for it to apply its change to {files}."
            if end.ok
            else f" Not applied: its work on {files}."
        )
    else:
        change = ""
    why = f" {one_line(end.reason.message, 400)}" if end.reason else ""
    return f"{who}: {end.merge if end.merge == 'conflict' else end.status}.{why}{change}"


def _answer(child: AgentState, room: int) -> str:
    summary = child.answer.summary if child.end and child.answer else ""
    return _cut(summary, room, f"read the rest with ReadOutput(agent://{child.id})")


def _cut(text: str, room: int, advice: str) -> str:
    if len(text) <= room:
        return text
    note = f"… [cut; {advice}]"
    return (text[: max(room - len(note), 0)] + note)[:room]


def cut_middle(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return f"{text[: room // 2]}\n[{len(text) - room:,} characters cut]\n{text[-(room // 2) :]}"
