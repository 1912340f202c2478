"""`fanfold` typed in an agent's shell. It joins that agent's run, and never starts one of its own."""

import json
from pathlib import Path
from typing import Any

from fanfold.cli.flags import RunFlags
from fanfold.cli.output import print_json, say, warn
from fanfold.core.errors import UsageError
from fanfold.core.task import Task
from fanfold.core.values import Json
from fanfold.executor.link.client import ask, enclosing_link
from fanfold.flows.config import overlay
from fanfold.flows.source import Source


def run_as_children(source: Source, flags: RunFlags) -> int:
    """Run the tasks of `fanfold run` or `fanfold map` as the agent's children."""
    if source.reduce or source.output or source.pr or source.issues is not None or source.script(Path.cwd()):
        raise UsageError(
            "inside_agent", "Workflows, --reduce, --output, --issues and --pr are not for an agent's shell."
        )
    # Children inherit their parent's worker, so a shell task's children are shell tasks too.
    commands = flags.worker == "shell" or not (flags.worker or flags.model or _ask({})["converses"])
    listed = source.tasks(quote=commands)
    return _delegate(listed.tasks, listed.options, flags)


def ps() -> None:
    _call_tool("ListAgents")


def show(agent: str, /) -> None:
    """
    Parameters
    ----------
    agent
        An agent's name, or agent://ID.
    """
    _call_tool("ReadOutput", agent=agent)


def send(agent: str, text: str, /) -> None:
    """
    Parameters
    ----------
    agent
        An agent's name.
    text
        The message.
    """
    _call_tool("SendMessage", to=agent, message=text)


def stop(agent: str, /) -> None:
    """
    Parameters
    ----------
    agent
        An agent's name.
    """
    _call_tool("Interrupt", agent=agent)


def _call_tool(tool: str, **arguments: str) -> None:
    say(_ask({"tool": tool, "arguments": arguments})["text"])


def _delegate(tasks: list[Task], from_file: dict[str, Any], flags: RunFlags) -> int:
    options = overlay(from_file, flags.given())
    if options.get("dry_run"):  # Ignoring it would start real, paid work.
        raise UsageError("inside_agent", "There is no dry run inside an agent. Nothing was started.")
    shared = {key: value for key, value in options.items() if key in Task.model_fields}
    Task.parse({"prompt": "-", **shared})  # Reject a bad value even if every task overrides it.
    if ignored := [f"--{key.replace('_', '-')}" for key in options if key not in shared]:
        warn(f"! Ignored {', '.join(ignored)}: these tasks join a run, whose own settings and limits hold.")
    given = [overlay(shared, task.given()) for task in tasks]
    report = _ask({"tasks": given, "plan": _plan(flags.plan)})
    text = report.pop("text")
    if flags.json:
        print_json(report)
    else:
        say(text)
    return 0 if report["status"] == "done" else 1


def _plan(text: str | None) -> Json | None:
    try:
        return None if text is None else {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise UsageError("bad_plan", f"--plan takes a JSON object, got {text!r:.60}.") from None


def _ask(request: Json) -> Json:
    return ask(enclosing_link() or "", request)
