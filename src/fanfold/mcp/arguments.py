"""What each tool takes. A docstring here is the tool's description, as the host's model reads it."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from fanfold.core.options import Amount, Count, Options, Positive, Text, Texts
from fanfold.core.task import MAX_TASKS

WAIT_SECONDS = 50
"""Hosts give up on a call after as little as 60."""

_NAMES = {"type": "array", "items": {"type": "string"}}
_TASK = {
    "type": "object",
    "required": ["prompt"],
    "properties": {
        "prompt": {
            "type": "string",
            "description": "All that the agent needs: it does not see your conversation.",
        },
        "name": {"type": "string"},
        "after": {**_NAMES, "description": "Names of tasks that must land first."},
        "owns": {**_NAMES, "description": "Globs of the paths that it is expected to change."},
        "check": {"type": "string", "description": "A shell command that this task's change must pass."},
        "read_only": {"type": "boolean", "description": "It only reads and answers."},
        "role": {"type": "string", "description": "Such as explore, implementer, tester or reviewer."},
        "worker": {
            "type": "string",
            "description": "claude, codex, gemini, opencode, or shell for a command.",
        },
        "model": {"type": "string"},
        "schema": {"type": "object", "description": "A JSON Schema for its answer, which becomes `value`."},
    },
}
_Task = Annotated[str | dict[str, Any], WithJsonSchema({"anyOf": [{"type": "string"}, _TASK]})]
_Name = Annotated[Text, Field(description="A task's name, or the `output` of its receipt.")]


class Shares(Options):
    budget: Annotated[
        Amount | None, Field(description="Dollars. Default: all that the user's budget has left.")
    ] = None
    max_tokens: Positive | None = None
    max_agents: Positive | None = None
    jobs: Annotated[Positive | None, Field(description="How many agents work at once.")] = None


class OfRun(Options):
    run: Annotated[Text, Field(description="The id that spawn returned.")]


class Spawn(Shares):
    """Start a run: each task goes to its own agent, in parallel, in its own git tree made from HEAD.
    Changes that pass the checks are merged into one branch; the user's checkout is untouched until `apply`.
    Returns at once with the run's id: call `wait` next. Put all the tasks that you have into one call."""

    tasks: Annotated[list[_Task], Field(min_length=1, max_length=MAX_TASKS)]
    check: Annotated[
        Text | None,
        Field(
            description="A shell command, such as the tests, that HEAD, each change and the whole must pass."
        ),
    ] = None


class Status(OfRun):
    """The run's report as it stands, with a receipt for each task. `cut` marks what was shortened.
    If `next_offset` is not null, there are more tasks. `needs` says what the run is waiting for.
    You may answer a blocked task with `send`, but only the user can approve one."""

    offset: Count = 0


class Wait(OfRun):
    """Wait for the run to end, and return its report. If `status` is still `running`, call this again."""

    timeout: Annotated[float, Field(ge=0, description=f"Seconds, {WAIT_SECONDS} at most.")] = WAIT_SECONDS


class Read(OfRun):
    """A task's whole answer, of which its receipt has only a summary; or its log. It comes in pages."""

    task: _Name
    log: Annotated[bool, Field(description="What it did, instead of what it answered.")] = False
    offset: Count = 0


class Diff(OfRun):
    """All that has landed as a patch, or one task's change whether it landed or not. It comes in pages."""

    task: _Name | None = None
    offset: Count = 0


class Send(OfRun):
    """Send a message to an agent at work, answer a blocked task, or ask one that has ended for a change.
    That one goes on with its files and its memory, and its commit is replaced once the new work passes."""

    task: _Name
    message: Text


class Stop(OfRun):
    """Stop the run, or one task, now. The work so far is kept."""

    task: _Name | None = None


class Resume(OfRun, Shares):
    """Go on with a run that stopped, paused or failed. Nothing that finished runs again. Returns at once."""

    retry: Annotated[
        Texts, Field(description="Tasks to start again from nothing. Other failed ones stay.")
    ] = ()
    base: Annotated[Text | None, Field(description="Move the work onto this commit, and check it again.")] = (
        None
    )


class Add(OfRun, Shares):
    """Bring more tasks, or an existing git branch, into a run, going or ended. Returns at once."""

    tasks: Annotated[list[_Task], Field(max_length=MAX_TASKS)] = []  # noqa: RUF012 (pydantic copies it)
    branch: Text | None = None
    task: Annotated[Text | None, Field(description="The task whose work the branch replaces, if any.")] = None


class Drop(OfRun):
    """Rebuild the run's branch without these tasks and those that come after them. It costs no model call,
    and their work stays on refs. Returns at once: call `wait` next."""

    tasks: Annotated[Texts, Field(min_length=1)]


class Apply(OfRun):
    """Bring an ended run's branch into the user's checkout. A conflict or a failed check changes nothing."""
