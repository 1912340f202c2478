from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli import STDIN
from fanfold.cli.flags import FileName, ResumeFlags
from fanfold.cli.launch import print_preflight, revise
from fanfold.cli.output import warn
from fanfold.cli.run_arguments import announced
from fanfold.core.errors import UsageError


def command(
    run: FileName | None = None,
    file: FileName | None = None,
    /,
    *,
    task: Annotated[list[str] | None, Parameter(alias="-t", metavar="PROMPT")] = None,
    branch: Annotated[list[str] | None, Parameter(metavar="REF")] = None,
    name: Annotated[str | None, Parameter(name="--as", metavar="TASK")] = None,
    only: Annotated[list[str] | None, Parameter(metavar="PATTERN")] = None,
    flags: ResumeFlags | None = None,
) -> int:
    """
    Parameters
    ----------
    run
        A run's id, or the start of it. Default: this project's latest run.
        If it has ended it goes on, as with `resume` and with its options.
    file
        A task file. - reads standard input. Its tasks may come after those of the run.
    task
        A task. May be repeated.
    branch
        A branch to merge. May be repeated.
    name
        With --branch, the task whose work it replaces. With any other name, it is the new task's.
    only
        Take just the items with this id, label or tag. * is a wildcard. May be repeated.
    """
    from fanfold.core.revision import Revision
    from fanfold.core.task import Task
    from fanfold.flows.branch_tasks import branch_tasks
    from fanfold.flows.resuming import tasks_to_add
    from fanfold.store.runs import find_run

    if run and not file and (run == STDIN or Path(run).exists() or not (task or branch)):
        run, file = None, run
    count = len([*(task or ()), *(branch or ())])
    if not (file or count) or (name and (file or count > 1)):
        raise UsageError("bad_usage", "Give a file, -t PROMPT or --branch REF. --as names just one task.")
    folder, flags = find_run(run, Path.cwd()), flags or ResumeFlags()
    state = folder.read()
    if name and branch and state.named(name):
        (agent,) = announced(state, "hand_back", [name])
        return revise(folder, Revision(hand_back=((agent.id, branch[0]),)), flags)
    tasks = []
    if file:
        listed = tasks_to_add(state, "-" if file == STDIN else file, only or ())
        tasks += listed.tasks
        for kind, lines in (("announced", listed.summary), ("noticed", listed.notices)):
            for line in lines:
                print_preflight(kind, line)
    tasks += [Task.parse({"prompt": each}) for each in task or ()]
    tasks += branch_tasks(branch, Path.cwd(), state.opened.base) if branch else []
    tasks = [Task.parse(each.given() | {"name": name}) for each in tasks] if name else tasks
    warn(f"Adding to run {state.run}. Nothing comes off its branch.")
    return revise(folder, Revision(add=tuple(each.given() for each in tasks)), flags)
