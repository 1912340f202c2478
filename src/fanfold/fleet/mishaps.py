"""Failures of the machine under an agent, as opposed to failures of the agent."""

import errno
import os

from fanfold.core.values import Reason

_CODES = ("git", "tree", "system", "disk_full")
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
"""For the code `system`, whose message is a bare `OSError`."""


def is_mishap(reason: Reason | None) -> bool:
    return bool(reason and reason.code in _CODES)


def full_disk(reason: Reason | None, run: str) -> Reason | None:
    """Why the whole run must stop, if it must: the next agent would be paid for work that cannot be kept."""
    if reason and (
        reason.code == "disk_full"
        or (reason.code == "system" and any(words in reason.message for words in _NO_ROOM))
    ):
        return Reason("disk_full", f"{reason.message}\nMake room, then: fanfold resume {run}")
    return None
