"""Where a run's tasks and options come from, kept so that a resume can read them again."""

import os
import shlex
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fanfold.backlogs.reading import Found, lists_in
from fanfold.backlogs.tasks import Only
from fanfold.core.errors import UsageError
from fanfold.core.events import RunOpened
from fanfold.core.options import suggestion
from fanfold.core.revision import Revision
from fanfold.core.settings import OF_CHECKING, Settings
from fanfold.core.state import RunState
from fanfold.core.task import Task
from fanfold.core.task_routes import route_for
from fanfold.core.text import listing
from fanfold.core.values import Json
from fanfold.flows.backlog_tasks import TaskFile, from_backlogs
from fanfold.flows.branch_tasks import branch_tasks
from fanfold.flows.config import Layer, Vetted, overlay, read_layers, trusted_options
from fanfold.flows.map_output import vet_output
from fanfold.flows.map_tasks import has_placeholder, map_items
from fanfold.flows.taskfile import read_task_file
from fanfold.flows.workflow_lookup import BUILT_IN, locate, named, needs_trust
from fanfold.roles import DEFAULT_ROLE
from fanfold.roles.provenance import is_projects
from fanfold.trust.record import Request, Trust


@dataclass(frozen=True, slots=True)
class Work:
    tasks: list[Task]
    options: dict[str, Any]
    source: "Source"
    notices: Sequence[str] = ()
    main: Callable[[], Awaitable[Any]] | None = None
    """Runs inside the open fleet. What it returns is the run's value."""
    items: list[dict[str, str]] = field(default_factory=list)
    """For a map with an output, the values behind each task."""
    if_unconfined: Sequence[Request] = ()
    """For a workflow, the settings that need trust if it takes a task out of the sandbox."""
    preview: Callable[[], Awaitable[None]] | None = None
    """Runs in place of `main` in a dry run, to add the tasks that `main` would start."""
    summary: Sequence[str] = ()
    """How its tasks were read."""
    revision: Revision = Revision()  # noqa: RUF009


