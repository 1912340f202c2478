"""Which of a session's waiting messages its next turn takes."""

from collections.abc import Sequence
from itertools import takewhile

from fanfold.gateway.records import Message

MOST_WAITING = 20
QUIET_SECONDS = 0.5
"""How long `collect` waits for more."""


def next_turn(waiting: Sequence[Message]) -> list[Message]:
    """Always the first. Others join it only in order, and only if one answer can serve them all."""
    first = waiting[0]
    alike = list(takewhile(lambda other: together(first, other), waiting))
    joins = [other.mode != "followup" for other in alike[1:]]
    # An interruption takes along all that it has overtaken.
    overtaken = max((at for at, other in enumerate(alike) if other.mode == "interrupt"), default=0)
    return alike[: 1 + overtaken + len(list(takewhile(bool, joins[overtaken:])))]


def together(one: Message, other: Message) -> bool:
    return one is other or (one.thread == other.thread and not (one.quiet or other.quiet))
