"""The dependency graph and cost estimate that a dry run or a plan prints."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from fanfold.cli.output import print_json
from fanfold.cli.view.rows import Terminal
from fanfold.cli.view.units import clock, spend
from fanfold.core.events import Spawned
from fanfold.core.graph import prerequisites_first
from fanfold.core.report import report
from fanfold.core.risk import rate
from fanfold.core.state import RunState
from fanfold.core.task import Task
from fanfold.core.text import listing, one_line, plural
from fanfold.core.values import Usage
from fanfold.flows.source import Work
from fanfold.runs.estimate import Estimate, estimate

_DEEPEST = 8


def print_dry_run(state: RunState, *, workflow: bool, as_json: bool) -> None:
    console, estimated = Terminal(stderr=as_json), estimate(state)
    _draw(console, state, estimated)
    count = (
        "A workflow's tasks are known only as it runs"
        if workflow
        else f"{plural(len(state.agents), 'task')} would run"
    )
    console.print(f"  {count}. Nothing was started.")
    if as_json:
        whole = report(state)
        for task, agent in zip(whole["tasks"], state.ordered(), strict=True):
            task |= {"prompt": agent.task["prompt"], "after": agent.task.get("after", [])}
        print_json(whole | {"estimate": estimated and asdict(estimated)})


def print_plan(planning: RunState, work: Work, path: str, *, as_json: bool) -> None:
    settings = {key: planning.opened.settings.get(key) for key in ("worker", "model")} | work.options
    state, console = RunState(replace(planning.opened, settings=settings)), Terminal(stderr=as_json)
    for task in work.tasks:
        state.apply(Spawned(str(task.name), str(task.name), task.given(), risk=rate(task.prompt).level))
    _draw(console, state, estimated := estimate(state))
    cost = spend(planning.total.usage)
    spent = f"Planning cost {cost}. " if cost else ""
    console.print(f"  {spent}Read and edit it, then: fanfold run {shlex.quote(path)}", soft_wrap=True)
    if as_json:
        value = {"file": path, "tasks": [task.given() for task in work.tasks]}
        print_json(report(planning) | {"value": value, "estimate": estimated and asdict(estimated)})


def _draw(console: Terminal, state: RunState, estimated: Estimate | None) -> None:
    agents = list(state.agents.values())
    risks = {agent.name: f"[{agent.risk}] " for agent in agents if agent.risk in ("deep", "blocked")}
    rows = list(_tree([Task.parse(agent.task) for agent in agents]))
    width = min(max((len(label) for label, _ in rows), default=0), 40)
    for label, task in rows:
        after = f"(after {listing(task.after)}) " if task.after else ""
        console.print_row(
            f"  {label:{width}}  {one_line(after + risks.get(str(task.name), '') + task.prompt)}"
        )
    if estimated:
        ranges = " to ".join(map(clock, estimated.seconds))
        if estimated.cost_usd:
            ranges += " and " + " to ".join(spend(Usage(cost_usd=cost)) for cost in estimated.cost_usd)
        console.print(
            f"  Estimate, from {plural(estimated.samples, 'earlier task')} here: {ranges}.", soft_wrap=True
        )


def _tree(tasks: Sequence[Task]) -> Iterator[tuple[str, Task]]:
    """Each task is drawn under its deepest prerequisite, so the deepest row ends the longest chain."""
    depth: dict[str | None, int] = {None: 0}
    above: dict[str | None, str | None] = {}
    for task in (tasks[index] for index in prerequisites_first(tasks)):
        above[task.name] = max(task.after, key=depth.__getitem__, default=None)
        depth[task.name] = depth[above[task.name]] + 1
    below = defaultdict(list)
    for task in tasks:
        below[above[task.name]].append(task)
    todo = [("", "· ", "  ", task) for task in reversed(below[None])]
    while todo:
        indent, joint, under, task = todo.pop()
        yield f"{indent}{joint}{one_line(str(task.name))}", task
        indent += under if depth[task.name] <= _DEEPEST else ""
        for place, child in enumerate(reversed(below[task.name])):
            todo.append((indent, "├ ", "│ ", child) if place else (indent, "└ ", "  ", child))
