"""The interface of a sandbox back end, which enforces a `Policy`."""

import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from fanfold.core.protocols import Needs
from fanfold.isolation.sandbox.policy import Policy


class UnavailableError(Exception):
    """A back end cannot do this here. The text says why, as a clause."""


class Backend(Protocol):
    name: str
    mounts: bool

    def notices(self, network: bool) -> tuple[str, ...]:
        """What it cannot enforce of a policy with or without the network."""

    def confine(
        self, policy: Policy, needs: Needs, folder: Path
    ) -> AbstractAsyncContextManager[Sequence[str]]:
        """The prefix for each command that starts in `folder`. Raises `UnavailableError`."""


def script(name: str) -> list[str]:
    """The command line of a program in this package, which nothing in the tree or environment can alter."""
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name(name))]