@dataclass(frozen=True, slots=True)
class Source:
    """Stored with the run: add fields with defaults, and rename nothing."""

    file: str | None = None
    """The task file or workflow, or with `prompt` the file of items. `-` is standard input."""
    given: list[str] = field(default_factory=list)
    """Prompts from the command line, or with `prompt` the items."""
    prompt: str | None = None
    """The prompt to map over the items."""
    flags: dict[str, Any] = field(default_factory=dict)
    reduce: str | None = None
    goal: str | None = None
    """What to plan for."""
    output: str | None = None
    """The file for a map's rows, or for a plan."""
    pr: str | None = None
    digest: str | None = None
    """Of a workflow and its arguments."""
    items: list[dict[str, str]] = field(default_factory=list)
    """`Work.items`."""
    by_host: bool = False
    """An MCP host asked for it. `flags` then holds every option, and no settings file is read."""
    session: str | None = None
    """The gateway session whose turns it holds. `*` stands for all conversations."""
    by_project: bool = False
    """The project chose the workflow's code, by its name or in a schedule, so that code needs trust."""
    fix: bool = False
    """The tasks come from the check's failures. `given` may hold a prompt or a command for them all."""
    merge: bool = False
    """`given` holds branches."""
    only: list[str] = field(default_factory=list)
    issues: str | None = None
    """A search for GitHub issues, which may be empty."""

    def stored(self) -> Json:
        return asdict(self)

    def tasks(self, *, quote: bool, finished: Container[str] = ()) -> TaskFile:
        """`quote` is for items that go into commands."""
        if self.prompt is not None:
            return TaskFile([task for task, _ in self._mapped(quote=quote)], {})
        if self.issues is not None:
            from fanfold.backlogs.issues import read_issues

            if self.file:
                raise UsageError(
                    "bad_usage", "Give a file or --issues, not both. Quote a query of several words."
                )
            found = from_backlogs([Found(read_issues(self.issues, Path.cwd()), "issues")], Only(self.only))
        elif self.file:
            found = read_task_file(self.file, finished, only=self.only)
        elif self.given and not self.only:
            found = TaskFile([], {})
        else:
            raise UsageError("no_tasks", 'Give a task file, or a task: fanfold run -t "Fix the typos"')
        return replace(found, tasks=[*found.tasks, *(Task.parse({"prompt": text}) for text in self.given)])

    def _mapped(self, *, quote: bool, notices: list[str] | None = None) -> list[tuple[Task, dict[str, str]]]:
        check = self.flags.get("check")
        return map_items(str(self.prompt), self.given, self.file, quote=quote, check=check, notices=notices)

    def script(self, folder: Path) -> Path | None:
        return locate(self.file, folder) if self.file and self.prompt is None else None

    def read(
        self,
        folder: Path,
        finished: Container[str] = (),
        configured: Json | None = None,
        earlier: RunOpened | None = None,
    ) -> Work:
        """`configured` stands in for the settings files. `earlier` is the run that is being resumed."""
        layers = read_layers(folder) if configured is None and not self.by_host else [Layer(configured or {})]
        configured = overlay(*(layer.options for layer in layers))
        if self.goal is not None:
            return self._planning(folder, layers, earlier)
        if self.fix:
            return self._fixing(trusted_options(folder, layers, self.flags, earlier), earlier)
        if self.merge:
            vetted = trusted_options(folder, layers, self.flags, earlier)
            tasks = branch_tasks(self.given, folder, vetted.options.get("base"))
            return Work(tasks, vetted.options, replace(self, file="-"), vetted.notices)
        if script := self.script(folder):
            return self._workflow(script, folder, layers, earlier)
        if (
            self.file
            and self.prompt is None
            and self.file.replace("-", "_").isidentifier()
            and self.file != "-"
            and not (folder / self.file).exists()
        ):
            hint = suggestion(self.file, list(named(folder)))
            raise UsageError("no_file", f"There is no file or workflow named {self.file!r}. {hint}")
        if self.flags.get("arg"):
            raise UsageError("bad_option", "--arg is for a workflow: a .py file, or the name of one.")
        # A pipe cannot be read twice, whatever it is called.
        again = (
            self.file != "-"
            and any(test(folder / (self.file or "")) for test in (Path.is_file, Path.is_dir))
            and not str(self.file).startswith("/dev/")
        )
        kept = replace(self, file=self.file and (str(folder / self.file) if again else "-"))
        if self.issues is not None:  # An issue that has been closed since must not leave the run.
            kept = replace(kept, file="-")
        quote = overlay(configured, self.flags).get("worker") == "shell"
        if self.prompt is None:
            listed = self.tasks(quote=quote, finished=finished)
            layers.append(_layer_of(listed, self.file, folder, len(self.given)))
            vetted = trusted_options(folder, layers, self.flags, earlier)
            notices = [*listed.notices, *vetted.notices]
            return Work(listed.tasks, vetted.options, kept, notices, summary=listed.summary)
        vetted = trusted_options(folder, layers, self.flags, earlier)
        if self.output:
            vet_output(folder / self.output, folder / self.file if self.file else None)
        notices = []
        found = self._mapped(quote=quote, notices=notices)
        if found[0][0].check:  # It is each task's own, and so is expected to fail on the base.
            flags = {key: value for key, value in self.flags.items() if key != "check"}
            vetted = trusted_options(folder, layers, flags, earlier)
            if "check" not in vetted.options:
                vetted.options.pop("expect_failing", None)
                if vetted.options.get("baseline"):
                    why = "A --check with a placeholder is each task's own, so it has no --baseline."
                    raise UsageError("bad_option", why)
        if not quote and "routes" in configured:
            _refuse_routed_commands([task for task, _ in found], vetted.options)
        items = [item for _, item in found] if self.output else []
        kept = replace(kept, output=self.output and str(folder / self.output), items=items)
        notices += vetted.notices
        return Work([task for task, _ in found], vetted.options, kept, notices, self.reducing(), items)

    def reducing(self) -> Callable[[], Awaitable[Any]] | None:
        if self.reduce is None:
            return None
        from fanfold.flows.reduce import reduce_all, room_for

        room_for(Task.parse({"prompt": self.reduce}).prompt)
        return partial(reduce_all, self.reduce)

    def _workflow(self, path: Path, folder: Path, layers: list[Layer], earlier: RunOpened | None) -> Work:
        if self.given:
            raise UsageError("bad_usage", "A workflow takes no -t. Pass it values with --arg KEY=VALUE.")
        from fanfold.flows.workflow_code import code_of
        from fanfold.flows.workflow_script import load

        theirs = needs_trust(path, str(self.file), folder, by_project=self.by_project)
        code = code_of(path) if theirs else None
        if code:
            Trust(folder, earlier.run if earlier else None).require(code.requests)
        script = load(path, code.modules if code else None)
        vetted = trusted_options(folder, [*layers, Layer(script.options)], self.flags, earlier)
        arguments = vetted.options.get("arg", {})
        file = self.file if path.parent == BUILT_IN else str(path)
        kept = replace(self, file=file, digest=script.digest(arguments), by_project=theirs)
        main = partial(script.run, arguments)
        return Work([], vetted.options, kept, vetted.notices, main, if_unconfined=vetted.if_unconfined)

    def _fixing(self, vetted: Vetted, earlier: RunOpened | None) -> Work:
        from fanfold.flows.fix import fix, preview, vet_options

        told, options = "".join(self.given), vetted.options | {"expect_failing": True}
        vet_options(overlay(earlier.settings if earlier else {}, options), told)
        return Work([], options, self, vetted.notices, partial(fix, told), preview=partial(preview, told))

    def _planning(self, folder: Path, layers: list[Layer], earlier: RunOpened | None) -> Work:
        from fanfold.flows.planning import vet_size, write_plan

        listed = TaskFile([], {})
        if self.file:  # What it asks for is vetted now, since the plan will be the user's own file.
            vet_size((listed := self.tasks(quote=False)).tasks)
            layers.append(_layer_of(listed, self.file, folder))
        vetted = trusted_options(folder, layers, self.flags, earlier)
        own = {key: value for key, value in vetted.options.items() if key not in _NOT_FOR_PLANNERS}
        path = folder / str(self.output)
        main = partial(
            write_plan, str(self.goal), listed, path, self.flags, has_check="check" in vetted.options
        )
        own |= {"read_only": True, "role": "plan"}
        if vetted.options.get("dry_run"):  # The planner does run, but to the user this is a dry run.
            own.pop("notify", None)
        return Work(
            [],
            own,
            replace(self, output=str(path)),
            [*listed.notices, *vetted.notices],
            main,
            summary=listed.summary[:1],
        )


