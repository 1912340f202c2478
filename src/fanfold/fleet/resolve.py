"""From a task to a spec, which has every option decided, and to the id that a resume finds its agent by."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fanfold.core.errors import UsageError
from fanfold.core.graph import default_name, named, prerequisites_first
from fanfold.core.names import Namer
from fanfold.core.options import suggestion
from fanfold.core.rights import AGENT, Rights, Rule, ToolList
from fanfold.core.risk import Risk, rate
from fanfold.core.role import Role
from fanfold.core.schemas import as_json_schema
from fanfold.core.settings import Settings
from fanfold.core.task import MAX_TASKS, Task
from fanfold.core.task_routes import route_for
from fanfold.core.values import Duty
from fanfold.executor.commands import CHECKING
from fanfold.executor.link.client import enclosing_link
from fanfold.executor.protocol import Requirements
from fanfold.models import is_native
from fanfold.roles import DEFAULT_ROLE
from fanfold.roles.catalog import Catalog
from fanfold.roles.inheritance import Ceiling, handed_on, may_start, stronger
from fanfold.store.home import home
from fanfold.workers import selection

_NO_CHILDREN = ToolList(denied=(Rule(AGENT),))


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    """A task with its role, worker, model, isolation and limits decided."""

    task: Task
    name: str
    role: Role
    """With the limits that it inherits, which are in `ceiling`, applied."""
    ceiling: Ceiling = field(default_factory=Ceiling)
    worker: str
    model: str | None
    isolation: str | None
    """None is the default level, the only one that may fall back to a weaker one."""
    read_only: bool
    timeout: float
    max_turns: int
    retries: int
    repairs: int
    edits_tests: bool = False
    mends: tuple[str, ...] = ()
    """The failures that it is for. It lands only if it mends something, and is unneeded once they pass."""
    labels: tuple[str, ...] = ()
    notice: str | None = None
    duty: Duty | None = None
    risk: Risk | None = None
    """Agents that fanfold starts itself are not rated, since their prompts quote other agents."""

    @property
    def is_program(self) -> bool:
        return selection.is_program(self.worker)

    @property
    def requirements(self) -> Requirements:
        role = self.role
        if self.duty in ("review", "arbitrate"):
            # The run enforces this limit, by lending no tools. Some workers refuse a role that has any.
            lists = tuple(each for each in role.rights.lists if each is not _NO_CHILDREN)
            role = replace(role, rights=Rights(lists))
        return Requirements(
            worker=self.worker,
            model=self.model,
            isolation=self.isolation,
            role=role,
            read_only=self.read_only,
            labels=self.labels,
        )

    @property
    def full_prompt(self) -> str:
        return "\n\n".join(filter(None, [self.task.context, self.task.prompt]))

    @property
    def for_checks(self) -> Requirements:
        """Changes share a check only if these are equal."""
        return Requirements(isolation=self.isolation, labels=self.labels)


def resolve_settings(options: Mapping[str, Any], before: Mapping[str, Any] | None = None) -> Settings:
    """`options` over those that the run had `before` a resume, with the default worker chosen. Blocks."""
    if enclosing_link():
        raise UsageError(
            "inside_a_run",
            "This program runs under one of a run's agents, and a second run would escape that run's limits. "
            "Use the Agent tool, or `fanfold run`, which joins it.",
        )
    # A check's private home has a state folder of its own, which is no choice of its tests.
    if CHECKING in os.environ and (os.environ[CHECKING] == str(home()) or not os.environ.get("FANFOLD_HOME")):
        raise UsageError(
            "inside_a_run",
            "A run's check or setup may not start another run, which would escape its limits. "
            "Tests of your own flows should set FANFOLD_HOME to a folder of their own.",
        )
    return Settings.parse(selection.for_run(options, before or {}))


def resolve_task(task: Task, settings: Settings, roles: Catalog, duty: Duty | None = None) -> Spec:
    """Fill in a named task's options from the first route that matches, its role, and its run."""
    name = task.role or settings.role or DEFAULT_ROLE
    # A duty's prompt quotes other agents, so its words and paths must not choose a route.
    routes = [r for r in settings.routes if not duty or (r.when.role and not (r.when.keyword or r.when.path))]
    route = route_for(task, name, routes)
    role = roles.find(task.role or (route and route.role) or name)
    if task.branch and (settings.read_only or role.read_only or task.read_only):
        raise UsageError("bad_task", f"Task {task.name!r} merges a branch, so it cannot be read-only.")
    chosen = (selection.for_branch if task.branch else selection.for_task)(task, route, role, settings)
    if task.needs_model and chosen.worker == "shell":
        raise UsageError(
            "bad_option",
            f"Task {task.name!r} is written for a model, and would be run as a command. "
            "Choose another worker than shell.",
        )
    by_role = stronger(settings.isolation, role.isolation) if settings.isolation else role.isolation
    read_only = settings.read_only or role.read_only or bool(task.read_only)
    turns = _limit("max_turns", task, settings, role.max_turns)
    harmless = read_only and not (selection.is_program(chosen.worker) or role.wants_shell)
    return Spec(
        task=task,
        role=role,
        name=str(task.name),
        worker=chosen.worker,
        model=chosen.model,
        isolation=task.isolation or by_role,
        read_only=read_only,
        timeout=_limit("timeout", task, settings),
        max_turns=min(turns, role.max_turns or turns),
        retries=_limit("retries", task, settings),
        repairs=_limit("repairs", task, settings),
        edits_tests=settings.edits_tests if task.edits_tests is None else task.edits_tests,
        labels=tuple(sorted({*settings.labels, *task.labels})),
        notice=chosen.notice,
        duty=duty,
        risk=None if duty else rate(task.prompt, task.context, harmless=harmless),
    )


