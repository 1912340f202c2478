"""Everything that happens in a run. The journal stores these, and every view is folded from them.

Class and field names are the stored format: add fields with defaults, and rename nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import time
from typing import Any, Literal

from fanfold.core.values import (
    Branch,
    CheckResult,
    Duty,
    FileChange,
    Json,
    Merge,
    Reason,
    Resolved,
    Review,
    RunStatus,
    Status,
    Usage,
    Word,
    is_ok,
)

Phase = Literal[
    "after", "queued", "preparing", "working", "waiting", "checking", "landing", "retrying", "held"
]
TurnKind = Literal["work", "plan", "talk"]
Reminder = Literal["no_change", "tool_call", "resumed"]


@dataclass(frozen=True, slots=True)
class Event:
    at: float = field(default_factory=time, kw_only=True)


Emit = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class RunOpened(Event):
    """A coordinator took the run: at its start, and at each resume."""

    run: str
    folder: str
    settings: Json
    base: str | None = None
    head: str | None = None
    """With uncommitted changes included in the base, the commit that they were made on."""
    source: Json | None = None
    """Where the tasks came from, in whatever form the front door needs to read them again."""
    onto: str | None = None
    """The user's branch that the base came from."""
    tag: str = ""
    """Distinguishes the run from other people's runs with the same id."""
    drops: bool = False
    """It is opened only to drop tasks, so its agents stay as they ended."""


@dataclass(frozen=True, slots=True)
class Announced(Event):
    """A line for the user: the run's base, workers, isolation and limits, or a step under way."""

    text: str
    about: Literal["limits"] | None = None


@dataclass(frozen=True, slots=True)
class Noticed(Event):
    """Something that the user should know and might not expect."""

    text: str
    agent: str | None = None
    about: Literal["flaky_check"] | None = None


@dataclass(frozen=True, slots=True)
class Spawned(Event):
    """The agent is queued. After a resume or a follow-up it already has a history."""

    agent: str
    name: str
    task: Json
    parent: str | None = None
    nickname: str = ""
    start: str | None = None
    """For a child, its parent's files as a commit. Any other agent starts from the tip."""
    duty: Duty | None = None
    risk: str | None = None
    member: str | None = None
    """The member of a team whose turn this is."""
    writes: bool = False
    """It is expected to change files, so the run fails if nothing lands."""
    mends: tuple[str, ...] = ()
    """The failures that it is for."""


@dataclass(frozen=True, slots=True)
class Rated(Event):
    """The task's files show a greater risk than its prompt did."""

    agent: str
    risk: str


@dataclass(frozen=True, slots=True)
class Approved(Event):
    """A person has approved a task that `--gate`, what it does to tests, or its own word has blocked."""

    agent: str


@dataclass(frozen=True, slots=True)
class Added(Event):
    """A person has added a task, which is part of the run at every later opening too."""

    task: Json


@dataclass(frozen=True, slots=True)
class Rebasing(Event):
    """The run is to move onto this commit once the check has passed there, or with None is no longer to."""

    base: str | None


@dataclass(frozen=True, slots=True)
class Dismissed(Event):
    """A person has stopped or dropped the task by name. It stays so until it is `Reopened`."""

    agent: str
    how: Literal["stopped", "dropped"]


@dataclass(frozen=True, slots=True)
class Reopened(Event):
    """A person wants more of a task. What it has landed stays until its next change replaces that."""

    agent: str
    afresh: bool = False
    """It starts without its files and its memory."""


@dataclass(frozen=True, slots=True)
class Imported(Event):
    """The task's work is now `branch`, whose snapshot follows. `text` is its commit message."""

    agent: str
    branch: Branch
    text: str


@dataclass(frozen=True, slots=True)
class Excused(Event):
    """A reviewer accepts what the agent's latest work does to the tests, or to other tasks' work."""

    agent: str


@dataclass(frozen=True, slots=True)
class Phased(Event):
    """A workflow has begun a part of its work."""

    title: str


@dataclass(frozen=True, slots=True)
class Returned(Event):
    """What a workflow's `main` returned, as JSON values."""

    value: Any


@dataclass(frozen=True, slots=True)
class Pushing(Event):
    """`commit` may be on the remote from now on."""

    commit: str


