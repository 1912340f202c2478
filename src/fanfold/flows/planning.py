"""From a goal to tasks: a read-only planner proposes them, and rules check and order them."""

import shlex
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Self

import yaml
from pydantic import BaseModel, Field, model_validator

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Announced
from fanfold.core.graph import chains, named, prerequisites_first
from fanfold.core.names import slug
from fanfold.core.ownership import overlaps
from fanfold.core.settings import OF_CHECKING
from fanfold.core.task import Task
from fanfold.core.text import fenced, inert, listing, one_line, plural
from fanfold.fleet import coordinator_of, current
from fanfold.flows.backlog_tasks import TaskFile
from fanfold.flows.workflow import agent
from fanfold.fold.structure import is_shared_by_design
from fanfold.formats.prompts import Prompts

_prompt = Prompts(__file__)
MOST_TASKS = 200
_TASK_CHARS = 2_000


class Place(BaseModel):
    name: str
    owns: list[str] = Field([], description="Every path or glob that it will change, from the project's top.")
    after: list[str] = Field([], description="The names of the tasks whose changes it needs.")


class Step(Place):
    name: str = Field(description="A few words, unlike any other task's.")
    prompt: str = Field(description="All that an agent who has seen nothing else needs to know.")
    check: str | None = Field(
        None, description="A quick command, only if the project's tests would not show it done."
    )


class Proposal(BaseModel):
    check: str | None = Field(None, description="The command that runs the project's tests, if it has any.")

    @model_validator(mode="after")
    def _check_paths_and_order(self) -> Self:
        """An error here is sent back to the planner, like any other schema violation."""
        try:
            tasks = self._sorted()
        except UsageError as error:
            raise ValueError(error.message) from None
        for path in (path for task in tasks for path in task.owns):
            if path.startswith(("/", "~")) or {"..", ".git"} & set(PurePosixPath(path).parts):
                raise ValueError(f"{path!r} is not a path within the project")
        return self

    @property
    def shared_check(self) -> str:
        return (self.check or "").replace("\0", "").strip()

    def ordered(self) -> list[Task]:
        """Longest chain first. Of two tasks that own the same code, one comes after the other."""
        tasks = _serialise_overlaps(self._sorted())
        chain = chains(tasks)
        return sorted(tasks, key=lambda task: -chain[str(task.name)])

    def _sorted(self) -> list[Task]:
        tasks = self._tasks()
        return [tasks[index] for index in prerequisites_first(tasks)]

    @abstractmethod
    def _tasks(self) -> list[Task]: ...


class Plan(Proposal):
    tasks: list[Step] = Field(min_length=1, max_length=MOST_TASKS)

    def _tasks(self) -> list[Task]:
        keys = (
            step.model_dump() | {"name": slug(step.name), "after": list(dict.fromkeys(map(slug, step.after)))}
            for step in self.tasks
        )
        return named([Task.parse({key: value or None for key, value in each.items()}) for each in keys])


def _order_of(listed: Sequence[Task]) -> type[Proposal]:
    """The planner's answer for a list. It can add to the tasks' order and paths, and change nothing else."""

    class Order(Proposal):
        tasks: list[Place]

        def _tasks(self) -> list[Task]:
            places, names = {place.name: place for place in self.tasks}, {task.name for task in listed}
            if wrong := sorted(map(str, names ^ places.keys())):
                raise ValueError(
                    f"list each of the given tasks by its name, and no other: {listing(wrong, 20)}"
                )
            return [_with_place(task, places[str(task.name)]) for task in listed]

    return Order


def _with_place(task: Task, place: Place) -> Task:
    joined = {"after": [*task.after, *place.after], "owns": [*task.owns, *place.owns]}
    return Task.parse(task.given() | {key: list(dict.fromkeys(each)) or None for key, each in joined.items()})


def vet_size(tasks: Sequence[Task]) -> None:
    if len(tasks) > MOST_TASKS:
        why = f"A planner orders up to {MOST_TASKS} tasks, and this list has {len(tasks):,}."
        raise UsageError("bad_usage", f"{why} Pick some with --only.")


