"""The ignored files that a snapshot kept beside an agent's change."""

from dataclasses import dataclass

from fanfold.core.refs import Refs
from fanfold.core.state import AgentState
from fanfold.core.text import listing, one_line
from fanfold.trees.repository import Repository
from fanfold.trees.snapshot import IGNORED


@dataclass(frozen=True, slots=True)
class IgnoredFiles:
    ref: str
    commit: str
    paths: tuple[str, ...]

    def notice(self, name: str) -> str:
        return (
            f"Git ignores {listing(self.paths, 20)}, which {name} wrote or refers to, so its change"
            f" leaves that out. To take it: git cherry-pick {self.ref}"
        )


def find(repo: Repository, run: str, agent: AgentState) -> IgnoredFiles | None:
    """The ignored files of the agent's latest attempt. Blocks."""
    assert agent.attempt
    ref = Refs(run).attempt(agent.id, agent.attempt.number) + IGNORED
    commit = repo.values_of([ref])[ref]
    if not commit and agent.attempt.ignored and (agent.failure or not agent.answered):
        ref = commit = agent.attempt.ignored  # The attempt may have ended before they were restored.
    if not commit:
        return None
    return IgnoredFiles(ref, commit, tuple(one_line(f.path, 200) for f in repo.changes(f"{commit}^", commit)))
