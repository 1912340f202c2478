"""The run options as flags. Only those that were typed count, so that files can supply the rest."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, Token

from fanfold.cli import STDIN
from fanfold.core.errors import UsageError

if TYPE_CHECKING:
    FileName = str
else:
    # `Path` makes shells complete file names. `str` keeps `./review`, a file, apart from the workflow.
    FileName = str | Path

# Without `n_tokens`, shell completion would expect a value after the flag.
Switch = Annotated[bool | None, Parameter(n_tokens=0)]


def file_or_stdin(_: type, tokens: Sequence[Token]) -> str:
    return "-" if tokens[0].value == STDIN else tokens[0].value


@Parameter(name="*")
@dataclass(kw_only=True)
class ResumeFlags:
    """
    Parameters
    ----------
    jobs
        How many agents work at once. Default: 8.
    check
        A command that each change, and the combined result, must pass.
    results
        The check's reports, in JUnit XML, TAP or SARIF, for a runner that is not known. May be repeated.
    baseline
        Tolerate the tests that fail on the base, and no other failure.
    expect_failing
        As --baseline, and the run succeeds only if no failure is left.
    edits_tests
        The tasks are meant to change or remove existing tests, so that needs no second opinion.
    setup
        A command that makes a fresh tree ready, such as "npm ci".
    worker
        claude, codex, gemini, opencode, acp:COMMAND, native or shell. Default: the first agent CLI on PATH.
    model
        A model's id or tier. anthropic:ID, openai:ID or openai-chat:ID selects the native worker.
        OpenCode takes PROVIDER/ID. A role's own model comes first.
    role
        The role of tasks that name none. List them with `fanfold roles`. Default: general-purpose.
    roles
        Another folder of role files. May be repeated.
    agents
        Roles as JSON, in Claude Code's form.
    context_window
        The native model's context, where it is not known. Older turns are summarised to fit.
    fallback
        A worker or model to go on with when an agent's own keeps failing.
    budget
        Dollars for the whole run. At the limit it pauses.
    max_tokens
        Tokens for the whole run. At the limit it pauses.
    max_agents
        Agents in the run. Default: 1000, not counting reviewers, arbiters and reducers.
    max_delegated
        Agents that other agents may start. Default: 32.
    max_depth
        How deep agents may nest, up to 5. 1 allows no delegation. Default: 3.
    lanes
        How many of a kind work at once, as role:NAME=N or provider:NAME=N. May be repeated.
    stall
        Seconds of silence before an attempt counts as stalled. Default: 900.
    max_wait
        The longest that a run waits for a usage limit to reset or an outage to end before it pauses.
        0 never waits. Default: 21600, six hours.
    alert
        A command to run after three failures in a row.
    notify
        A command to run when the run ends or needs you. It gets the JSON report on stdin.
    no_extra_usage
        Treat billing past a subscription as a usage limit, even with a --budget.
    withhold_key
        Hide exported API keys from agent CLIs, so that they bill your login.
    isolation
        task, thread, process, sandbox, container or vm. Default: sandbox, where the system has one.
    allow_write
        A path outside their trees that agents and checks may write. May be repeated.
    allow_read
        A hidden path, such as one in your home folder, that agents and checks may read. May be repeated.
    env
        A secret variable that agents and checks are given. May be repeated.
    no_network
        Agents' commands and checks get no network.
    allow_fetch
        A private host, address or network that WebFetch may reach. May be repeated.
    searxng
        A SearXNG server for WebSearch.
    memory
        For each agent's processes together, such as 4GB.
    cpus
        Cores for each agent.
    cpu_time
        Seconds of CPU for one command.
    image
        The container image, or the VM's initramfs.
    kernel
        The VM's kernel.
    cluster
        A Temporal server. Attempts and checks then run on its nodes.
    exchange
        With --cluster, a git remote that this machine and the nodes can all push to.
    labels
        What a node must have to take this run's tasks. May be repeated.
    max_turns
        Model calls in one attempt. Default: 100.
    timeout
        Seconds of work for one agent over all its attempts, and for one check or setup. Default: 3600.
    retries
        New attempts after a crash or stall. Default: 2.
    repairs
        New attempts after a failed check or a conflict. A lost race is not counted. Default: 2.
    review
        A role in which another agent must approve each change before it lands, such as reviewer.
    review_with
        The reviewer's worker or model. Default: the run's.
    arbiter
        The worker or model for a conflict that its author cannot repair, or none. Default: the author's.
    gate
        Risky tasks need a check and a review, and dangerous ones your approval.
    pr
        Push the result and open a pull request. `--pr each` opens one for each task.
        On a resume, it also gives new review comments and CI failures to the agents.
    arg
        A value for a workflow. May be repeated.
    detach
        Return after the preflight, and let the run go on in the background.
    json
        Print the report as JSON on stdout.
    """

    jobs: Annotated[int | None, Parameter(alias="-j", metavar="N")] = None
    check: Annotated[str | None, Parameter(metavar="CMD")] = None
    results: Annotated[list[str] | None, Parameter(metavar="GLOB")] = None
    baseline: Switch = None
    expect_failing: Switch = None
    edits_tests: Switch = None
    setup: Annotated[str | None, Parameter(metavar="CMD")] = None
    worker: Annotated[str | None, Parameter(metavar="NAME")] = None
    model: Annotated[str | None, Parameter(metavar="NAME")] = None
    role: Annotated[str | None, Parameter(metavar="NAME")] = None
    roles: Annotated[list[FileName] | None, Parameter(metavar="DIR")] = None
    agents: Annotated[str | None, Parameter(metavar="JSON")] = None
    context_window: Annotated[int | None, Parameter(metavar="TOKENS")] = None
    fallback: Annotated[str | None, Parameter(metavar="NAME")] = None
    budget: Annotated[float | None, Parameter(metavar="USD")] = None
    max_tokens: Annotated[int | None, Parameter(metavar="N")] = None
    max_agents: Annotated[int | None, Parameter(metavar="N")] = None
    max_delegated: Annotated[int | None, Parameter(metavar="N")] = None
    max_depth: Annotated[int | None, Parameter(metavar="N")] = None
    lanes: Annotated[list[str] | None, Parameter(metavar="LANE=N")] = None
    stall: Annotated[float | None, Parameter(metavar="SECONDS")] = None
    max_wait: Annotated[float | None, Parameter(metavar="SECONDS")] = None
    alert: Annotated[str | None, Parameter(metavar="CMD")] = None
    notify: Annotated[str | None, Parameter(metavar="CMD")] = None
    no_extra_usage: Switch = None
    withhold_key: Switch = None
    isolation: Annotated[str | None, Parameter(metavar="LEVEL")] = None
    allow_write: Annotated[list[FileName] | None, Parameter(metavar="PATH")] = None
    allow_read: Annotated[list[FileName] | None, Parameter(metavar="PATH")] = None
    env: Annotated[list[str] | None, Parameter(metavar="NAME")] = None
    no_network: Switch = None
    allow_fetch: Annotated[list[str] | None, Parameter(metavar="HOST")] = None
    searxng: Annotated[str | None, Parameter(metavar="URL")] = None
    memory: Annotated[str | None, Parameter(metavar="SIZE")] = None
    cpus: Annotated[float | None, Parameter(metavar="N")] = None
    cpu_time: Annotated[float | None, Parameter(metavar="SECONDS")] = None
    image: Annotated[str | None, Parameter(metavar="NAME")] = None
    kernel: Annotated[FileName | None, Parameter(metavar="FILE")] = None
    cluster: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None
    exchange: Annotated[str | None, Parameter(metavar="GIT_URL")] = None
    labels: Annotated[list[str] | None, Parameter(alias="--label", metavar="LABEL")] = None
    max_turns: Annotated[int | None, Parameter(metavar="N")] = None
    timeout: Annotated[float | None, Parameter(metavar="SECONDS")] = None
    retries: Annotated[int | None, Parameter(metavar="N")] = None
    repairs: Annotated[int | None, Parameter(metavar="N")] = None
    review: Annotated[str | None, Parameter(metavar="ROLE")] = None
    review_with: Annotated[str | None, Parameter(metavar="NAME")] = None
    arbiter: Annotated[str | None, Parameter(metavar="NAME")] = None
    gate: Switch = None
    pr: Annotated[str | None, Parameter(metavar="[each]")] = None
    arg: Annotated[list[str] | None, Parameter(metavar="KEY=VALUE")] = None
    detach: bool = False
    json: bool = False

    def given(self) -> dict[str, Any]:
        given = {
            key: value
            for key, value in asdict(self).items()
            if value is not None and key not in ("json", "detach", "plan", "pr")
        }
        if self.lanes:
            given["lanes"] = dict(lane.partition("=")[::2] for text in self.lanes for lane in text.split(","))
        if bad := [text for text in self.arg or () if "=" not in text[1:]]:
            raise UsageError("bad_option", f"--arg takes KEY=VALUE, got {bad[0]!r:.60}.")
        if self.arg:
            given["arg"] = dict(text.partition("=")[::2] for text in self.arg)
        return given


@Parameter(name="*")
@dataclass(kw_only=True)
class RunFlags(ResumeFlags):
    """
    Parameters
    ----------
    read_only
        Agents only read and answer. Needs no repository.
    base
        The commit to start from. Default: HEAD.
    include_dirty
        Start from your uncommitted changes too.
    dry_run
        Try the setup and the check, draw the tasks, estimate their cost, and stop.
    """

    read_only: Switch = None
    base: Annotated[str | None, Parameter(metavar="REF")] = None
    include_dirty: Switch = None
    dry_run: Switch = None
    plan: Annotated[str | None, Parameter(show=False)] = None
    """Only in an agent's shell: the JSON plan that more than four children need."""