async def plan(goal: str, /, **keys: Any) -> list[Task]:
    """Tasks that reach `goal`, each later than those it comes after. `keys` are for the planner's task."""
    found = await _ask(_prompt("plan", goal=goal), Plan, keys)
    tasks = await in_thread(found.ordered)
    if coordinator_of(current()).run.settings.check or not (shared := found.shared_check):
        return tasks
    # An open run's check cannot change, so the planner's goes to every task.
    both = (f"({shared}\n) && ({task.check}\n)" if task.check else shared for task in tasks)
    return [task.model_copy(update={"check": check}) for task, check in zip(tasks, both, strict=True)]


async def _ask(prompt: str, schema: type[Proposal], keys: Mapping[str, Any]) -> Proposal:
    receipt = await agent(
        prompt, **{"name": "plan", "role": "plan", **keys, "read_only": True, "schema": schema}
    )
    if not receipt.ok:
        raise FanfoldError("no_plan", f"There is no plan: {receipt.reason and receipt.reason.message}")
    found: Proposal = receipt.value
    return found


def _described(task: Task) -> str:
    known = [
        f"{key}: {', '.join(values)}"
        for key, values in (("after", task.after), ("owns", task.owns))
        if values
    ]
    return "\n".join([f"## {task.name}", *known, fenced(task.prompt[:_TASK_CHARS])])


async def write_plan(
    goal: str, listed: TaskFile, path: Path, flags: Mapping[str, Any], *, has_check: bool
) -> str:
    """If `listed` has tasks, `goal` is the name of their file."""
    if tasks := listed.tasks:
        described = "\n\n".join(map(_described, tasks))
        found = await _ask(_prompt("order", file=goal, tasks=described), _order_of(tasks), {})
    else:
        found = await _ask(_prompt("plan", goal=goal), Plan, {})
    options = listed.options | {key: flags[key] for key in OF_CHECKING if key in flags}
    if not has_check and found.shared_check:
        options["check"] = found.shared_check
    run, tasks = coordinator_of(current()).run, await in_thread(found.ordered)
    outcome = await in_thread(_save, path, task_file(goal, tasks, options))
    run.emit(Announced(f"{plural(len(tasks), 'task')} {outcome} {path}"))
    return f"To run the plan: fanfold run {shlex.quote(str(path))}"


def _save(path: Path, text: str) -> str:
    """A resume must not undo the user's edits."""
    try:
        if path.exists() and path.stat().st_size:
            return "planned. Nothing was written over"
        path.write_text(text, "utf-8")
    except OSError as error:
        raise FanfoldError("bad_output", f"{error}. Mend that, and resume.") from None
    return "written to"


def task_file(goal: str, tasks: Sequence[Task], options: dict[str, Any]) -> str:
    class Dumper(yaml.SafeDumper):
        def represent_str(self, text: str) -> yaml.ScalarNode:
            return self.represent_scalar("tag:yaml.org,2002:str", inert(text), "|" if "\n" in text else None)

    Dumper.add_representer(str, Dumper.represent_str)
    order = ("name", "after", "owns", "check", "prompt")
    entries = [{key: given[key] for key in order if key in given} | given for given in map(Task.given, tasks)]
    text = yaml.dump(
        {**options, "tasks": entries},
        Dumper=Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=False,
        width=110,
    )
    return f"# {one_line(goal, 500)}\n{text}"


def _serialise_overlaps(tasks: list[Task]) -> list[Task]:
    """`tasks` has prerequisites first. Every new `after` points backwards in it, so none makes a cycle."""
    position = {str(task.name): index for index, task in enumerate(tasks)}
    clashes = defaultdict(set)
    for first, second, _ in overlaps(
        [task.model_copy(update={"after": ()}) for task in tasks], is_shared_by_design
    ):
        clashes[max(position[first], position[second])].add(min(position[first], position[second]))
    ancestors: list[set[int]] = []
    for index, task in enumerate(tasks):
        after = [position[name] for name in task.after]
        ancestors.append(set(after).union(*(ancestors[other] for other in after)))
        for other in sorted(clashes[index], reverse=True):
            if other not in ancestors[index]:
                after.append(other)
                ancestors[index] |= {other, *ancestors[other]}
        if len(after) > len(task.after):
            tasks[index] = task.model_copy(update={"after": tuple(tasks[other].name for other in after)})
    return tasks
