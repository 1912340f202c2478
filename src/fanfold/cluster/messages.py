"""Messages between coordinators and nodes. Raise `PROTOCOL` with any change that is not an addition."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

from fanfold.core.results import Results
from fanfold.core.values import Json, Reason
from fanfold.executor.protocol import AttemptRequest, AttemptResult, Requirements

PROTOCOL = 3
PRESENCE = "fanfold-nodes"
"""The task queue that every node polls, only so that Temporal can list them."""


def node_queue(node: str) -> str:
    return f"fanfold-node-{node}"


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeInfo:
    """A node's name and capabilities."""

    node: str
    protocol: int
    jobs: int
    workers: tuple[str, ...]
    isolations: tuple[str, ...]
    labels: tuple[str, ...]
    keys: tuple[str, ...]
    """The names of the model keys that it has."""
    draining: bool = False

    @property
    def pool(self) -> str:
        """Nodes with the same capabilities share a task queue, and Temporal chooses among them."""
        capabilities = ascii([self.protocol, self.workers, self.isolations, self.labels, self.keys])
        return f"fanfold-pool-{hashlib.sha256(capabilities.encode()).hexdigest()[:12]}"

    def lacks(self, requirements: Requirements) -> str | None:
        kind = (requirements.worker or "").partition(":")[0]
        if self.protocol != PROTOCOL:
            return "it runs another version of fanfold"
        if kind and kind not in self.workers:
            return f"it lacks the worker {kind}"
        acceptable = {requirements.isolation} if requirements.isolation else {"sandbox", "process"}
        if acceptable.isdisjoint(self.isolations):
            return f"it lacks the isolation {requirements.isolation or 'sandbox'}"
        return next(
            (f"it lacks the label {label}" for label in requirements.labels if label not in self.labels), None
        )


def checks_queue(pool: str) -> str:
    """Checks have their own queue, so that landing never waits behind attempts."""
    return f"{pool}-checks"


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInfo:
    """What a node must know of a run. It comes with every request."""

    name: str
    exchange: str
    prefix: str
    """The folder, within the repository, that the run was started in."""
    object_format: str
    settings: Json

    @property
    def queue(self) -> str:
        return f"fanfold-run-{self.name}"


@dataclass(frozen=True, slots=True)
class Directive:
    """The coordinator's instructions for one attempt, in reply to a report."""

    acknowledged: int = 0
    verdict: Literal["go", "stop", "later"] = "go"
    """`later`: a resumed coordinator has not yet rejoined the attempt."""
    halt_reason: Reason | None = None
    usd: float | None = None
    tokens: int | None = None
    """Its allowance: the totals up to which it may spend without asking again. None is no limit."""
    mail: str | None = None
    numbers: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class AttemptJob:
    request: AttemptRequest
    directive: Directive


@dataclass(frozen=True, slots=True)
class CheckJob:
    requirements: Requirements
    commit: str
    command: str | None
    """None only tries the setup."""
    edit: Literal["set_up", "bare"] | None = None
    """The reply is to have the files that the command leaves."""


@dataclass(frozen=True, slots=True)
class CheckReply:
    command: str = ""
    exit_code: int = 0
    output: str = ""
    seconds: float = 0
    results: Results | None = None
    edited: str | None = None


@dataclass(slots=True)
class Update:
    """One item of a report. It is resent until acknowledged, and its number prevents duplicates."""

    number: int
    kind: Literal["event", "log", "doing", "spent", "remember", "took"]
    body: Any


@dataclass(frozen=True, slots=True)
class Report:
    updates: list[Update]
    quiet: float
    """Seconds since it showed any sign of life."""


@dataclass(frozen=True, slots=True)
class FinalReport:
    """An attempt's last report. It goes through the exchange, with the work."""

    result: AttemptResult | None = None
    """None if it was stopped."""
    updates: list[Update] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ToolCall:
    attempt: str
    tool: str | None
    """None runs tasks from the agent's shell."""
    arguments: Json


@dataclass(frozen=True, slots=True)
class Advance:
    attempt: str
    checkpoint: str
    commit: str


def attempt_name(agent: str, number: int) -> str:
    return f"{agent}-{number}"