def _layer_of(listed: TaskFile, file: str | None, folder: Path, own: int = 0) -> Layer:
    """The last `own` of its tasks are from the command line."""
    path = folder / file if file and file != "-" else None
    if path and path.is_dir():
        path = next(iter(lists_in(path)), None)
    theirs = path if path and is_projects(path, folder) else None
    return Layer(listed.options, theirs, listed.tasks[: len(listed.tasks) - own])


def _refuse_routed_commands(tasks: list[Task], options: Json) -> None:
    """Refuses tasks that a routing rule sends to the shell worker, as their items are not quoted."""
    settings = Settings.parse(options)
    for task in tasks:
        route = route_for(task, settings.role or DEFAULT_ROLE, settings.routes)
        if route and route.worker == "shell":
            raise UsageError(
                "bad_option",
                f"A routing rule would run {task.name} as a command. To map a command, add --worker shell, "
                "which quotes each item.",
            )


_NOT_FOR_PLANNERS = (*OF_CHECKING, "review", "review_with", "gate", "dry_run")


def tasks_to_add(state: RunState, file: str, only: Sequence[str] = ()) -> TaskFile:
    """The tasks of a file, for a run that has begun."""
    folder, settings = Path(state.opened.folder), Settings.parse(state.opened.settings)
    found = read_task_file(file, others={agent.name for agent in state.given()}, only=only)
    own = Settings.parse(found.options)
    if others := [key for key in found.options if getattr(own, key) != getattr(settings, key)]:
        raise UsageError(
            "bad_option",
            f"{file} sets {listing(others)} for a whole run, and run {state.run} has another value. "
            "Take that out, or set it on the tasks.",
        )
    layer = _layer_of(replace(found, options={}), file if file == "-" else str(Path(file).absolute()), folder)
    trusted_options(folder, [*read_layers(folder), layer], {}, state.opened)
    return found


def read_again(
    state: RunState,
    flags: dict[str, Any],
    pr: str | None = None,
    *,
    as_recorded: bool = False,
    revision: Revision | None = None,
) -> Work:
    """A run's tasks as their file has them now, or as they were recorded if there is no file to read."""
    revision = replace(revision or Revision(), hear=bool(pr))
    if revision.drop and not state.is_gateways:
        source = Source(**state.opened.source or {})
        return Work([], {}, source, items=source.items, revision=revision)
    return replace(_read_again(state, flags, pr, as_recorded=as_recorded), revision=revision)