@dataclass(frozen=True, slots=True)
class Proposed(Event):
    """`commit` was pushed to `branch`, which has the pull request at `url`."""

    branch: str
    commit: str
    url: str
    digest: str = ""
    """Of its title and text."""
    comments: int = 0
    """How many comments hold what its body could not."""
    withdrawn: bool = False
    """Its work has left the result, so the run closes it."""


@dataclass(frozen=True, slots=True)
class Relayed(Event):
    """These comments and CI failures of the run's pull requests have been passed on."""

    keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Heartbeat(Event):
    """The agent is still at work. `at` is when it was last active."""

    agent: str


@dataclass(frozen=True, slots=True)
class Mailed(Event):
    agent: str
    number: int
    text: str
    about: str | None = None
    """The child whose end this announces."""
    sender: str | None = None
    """The agent that wrote it, if one did."""


@dataclass(frozen=True, slots=True)
class Delivered(Event):
    agent: str
    numbers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Planned(Event):
    """The agent has said why it needs many children."""

    agent: str
    plan: Json


@dataclass(frozen=True, slots=True)
class Collected(Event):
    """The child's change is in its parent's tree, unless it conflicts there."""

    agent: str
    conflicts: tuple[str, ...] = ()
    resolved: tuple[Resolved, ...] = ()


@dataclass(frozen=True, slots=True)
class Uncollected(Event):
    """The child's parent has started afresh, without the child's change."""

    agent: str


@dataclass(frozen=True, slots=True)
class Progressed(Event):
    agent: str
    phase: Phase
    detail: str = ""


@dataclass(frozen=True, slots=True)
class AttemptStarted(Event):
    agent: str
    number: int
    folder: str
    start: str | None = None
    """The commit that the agent's change is measured from."""
    carried: str | None = None
    """Earlier work that the tree starts with, as a commit on `start`."""
    conflicts: tuple[str, ...] = ()
    """Files of the carried work that are still in conflict."""
    feedback: str | None = None
    """The fault that this attempt is to repair."""
    ignored: str | None = None
    """A commit that adds an earlier attempt's ignored files. The tree starts with them, still ignored."""
    asked_about_ignored: bool = False
    """This attempt or an earlier one has asked the agent about its ignored files."""
    worker: str | None = None
    """Its kind, without the command line or function that may follow a colon."""
    model: str | None = None
    provider: str | None = None
    role: str | None = None
    account: str | None = None
    """Who pays for it, if it uses a model. A hold applies to all the agents of one account."""
    reminder: Reminder | None = None
    """Why the agent is asked to go on, when nothing has been judged. This is no repair."""
    moved: str | None = None
    """With `conflicts`, the work as it was before it was moved onto `start`."""


@dataclass(frozen=True, slots=True)
class Placed(Event):
    """A cluster's node has taken the latest attempt."""

    agent: str
    node: str
    folder: str = ""


@dataclass(frozen=True, slots=True)
class Heard(Event):
    """The node's reports on the latest attempt are recorded up to this number."""

    agent: str
    number: int


@dataclass(frozen=True, slots=True)
class CallRetried(Event):
    """A model call has failed with `code`, and will be made again."""

    agent: str
    code: str

    @property
    def description(self) -> str:
        return f"{self.code.replace('_', ' ')}, trying again"


@dataclass(frozen=True, slots=True)
class PlanSpent(Event):
    """The agent's subscription is used up, and its provider has begun to bill each call."""

    agent: str
    resets_at: float | None = None


@dataclass(frozen=True, slots=True)
class Held(Event):
    """The account is at a limit, or its provider is down. This replaces any earlier hold on it."""

    account: str
    provider: str
    reason: Reason
    resets_at: float | None = None
    until: float | None = None
    """When one agent may try again. None if the run will not wait."""
    waited: float = 0
    """Seconds for which the account has been held so far, with no answer."""
    probes: int = 0
    """The tries that have failed in that time."""


@dataclass(frozen=True, slots=True)
class Waiting(Event):
    """The agent waits for a hold on `account` to end, and has no slot meanwhile."""

    agent: str
    account: str