def requirements_for_checks(settings: Settings) -> Requirements:
    return Requirements(isolation=settings.isolation, labels=tuple(sorted(settings.labels)))


def resolve_child(
    task: Task, parent: Spec, settings: Settings, roles: Catalog, upstream: Sequence[str]
) -> Spec:
    """A child's spec. Unless it or its role says otherwise, it has the worker and model of its parent."""
    if task.worker and ":" in task.worker and task.worker != parent.worker:
        raise UsageError("spawn_refused", "Only the user may name a program as a worker.")
    inherited = settings.model_copy(update={"worker": parent.worker, "model": parent.model, "role": None})
    keys = {
        **task.given(),
        "name": None,
        "after": upstream,
        "isolation": None,
        "land": None,
        "branch": None,
        "closes": None,
        "edits_tests": None,
        "read_only": parent.read_only or task.read_only,
        "priority": parent.task.priority,
        "labels": parent.task.labels or None,
    }
    for key in ("timeout", "max_turns", "retries", "repairs"):
        if (own := getattr(task, key)) is not None:
            keys[key] = min(own, getattr(parent, key))
        else:
            keys[key] = getattr(parent.task, key)
    spec = resolve_task(Task.parse(keys), inherited, roles)
    if not may_start(parent.role.rights, spec.role.name):
        raise UsageError(
            "spawn_refused",
            f"Your role may not start a {spec.role.name} agent. Choose a kind that the Agent tool lists, "
            "or do the work yourself.",
        )
    ceiling = handed_on(parent.role, parent.ceiling, spec.role.name)
    isolation = stronger(parent.isolation, spec.role.isolation)
    return replace(spec, role=ceiling.over(spec.role), ceiling=ceiling, isolation=isolation)


def fallback_for(spec: Spec, settings: Settings) -> Spec | None:
    chosen = selection.for_fallback(spec.worker, spec.model, settings.fallback)
    return replace(spec, worker=chosen.worker, model=chosen.model) if chosen else None


def has_reviewer(author: Spec, settings: Settings, roles: Catalog) -> bool:
    """Whether there is a model to ask about the author's work."""
    if not (settings.worker or settings.review_with) and author.is_program:
        return False
    return not _reviewer(author, settings, roles, {}).is_program


def _reviewer(author: Spec, settings: Settings, roles: Catalog, keys: dict[str, Any]) -> Spec:
    keys = {"name": "review", "role": settings.review or "reviewer", "read_only": True, **keys}
    choice = settings.review_with
    if not choice and selection.is_program(settings.worker or "") and is_native(settings.model or ""):
        choice = settings.model if author.is_program else None  # The run's worker has no use for it.
    return _for_author("review", author, choice, settings, roles, keys)


def reviewer_for(author: Spec, settings: Settings, roles: Catalog, **keys: Any) -> Spec:
    spec = _reviewer(author, settings, roles, keys)
    if spec.is_program:
        raise UsageError(
            "bad_option",
            "A review needs a model, and the run's worker has none. Name one: --review-with claude, "
            "or a model such as anthropic:ID.",
        )
    return spec


def arbiter_for(author: Spec, settings: Settings, roles: Catalog, **keys: Any) -> Spec | None:
    """It inherits its author's limits. A shell task or a function gets one only if `--arbiter` is set."""
    if settings.arbiter == "none" or (author.is_program and not settings.arbiter):
        return None
    check = None if settings.expect_failing or settings.baseline else settings.check
    keys = {"name": "arbiter", "role": DEFAULT_ROLE, "check": check, **keys}
    spec = _for_author("arbitrate", author, settings.arbiter, settings, roles, keys)
    if spec.is_program:
        raise UsageError("bad_option", "--arbiter takes an agent CLI, a model such as anthropic:ID, or none.")
    ceiling = handed_on(author.role, author.ceiling, spec.role.name)
    return replace(spec, role=ceiling.over(spec.role), ceiling=ceiling)