def _taken(state: RunState) -> set[str]:
    """The names of the run's tasks, and the prompts and items whose work it holds."""
    tasks = [agent.task for agent in state.given() if agent.landing or (agent.end and agent.end.ok)]
    items = (each[each.rfind("#") :] for task in tasks for each in task.get("closes", ()) if "#" in each)
    return {*(agent.name for agent in state.given()), *(task["prompt"] for task in tasks), *items}


def _with_applied(state: RunState, work: Work) -> Work:
    """To tidy a list of what has been applied must not take that out of the checkout at the next apply."""
    listed = {each for task in work.tasks for each in (task.name, task.prompt)} | {
        t["name"] for t in state.added
    }
    gone = [
        agent for agent in state.given() if agent.landing and not {agent.name, agent.task["prompt"]} & listed
    ]
    return replace(work, tasks=[*(Task.parse(agent.task) for agent in gone), *work.tasks])


def _refuse_other_work(state: RunState, work: Work) -> None:
    """A file that has been reused would take the run's work off its branch, and pay for other work."""
    source, added = work.source, {task["name"] for task in state.added}
    listed = [a for a in state.given() if a.name not in added and a.task["prompt"] not in source.given]
    kept = {each for task in work.tasks for each in (task.name, task.prompt)}
    if source.file and listed and not any({a.name, a.task["prompt"]} & kept for a in listed):
        raise UsageError(
            "other_tasks",
            f"None of the tasks of run {state.run} is left in {source.file}, so nothing was changed.\n"
            f"To run what it holds now: fanfold run {shlex.quote(source.file)}\n"
            "To go on with the run as it was recorded, move the file away or put its tasks back.",
        )


def _read_again(state: RunState, flags: dict[str, Any], pr: str | None, *, as_recorded: bool) -> Work:
    source, folder = Source(**state.opened.source or {}), Path(state.opened.folder)
    if source.session:
        raise UsageError(
            "gateway_run",
            f"Run {state.run} is the gateway's. `fanfold serve` goes on with what a stop cut short, "
            "and a message to its agent with the rest.",
        )
    source = replace(source, flags=overlay(source.flags, flags), pr=pr or source.pr)
    configured = state.opened.settings if as_recorded else None
    if source.digest or source.goal or source.fix:
        if source.digest and not source.script(folder):
            raise UsageError("no_file", f"The workflow {source.file} is gone. Put it back to resume the run.")
        with_folder = folder if folder.is_dir() else Path.cwd()
        os.chdir(with_folder)  # A script's relative paths mean what they meant before.
        work = source.read(with_folder, (), configured, state.opened)
        if as_recorded and work.source.digest != source.digest:
            raise UsageError(
                "workflow_changed",
                f"The workflow has changed since the run began. To run it: fanfold resume {state.run}",
            )
        return work
    gone = source.file not in (None, "-") and not Path(str(source.file)).exists()
    unread = gone or source.file == "-" or (as_recorded and bool(source.items or not source.output))
    # Such tools and their agents rewrite, move and archive an item once it is done.
    added = {task["name"] for task in state.added}
    is_tools = any(agent.task.get("needs_model") for agent in state.given() if agent.name not in added)
    is_tools = is_tools and not str(source.file).endswith((".yaml", ".yml"))  # A plan is ours.
    if state.opened.source and not (unread or is_tools) and (source.file or source.given):
        work = source.read(folder, _taken(state), configured, state.opened)
        _refuse_other_work(state, work)
        return _with_applied(state, work) if state.applied and source.prompt is None else work
    if source.prompt is not None and has_placeholder(flags.get("check", "")):
        raise UsageError(
            "bad_option", "The run's items cannot be read again, so a new --check can have no placeholder."
        )
    agents = state.given()
    notices = [f"{source.file} is gone, so the tasks are those that the run recorded."] if gone else []
    if is_tools and not (unread or gone):
        notices = [f"The items are those that the run began with. For others: fanfold add {state.run} FILE"]
    tasks, items = [Task.parse(agent.task) for agent in agents], source.items or [{} for _ in agents]
    return Work(tasks, flags, source, notices, source.reducing(), items if source.output else [])