@dataclass(frozen=True, slots=True)
class Called(Event):
    """The agent's model has asked for a tool. Long arguments are cut."""

    agent: str
    tool: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Denied(Event):
    agent: str
    tool: str
    why: str


@dataclass(frozen=True, slots=True)
class Fetched(Event):
    """The agent's `WebFetch` has read the page at `url`."""

    agent: str
    url: str


@dataclass(frozen=True, slots=True)
class Spent(Event):
    """One attempt's usage so far. It replaces the attempt's earlier reports."""

    agent: str
    attempt: int
    usage: Usage


@dataclass(frozen=True, slots=True)
class Answered(Event):
    """The worker has ended and its output is stored."""

    agent: str
    summary: str
    sha256: str
    failure: Reason | None = None
    doubt: Reason | None = None
    value: Any = None
    objection: Reason | None = None
    """Why the answer is not accepted: it does not fit its schema, or a stop hook objects."""
    resets_at: float | None = None
    http_status: int | None = None
    word: Word | None = None
    owes_change: bool = False
    """The agent must change a file, or say why not."""


@dataclass(frozen=True, slots=True)
class Retried(Event):
    """The latest attempt failed, and the agent gets another."""

    agent: str
    fallback: bool = False
    """From now on it uses the run's fallback worker or model."""
    free: bool = False
    """The provider was at fault, so this is not one of the task's retries."""


@dataclass(frozen=True, slots=True)
class Snapshotted(Event):
    """The agent's work is `commit`, made on `start`. No commit means no change."""

    agent: str
    start: str | None
    commit: str | None
    files: tuple[FileChange, ...] = ()
    conflicts: tuple[str, ...] = ()
    """Files that a repair has left in conflict."""
    arbiter: str | None = None
    """The agent that moved the work onto `start`, if its author could not."""


@dataclass(frozen=True, slots=True)
class HooksPassed(Event):
    """The checkout's commit hooks accept `commit`, with `text` as its message."""

    agent: str
    commit: str
    text: str


@dataclass(frozen=True, slots=True)
class BatchFailed(Event):
    """A check has failed on these agents' work together. After a resume, one pass will not do for them."""

    agents: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Checked(Event):
    agent: str
    result: CheckResult


@dataclass(frozen=True, slots=True)
class Tested(Event):
    """How the run's check went on the base, or on a tip that may fail it."""

    commit: str
    exit_code: int
    has_results: bool = False
    failed: int = 0
    failing: tuple[str, ...] = ()
    """The first few of those that failed."""


@dataclass(frozen=True, slots=True)
class Flagged(Event):
    """Something about the agent's latest work that a person should look at."""

    agent: str
    flag: Reason


@dataclass(frozen=True, slots=True)
class Inspected(Event):
    """What git shows of the agent's latest work. Unlike a flag, none of it is held against the work."""

    agent: str
    edited_tests: tuple[FileChange, ...] = ()
    """Tests, fixtures and runner settings that were there before it."""
    removed_tests: tuple[str, ...] = ()
    binary: tuple[tuple[str, int], ...] = ()
    """The path and size of each binary file that it adds or edits."""


@dataclass(frozen=True, slots=True)
class Reviewed(Event):
    agent: str
    review: Review


@dataclass(frozen=True, slots=True)
class Judged(Event):
    """The verdict on the agent's latest work, and how the agent ends unless that work is repaired."""

    agent: str
    status: Status
    reason: Reason | None = None
    merge: Merge | None = None
    feedback: str | None = None
    """What to tell the agent, if it could repair the fault."""
    onto_tip: bool = False
    """A repair needs the work moved onto the tip first."""
    free: bool = False
    """Another try is not one of the agent's repairs, as when it has only lost a race."""
    merge_failed: bool = False
    """Its conflicts were merged by structure and failed the check, so they are the agent's to resolve."""


@dataclass(frozen=True, slots=True)
class Arbitrated(Event):
    """The agent's conflict is resolved, so its work is judged again."""

    agent: str


