"""Keeping the sessions of agents that work in the user's own folder apart from the user's."""

from collections.abc import Iterable
from contextlib import suppress

from fanfold.workers.claude.login import claude_home


def set_apart(sessions: Iterable[str]) -> None:
    """Move them out of reach of `claude --continue`. `--resume` finds them in any folder. Blocking."""
    apart = claude_home() / "projects/fanfold"
    for session in sessions:
        for path in list(apart.parent.glob(f"*/{session}.jsonl")):
            with suppress(OSError):
                apart.mkdir(mode=0o700, exist_ok=True)
                path.rename(apart / path.name)
