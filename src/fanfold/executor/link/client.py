"""The agent's end of a link, for `fanfold` typed in its shell.

A link is written `SOCKET#TOKEN`. A connection opens with the line `TOKEN KIND`. After `mcp` it carries
that protocol; after `ask`, one JSON line each way.
"""

import json
import os
import socket
from contextlib import suppress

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

    # Whatever a command does to its environment or its parentage, its guardian stays above it.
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
    body = json.dumps(request, ensure_ascii=False).encode(errors="replace")
    check_size(len(body), TASKS_BYTES)
    try:
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(address)
            with suppress(BrokenPipeError):  # A refusal may come before the request is all sent.
                line.sendall(os.fsencode(f"{token} ask\n") + body + b"\n")
            answer = line.makefile("rb").readline()
    except OSError as error:
        raise UsageError(
            "no_link",
            f"This shell belongs to an agent, but cannot reach that agent's run ({error.strerror or error}). "
            "A sandbox may be in the way. To delegate, use the Agent tool; otherwise do the work yourself.",
        ) from None
    if not answer.endswith(b"\n"):
        raise FanfoldError(
            "link_closed", "The agent that this shell belongs to ended before the answer came."
        )
    reply: Json = json.loads(answer)
    if error_ := reply.get("error"):
        raise (UsageError if error_["usage"] else FanfoldError)(error_["code"], error_["message"])
    return reply


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise UsageError(
            "too_large",
            f"This request holds {size:,} bytes, and the limit is {limit:,}. "
            "Put long text in a file, and name the file instead.",
        )
