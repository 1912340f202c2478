"""The dependency graph of tasks: naming them, and ordering them by `after`."""

import re
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

from fanfold.core.errors import UsageError
from fanfold.core.names import Namer, slug
from fanfold.core.options import suggestion
from fanfold.core.task import Task


class GraphError(UsageError):
    """A fault in the task at `index` of the list."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__("bad_task", message)
        self.index = index


def named(tasks: Sequence[Task], namer: Namer | None = None) -> list[Task]:
    """`tasks`, each with a name of its own. Names that were given win over those made from a prompt."""
    namer = namer or Namer()
    for index, task in enumerate(tasks):
        if task.name and namer.unique(task.name) != task.name:
            raise GraphError(index, f"Two tasks are named {task.name!r}. Rename one.")
    return [
        task if task.name else task.model_copy(update={"name": namer.unique(default_name(task))})
        for task in tasks
    ]


def default_name(task: Task) -> str:
    if not task.branch:
        return slug(task.prompt, words=5)
    return (
        task.branch[:12]
        if re.fullmatch("[0-9a-f]{40,}", task.branch)
        else task.branch.removeprefix("refs/heads/")[:190]
    )


def chains(tasks: Sequence[Task]) -> dict[str, int]:
    """For each named task, the length of the longest chain of tasks that depend on it."""
    lengths = {str(task.name): 0 for task in tasks}
    for task in (tasks[index] for index in reversed(prerequisites_first(tasks))):
        for name in task.after:
            lengths[name] = max(lengths[name], lengths[str(task.name)] + 1)
    return lengths


def prerequisites_first(tasks: Sequence[Task], others: Collection[str] = ()) -> list[int]:
    """The indexes of named `tasks` in topological order. They may also come after the `others`."""
    indexes = {str(task.name): index for index, task in enumerate(tasks)}
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(len(tasks)), ()))
    for index, task in enumerate(tasks):
        for name in task.after:
            if name in indexes:
                sorter.add(index, indexes[name])
            elif name not in others:
                hint = suggestion(name, [*indexes, *others])
                raise GraphError(index, f"Task {task.name!r} comes after {name!r}, which is no task. {hint}")
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        path = " after ".join(str(tasks[index].name) for index in cycle)
        raise GraphError(min(cycle), f"Tasks wait for each other in a cycle: {path}.") from None