@dataclass(frozen=True, slots=True)
class Landed(Event):
    """The agent's change is part of the tip, which is now `commit`."""

    agent: str
    commit: str
    check: str | None = None
    """The task's own check, which the branch must pass from now on."""
    checked: bool = True
    """If not, `commit` is in the middle of a batch, and only the batch's end has passed."""
    staged: bool = False
    """The own checks of earlier tasks have yet to run on it. It is taken back unless it is `Confirmed`."""
    resolved: tuple[Resolved, ...] = ()
    branch: Branch | None = None
    replayed: bool = False
    """It is an earlier landing again, on a rewritten tip. The agent's latest work may be newer."""


@dataclass(frozen=True, slots=True)
class Kept(Event):
    """The reopened agent's work is what it has landed already."""

    agent: str


@dataclass(frozen=True, slots=True)
class Confirmed(Event):
    """The tip has passed the own check of every task that has landed."""


@dataclass(frozen=True, slots=True)
class Rewound(Event):
    """Only the first `landings` landings stand."""

    landings: int


@dataclass(frozen=True, slots=True)
class Published(Event):
    """The result branch points at `commit`, or there is none."""

    branch: str | None
    commit: str | None


@dataclass(frozen=True, slots=True)
class Ended(Event):
    agent: str
    status: Status
    reason: Reason | None = None
    merge: Merge | None = None
    reused: bool = False
    """It ended before the latest resume, and did not run again."""
    by_user: bool = False
    """The user stopped this agent by name."""

    @property
    def ok(self) -> bool:
        return is_ok(self.status, self.merge)


@dataclass(frozen=True, slots=True)
class Pausing(Event):
    """No further attempt or model call starts."""

    reason: Reason


@dataclass(frozen=True, slots=True)
class Stopping(Event):
    """Every agent is being stopped."""

    reason: Reason


@dataclass(frozen=True, slots=True)
class RunFailed(Event):
    """The run's own work has failed: a workflow, a team, the final check or a pull request."""

    reason: Reason


@dataclass(frozen=True, slots=True)
class CutShort(Event):
    """The program or team that starts the run's agents will not reach its end."""


@dataclass(frozen=True, slots=True)
class RunClosed(Event):
    status: RunStatus
    reason: Reason | None = None


@dataclass(frozen=True, slots=True)
class Applied(Event):
    """`commit` was brought into the user's checkout."""

    commit: str


@dataclass(frozen=True, slots=True)
class TeamEvent(Event):
    team: str


@dataclass(frozen=True, slots=True)
class Formed(TeamEvent):
    """At the team's start, and at each resume."""

    members: tuple[str, ...]
    writes: bool = False
    """It is expected to change files."""


@dataclass(frozen=True, slots=True)
class Listed(TeamEvent):
    """A task is on the team's list. With no `by`, the user gave it."""

    task: str
    prompt: str
    after: tuple[str, ...] = ()
    owner: str | None = None
    by: str | None = None
    subject: str = ""
    check: str | None = None


@dataclass(frozen=True, slots=True)
class Reserved(TeamEvent):
    task: str
    owner: str


@dataclass(frozen=True, slots=True)
class TurnBegan(TeamEvent):
    """A member's turn has begun. `turn` is its agent's id, and `opening` its first message."""

    turn: str
    member: str
    kind: TurnKind
    task: str | None
    opening: str


@dataclass(frozen=True, slots=True)
class TurnEnded(TeamEvent):
    """`words` are its summary, or why it failed. `unread` is mail that came too late for it."""

    turn: str
    ok: bool
    words: str
    unread: tuple[str, ...] = ()
    idle: bool = False
    """It could have changed files, and changed none."""
    dismissed: bool = False
    """The user stopped it."""


@dataclass(frozen=True, slots=True)
class Asked(TeamEvent):
    """The member has sent a message that may need a reply. `needed` means that it asked for one."""

    member: str
    needed: bool


@dataclass(frozen=True, slots=True)
class Cancelled(TeamEvent):
    tasks: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Handed(TeamEvent):
    """The member's mail up to this number has been given to one of its turns."""

    member: str
    letter: int


@dataclass(frozen=True, slots=True)
class Cleared(TeamEvent):
    """The lead's answer to a plan."""

    task: str
    approved: bool
    words: str


@dataclass(frozen=True, slots=True)
class Decided(TeamEvent):
    by: str
    what: str
    why: str