def _for_author(
    duty: Duty, author: Spec, choice: str | None, settings: Settings, roles: Catalog, keys: dict[str, Any]
) -> Spec:
    """`choice` names a worker or a model. The default is the author's. It may start no agents."""
    if not (author.is_program or author.worker == settings.worker):
        settings = settings.model_copy(update={"worker": author.worker, "model": author.model})
    shared = {"prompt": "-", "priority": author.task.priority, "labels": author.task.labels or None}
    task = Task.parse(shared | keys | (selection.worker_or_model(choice) if choice else {}))
    spec = resolve_task(task, settings, roles, duty)
    role = replace(spec.role, rights=Rights((*spec.role.rights.lists, _NO_CHILDREN)))
    return replace(spec, role=role, isolation=stronger(author.isolation, spec.role.isolation))


def _limit(key: str, task: Task, settings: Settings, of_role: int | None = None) -> Any:
    """A limit that the user set for the run is a ceiling. A task may exceed a mere default."""
    own, of_run = getattr(task, key), getattr(settings, key)
    if own is None and (own := of_role) is None:
        return of_run
    return min(own, of_run) if key in settings.model_fields_set else own


class TaskRegistry:
    """The names and ids of a run's top-level tasks.

    An id comes from a task's content, never from the order in which agents start. That content includes the
    ids of its prerequisites, so that an edit to a task reaches its dependants.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._namer = Namer()
        self.initial = named(list(tasks), self._namer)
        """Those that no program spawns."""
        self.joined: set[str] = set()
        """The names of those among them that a person has added."""
        self.ids: dict[str, str] = {}
        prerequisites_first(self.initial)
        self._run: list[str | None] = []
        self._repeats: Counter[str] = Counter()

    @property
    def has_list(self) -> bool:
        """Whether it was given tasks at the start, as a workflow's is not."""
        return len(self.initial) > len(self.joined)

    def open(self, run: str, base: str | None, specs: Sequence[Spec]) -> None:
        """`specs` are those of the initial tasks."""
        self._run = [run, base]
        for index in prerequisites_first(self.initial):
            self.add(specs[index])

    def joining(self, tasks: Sequence[Task], taken: Iterable[str] = ()) -> list[Task]:
        """Those of `tasks` that it lacks, with names that are free. Raises `UsageError` for a bad `after`."""
        known = {_identity(task): str(task.name) for task in self.initial}
        listed = [str(task.name) for task in self.initial]
        namer, names, new = Namer([*listed, *self.ids, *taken]), dict[str, str](), dict[int, Task]()
        wanted = [task.model_copy(update={"name": task.name or default_name(task)}) for task in tasks]
        for index in prerequisites_first(wanted, set(listed)):
            task, name = wanted[index], str(wanted[index].name)
            if task.after:
                task = task.model_copy(update={"after": tuple(names.get(each, each) for each in task.after)})
            if not (found := known.get(_identity(task))):
                new[index] = task.model_copy(update={"name": (found := namer.unique(name))})
            names[name] = found
        return [new[index] for index in sorted(new)]

    def join(self, tasks: Sequence[Task]) -> None:
        """`tasks` are from `joining`."""
        self.initial += named(tasks, self._namer)
        self.joined.update(str(task.name) for task in tasks)

    def name(self, task: Task) -> Task:
        """`task` with a unique name. Raises `UsageError` if it comes after an unknown one."""
        for name in task.after:
            if name not in self.ids:
                hint = suggestion(name, list(self.ids)) if self.ids else ""
                raise UsageError("bad_task", f"No task named {name!r} has been spawned yet. {hint}".strip())
        if len(self.ids) >= 2 * MAX_TASKS:
            raise UsageError("too_many_agents", f"The run has been given {len(self.ids):,} tasks, the most.")
        return named([task], self._namer)[0]

    def add(self, spec: Spec) -> str:
        digest = _digest([self._run, _content(spec), sorted({self.ids[name] for name in spec.task.after})])
        self._repeats[digest] += 1
        self.ids[spec.name] = digest_of(digest, self._repeats[digest])
        return self.ids[spec.name]


def _identity(task: Task) -> object:
    return (
        frozenset(task.after),
        task.prompt,
        task.context,
        task.branch,
        task.check,
        task.role,
        task.worker,
        task.model,
    )


def child_id(parent: str, spec: Spec, fork: bool = False) -> str:
    """It does not count repeats, so that asking twice for the same thing finds the same child."""
    return digest_of(parent, _content(spec), spec.role.name, sorted(spec.task.after), fork)


def digest_of(*parts: object) -> str:
    return _digest(parts)[:12]


def _content(spec: Spec) -> list[object]:
    """It leaves out the run's worker and model, so that a resume with others repeats no finished work."""
    task = spec.task
    worker = spec.worker.partition("#")[0] if spec.worker.startswith(selection.PYTHON) else task.worker
    schema = as_json_schema(task.schema)
    prompts = [task.context, task.prompt, spec.role.prompt]
    return [*prompts, worker, task.model, spec.read_only, task.check, schema, *filter(None, [task.branch])]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
