"""Ten ports that no other agent on this machine is given."""

import random
import socket
from contextlib import ExitStack

from fanfold.core.errors import FanfoldError

COUNT = 10
_BLOCKS = range(20_000, 32_000, COUNT + 1)  # Below the ports that systems hand out by themselves.


def reserve_ports(holding: ExitStack) -> range:
    """The port after the ten stays bound, as a lock that every run sees and that dies with its process."""
    for first in random.sample(_BLOCKS, len(_BLOCKS)):
        with ExitStack() as trying:
            try:
                _bind(first + COUNT, trying)
                with ExitStack() as probes:
                    for port in range(first, first + COUNT):
                        _bind(port, probes)
            except OSError as error:
                failure = error
                continue
            holding.enter_context(trying.pop_all())
            return range(first, first + COUNT)
    raise FanfoldError("no_ports", f"No {COUNT} free ports are left for an agent ({failure}). Lower --jobs.")


def _bind(port: int, stack: ExitStack) -> None:
    stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
