"""Noticing an agent that goes in circles."""

from collections import deque

ROUNDS = 8
LONGEST_CIRCLE = 3


class LoopDetector:
    """Results count too: polling something that changes is progress."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=ROUNDS * LONGEST_CIRCLE)

    def circling(self, tool: str, arguments: str, result: str) -> bool:
        """Note a call, and say whether the same few have now given the same results `ROUNDS` times over."""
        self._recent.append(hash((tool, arguments, result)))
        recent = list(self._recent)
        return any(
            recent[-size * ROUNDS :] == recent[-size:] * ROUNDS for size in range(1, LONGEST_CIRCLE + 1)
        )
