"""A run's report, cut to a size that a host's context can take."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

from fanfold.core.attention import attention
from fanfold.core.report import item_json, receipt_json, report
from fanfold.core.state import RunState
from fanfold.core.values import Json
from fanfold.core.waiting_for_user import needs

MOST_CHARS = 24_000
_MOST_ITEMS = 10
_LEAST_SHARE = 1_000
_WHOLE = ("name", "id", "parent", "output", "sha256", "commit", "tree")


def bounded(state: RunState, offset: int = 0) -> Json:
    """The tasks from `offset` on, as many as fit."""
    agents = state.ordered()
    failed = [agent.name for agent in agents if agent.end and not agent.end.ok and not agent.parent]
    head = {**report(replace(state, agents={})), "needs": needs(state), "not_ok": failed}
    head["attention"] = [item_json(item) for item in attention(state)[:_MOST_ITEMS]]
    head = _fitted(head, MOST_CHARS // 4)
    head |= {"total_tasks": len(agents), "counts": dict(Counter(agent.status for agent in agents))}
    room = MOST_CHARS - size(head) - 50
    share, tasks = max(room // max(len(agents) - offset, 1) - 2, _LEAST_SHARE), list[Json]()
    for agent in agents[offset:]:
        task = _fitted(receipt_json(agent.receipt()), share)
        room -= size(task) + 2
        if room < 0 and tasks:
            break
        tasks.append(task)
    end = offset + len(tasks)
    return {**head, "tasks": tasks, "next_offset": end if end < len(agents) else None}


def size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False))


def _fitted(whole: Json, room: int) -> Json:
    """Shorten a report to `room` characters. `value` is kept or dropped whole, since a part would mislead."""
    fitted = whole
    if size(fitted) > room and size(whole["value"]) > room // 2:
        fitted = whole = {**whole, "value": None, "cut": True}
    chars = 2_000
    while size(fitted) > room and chars >= 50:
        fitted = {**_clipped(whole, chars), "value": whole["value"], "cut": True}
        chars //= 2
    return fitted


def _clipped(value: Any, chars: int) -> Any:
    match value:
        case str() if len(value) > chars:
            return value[:chars] + "…"
        case list():
            return [_clipped(item, chars) for item in value[: max(chars // 25, 2)]]
        case dict():
            return {key: item if key in _WHOLE else _clipped(item, chars) for key, item in value.items()}
    return value
