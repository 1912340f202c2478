"""The git refs of a run. No task's name gives the component `_`, so the private refs clash with none."""

from dataclasses import dataclass

from fanfold.core.names import ref_part


@dataclass(frozen=True, slots=True)
class Refs:
    run: str

    @property
    def prefix(self) -> str:
        return f"refs/fanfold/{self.run}/"

    @property
    def old_tips(self) -> str:
        """The prefix of the tips that have been rewritten."""
        return self.private("old-tips/")

    def task(self, name: str) -> str:
        """The task's latest work."""
        return self.prefix + ref_part(name)

    def attempt(self, agent: str, number: int) -> str:
        """One attempt's work. Unlike the task's ref, nothing ever overwrites it."""
        return f"{self.attempts(agent)}{number}"

    def attempts(self, agent: str) -> str:
        """The prefix of an agent's attempt refs."""
        return self.private(f"attempts/{agent}-")

    def private(self, name: str) -> str:
        return f"{self.prefix}_/{name}"


def exchange_name(run: str, tag: str) -> str:
    """The run's name on a cluster and its exchange. The tag keeps it apart from other people's runs."""
    return f"{run or 'unopened'}-{tag}"
