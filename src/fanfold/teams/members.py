"""A team's members, and the spec of each turn that one takes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fanfold.core.errors import UsageError
from fanfold.core.events import TurnBegan
from fanfold.core.names import slug
from fanfold.core.risk import rate
from fanfold.core.task import Task
from fanfold.core.team_board import LEAD, Board
from fanfold.fleet import Coordinator, Spec

MOST_TEAMMATES = 32
_KEYS = ("role", "worker", "model", "isolation", "max_turns", "timeout", "repairs")

Keys = Mapping[str, Any]


async def members_of(
    coordinator: Coordinator, lead: Keys | None, teammates: Mapping[str, Keys] | Iterable[str]
) -> dict[str, Spec]:
    """Resolve each member's spec. Raises `UsageError` before any spend if one of them cannot run."""
    run = coordinator.run
    given = list(teammates.items()) if isinstance(teammates, Mapping) else [(name, {}) for name in teammates]
    names = [name for name, _ in given]
    if not 1 <= len(given) <= MOST_TEAMMATES or isinstance(teammates, str):
        raise UsageError("bad_team", f"A team needs a list of 1 to {MOST_TEAMMATES} teammates.")
    for name in names:
        if name == LEAD or name != slug(name) or names.count(name) > 1:
            raise UsageError(
                "bad_team",
                f"A teammate cannot be named {name!r}. Give each its own short name, in lower case.",
            )
    members = {}
    everyone = given if lead is None else [(LEAD, {"role": LEAD, **lead}), *given]
    for name, keys in everyone:
        if unknown := set(keys) - set(_KEYS):
            raise UsageError(
                "bad_team", f"{name} has the key {unknown.pop()!r}. Choose from: {', '.join(_KEYS)}."
            )
        spec = run.resolve({**keys, "prompt": "-", "name": name})
        if name == LEAD and spec.is_program:
            raise UsageError("bad_team", "A team's lead needs a model, and its worker has none.")
        coordinator.rules.check(spec)
        await run.check_worker(spec, None)
        # A teammate's failed task goes to another teammate instead, if there is one.
        retries = spec.retries if name == LEAD or len(given) == 1 else 0
        # Even a read-only member needs its own tree, to see what the team has merged.
        members[name] = replace(spec, retries=retries, role=replace(spec.role, own_tree=True))
    return members


def turn_spec(member: Spec, turn: TurnBegan, board: Board, name: str, goal: str) -> Spec:
    """The spec of one turn. Only a turn that works on a task may write."""
    listed = board.items[turn.task].listed if turn.task else None
    text = listed.prompt if listed else goal if turn.member == LEAD else "Read your mail"
    if listed and listed.subject and not member.is_program:
        text = f"{listed.subject}\n\n{text}"
    writes = turn.kind == "work" and not member.read_only
    check = listed.check if listed and turn.kind == "work" else None
    keys = {"prompt": text, "name": name, "read_only": None if writes else True, "check": check}
    task = Task.parse(member.task.given() | keys)
    first = turn.member == LEAD and next(iter(board.turns)) == turn.turn
    risk = rate(text) if turn.kind == "work" or first else None
    return replace(member, task=task, name=name, read_only=not writes, risk=risk)
