"""An assignment, with what the Codex worker has found out about its place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fanfold.core.protocols import Assignment


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch(Assignment):
    own_sandbox: bool
    """Codex's own sandbox is on. It is off only inside a sandbox of fanfold's in which it cannot start."""
    altered: bool
    """The tree's `.codex` differs from the checkout's, so Codex must not load it."""
    altered_servers: Sequence[str]
    """The user's MCP servers whose files differ from the checkout's, so that they must not start."""
    opened: Sequence[Path]
    """The folders of the tree that Codex would keep read-only."""
    scripts: list[Path] = field(default_factory=list)
    """What the user's hooks run in the tree, if the role may not change it. Codex tells which hooks."""
