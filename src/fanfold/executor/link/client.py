"""The agent's end of a link, for `fanfold` typed in its shell.

A link is written `SOCKET#TOKEN`. A connection opens with the line `TOKEN KIND`. After `mcp` it carries
that protocol; after `ask` or `hook`, one JSON line each way.
"""

import os
from contextlib import suppress

from fanfold.core import json_lines
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.values import Json

VARIABLE = "FANFOLD_LINK"
MESSAGE_BYTES = 2**20
TASKS_BYTES = 32 * 2**20


def enclosing_link() -> str | None:
    """The link of the agent that this process runs under, if any."""
    if link := os.environ.get(VARIABLE):
        return link
    import psutil

    # A command can clear its environment or daemonise, but its guardian remains an ancestor.
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            with suppress(psutil.Error):
                guards = any(word.endswith("fanfold/isolation/guardian.py") for word in ancestor.cmdline())
                if guards and (link := ancestor.environ().get(VARIABLE)):
                    return link
    return None


def ask(link: str, request: Json) -> Json:
    """Send `{"tool", "arguments"}` or `{"tasks", "plan"}`, and wait. `{}` asks who the caller is."""
    address, _, token = link.rpartition("#")
    line = json_lines.encode(request, escape=False)
    check_size(len(line) - 1, TASKS_BYTES)
    try:
        reply = json_lines.request(address, os.fsencode(f"{token} ask\n") + line)
    except OSError as error:
        raise UsageError(
            "no_link",
            f"This shell belongs to an agent, but cannot reach that agent's run ({error.strerror or error}). "
            "A sandbox may be in the way. To delegate, use the Agent tool; otherwise do the work yourself.",
        ) from None
    if reply is None:
        raise FanfoldError(
            "link_closed", "The agent that this shell belongs to ended before the answer came."
        )
    return reply


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise UsageError(
            "too_large",
            f"This request holds {size:,} bytes, and the limit is {limit:,}. "
            "Put long text in a file, and name the file instead.",
        )
