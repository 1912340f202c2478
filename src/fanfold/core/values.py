"""What a run reports: usage, reasons, check results and receipts."""

from dataclasses import dataclass
from typing import Any, Literal

from fanfold.core.codes import WITHHELD

Json = dict[str, Any]

Status = Literal[
    "queued",
    "running",
    "waiting",
    "done",
    "unchanged",
    "failed",
    "blocked",
    "skipped",
    "paused",
    "stopped",
    "dropped",
]
RunStatus = Literal["running", "done", "failed", "paused", "stopped"]
Duty = Literal["review", "arbitrate", "reduce", "record"]
"""Why fanfold itself has started an agent."""
Merge = Literal["merged", "conflict", "rejected"]
WordKind = Literal["done", "unneeded", "question", "partial", "cannot", "tool_call"]

SUMMARY_CHARS = 2_000
RECEIPTS_CHARS = 16_000
"""All the receipts, or all the mail, that an agent is given at once."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens and their cost. Input includes cached tokens. An unknown cost is None, never 0."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    estimated: bool = False
    """Whether some of it is fanfold's estimate, for a call whose usage the server did not report."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def unpriced(self) -> bool:
        return self.cost_usd is None and self.tokens > 0

    def __add__(self, other: "Usage") -> "Usage":
        costs = [part.cost_usd for part in (self, other) if part.cost_usd is not None]
        known = costs and not (self.unpriced or other.unpriced)
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            sum(costs) if known else None,
            self.estimated or other.estimated,
        )


@dataclass(frozen=True, slots=True)
class Reason:
    """Why an agent is not `ok`: a stable code for programs and a message for people."""

    code: str
    message: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", str(self.code))  # Reports hold plain strings, not `Code` members.


@dataclass(frozen=True, slots=True)
class Word:
    """What an agent's final answer says of its task. `tool_call` is an answer that was meant as a call."""

    kind: WordKind
    text: str

    @property
    def withholds(self) -> bool:
        return self.kind in WITHHELD


@dataclass(frozen=True, slots=True)
class CheckResult:
    """A check that fanfold ran, and the git tree that it ran on."""

    command: str
    exit_code: int
    tree: str | None
    failing: tuple[str, ...] = ()
    """The first few tests that failed."""
    passed: int | None = None
    failed: int | None = None
    """How many single results passed and failed. None if the check gave none."""


@dataclass(frozen=True, slots=True)
class FileChange:
    """One file of a change. A binary file counts no lines."""

    path: str
    added: int = 0
    removed: int = 0


@dataclass(frozen=True, slots=True)
class Resolved:
    """A file in which git saw a conflict, and fanfold settled it with no model."""

    path: str
    how: Literal["structure", "regenerated"]
    lines: tuple[int, ...] = ()
    """Where the conflicts were, in the file as it was merged."""

    def __str__(self) -> str:
        if self.how == "regenerated":
            return f"{self.path} was made again"
        at = f" at line{'s' * (len(self.lines) > 1)} {', '.join(map(str, self.lines))}" if self.lines else ""
        return f"{self.path} was merged by structure{at}"


@dataclass(frozen=True, slots=True)
class Branch:
    """Commits that a person or another tool has made: those of `head` that `fork` lacks."""

    ref: str
    fork: str
    head: str
    authors: tuple[str, ...] = ()
    """Each as `Name <address>`, the latest first."""
    keeps_history: bool = False
    """It lands as a merge commit where it can. Otherwise it is squashed, under its authors' names."""
    from_result: bool = False
    """It was made from one of the run's tips, so its history holds other tasks' work."""


@dataclass(frozen=True, slots=True)
class Review:
    """A reviewer's verdict on the change in `commit`, whose patch has the digest `sha256`."""

    reviewer: str
    commit: str
    sha256: str
    approved: bool
    findings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    """What it noticed that does not hold the change back."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """How an agent ended. The full output is at `output`; `sha256` is that of its UTF-8 bytes."""

    name: str
    id: str
    status: Status
    parent: str | None = None
    nickname: str = ""
    reason: Reason | None = None
    summary: str = ""
    value: Any = None
    output: str | None = None
    sha256: str | None = None
    commit: str | None = None
    files: tuple[str, ...] = ()
    merge: Merge | None = None
    checks: tuple[CheckResult, ...] = ()
    usage: Usage = Usage()
    risk: str | None = None
    review: Review | None = None
    flags: tuple[Reason, ...] = ()
    pages: tuple[str, ...] = ()
    node: str | None = None
    resolved: tuple[Resolved, ...] = ()

    @property
    def ok(self) -> bool:
        return is_ok(self.status, self.merge)


def is_ok(status: Status, merge: Merge | None) -> bool:
    return status in ("done", "unchanged") and merge not in ("conflict", "rejected")
