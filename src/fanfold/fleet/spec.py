"""A task with every option settled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from fanfold.core.errors import UsageError
from fanfold.core.model import ToolSpec
from fanfold.core.risk import Risk, rate
from fanfold.core.role import Role
from fanfold.core.routes import route_for
from fanfold.core.settings import Settings
from fanfold.core.task import Task
from fanfold.core.text import one_line
from fanfold.core.values import Duty, Json
from fanfold.executor.protocol import Requirements
from fanfold.models import is_native
from fanfold.roles import DEFAULT_ROLE
from fanfold.roles.catalog import Catalog
from fanfold.roles.inheritance import Ceiling, handed_on, may_start, stronger
from fanfold.store.database import Memory
from fanfold.workers.selection import AGENT_CLIS, is_program, select


class Lender(Protocol):
    """Tools of a seat's own. They take the place of any delegation tool with the same name."""

    @property
    def specs(self) -> Sequence[ToolSpec]: ...

    async def call(self, tool: str, arguments: Json) -> str: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Seat:
    """What makes an agent one turn of a longer conversation: a teammate's, or a gateway session's."""

    member: str | None
    """With a name, the turn's failure is not the run's."""
    memory: Memory
    standing: str
    """The start of that conversation."""
    opening: str
    begun: bool = False
    """The memory is known to hold a part of this turn."""
    folder: Path | None
    """Where the member last worked."""
    desk: Lender | None
    delegates: bool
    briefing: str | None = None
    """In place of what a task's agent is told of its situation."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    task: Task
    name: str
    role: Role
    """As it holds for this agent: under its ceiling."""
    ceiling: Ceiling = field(default_factory=Ceiling)
    worker: str
    model: str | None
    isolation: str | None
    """None is the default, which alone may fall back."""
    read_only: bool
    timeout: float
    max_turns: int
    retries: int
    repairs: int
    labels: tuple[str, ...] = ()
    notice: str | None = None
    seat: Seat | None = None
    duty: Duty | None = None
    risk: Risk | None = None
    """None for one with a duty, whose prompt holds others' words."""

    @property
    def is_program(self) -> bool:
        return is_program(self.worker)

    @property
    def requirements(self) -> Requirements:
        return Requirements(
            worker=self.worker,
            model=self.model,
            isolation=self.isolation,
            role=self.role,
            read_only=self.read_only,
            labels=self.labels,
        )

    def renamed(self, name: str) -> "Spec":
        return replace(self, name=name)

    @property
    def full_prompt(self) -> str:
        return "\n\n".join(filter(None, [self.task.context, self.task.prompt]))

    @property
    def commit_message(self) -> str:
        prompt = self.task.prompt.strip()
        subject = one_line(prompt.partition("\n")[0].removeprefix("# "), 72)
        body = "" if subject == prompt else f"{prompt[:4_000]}\n\n"
        return f"{subject}\n\n{body}Fanfold-Task: {one_line(self.name)}\n"


def settle(task: Task, settings: Settings, roles: Catalog, duty: Duty | None = None) -> Spec:
    """Fill in a named task's options from the first rule that matches, its role, and its run."""
    name = task.role or settings.role or DEFAULT_ROLE
    # The words and paths in a duty's prompt are other agents', and say nothing about the duty.
    rules = [r for r in settings.routes if not duty or (r.when.role and not (r.when.keyword or r.when.path))]
    route = route_for(task, name, rules)
    role = roles.find(task.role or (route and route.role) or name)
    # A rule's model is meant for the rule's worker, and not for one that the task has chosen.
    own = task.worker or is_native(task.model or "")
    routed = route if route and not (own and (route.worker or is_native(route.model or ""))) else None
    chosen = select(
        task.worker or (routed.worker if routed else None),
        task.model or (routed.model if routed else None),
        role,
        settings,
    )
    by_role = stronger(settings.isolation, role.isolation) if settings.isolation else role.isolation
    read_only = settings.read_only or role.read_only or bool(task.read_only)
    turns = _limit("max_turns", task, settings, role.max_turns)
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
        labels=tuple(sorted({*settings.labels, *task.labels})),
        notice=chosen.notice,
        duty=duty,
        risk=None
        if duty
        else rate(
            task.prompt,
            task.context,
            harmless=read_only and not (is_program(chosen.worker) or role.wants_shell),
        ),
    )


def requirements_for_checks(settings: Settings) -> Requirements:
    return Requirements(isolation=settings.isolation, labels=tuple(sorted(settings.labels)))


def inherit(task: Task, parent: Spec, settings: Settings, roles: Catalog, upstream: Sequence[str]) -> Spec:
    """A child's spec. Unless it or its role says otherwise, it has the worker and model of its parent."""
    if task.worker and ":" in task.worker and task.worker != parent.worker:
        raise UsageError("spawn_refused", "Only the user may name a program as a worker.")
    runs = settings.model_copy(update={"worker": parent.worker, "model": parent.model, "role": None})
    keys = {
        **task.given(),
        "name": None,
        "after": upstream,
        "isolation": None,
        "land": None,
        "read_only": parent.read_only or task.read_only,
        "priority": parent.task.priority,
        "labels": parent.task.labels or None,
    }
    for key in ("timeout", "max_turns", "retries", "repairs"):
        if (own := getattr(task, key)) is not None:
            keys[key] = min(own, getattr(parent, key))
        else:
            keys[key] = getattr(parent.task, key)
    spec = settle(Task.parse(keys), runs, roles)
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
    """`fallback` is an agent CLI, a native model, or another model for the same CLI."""
    wanted = settings.fallback
    if not wanted or (spec.worker == "native" and not (is_native(wanted) or _names_worker(wanted))):
        return None
    if _names_worker(wanted):
        other = replace(spec, worker=wanted, model=None)
    else:
        other = replace(spec, worker="native" if is_native(wanted) else spec.worker, model=wanted)
    return None if other == spec or spec.is_program else other


def reviewer_for(author: Spec, settings: Settings, roles: Catalog, **keys: Any) -> Spec:
    keys = {"name": "review", "role": settings.review or "reviewer", "read_only": True, **keys}
    spec = _aide("review", author, settings.review_with, settings, roles, keys)
    if spec.is_program:
        raise UsageError(
            "bad_option",
            "A review needs a model, and the run's worker has none. Name one: --review-with claude, "
            "or a model such as anthropic:ID.",
        )
    return spec


def arbiter_for(author: Spec, settings: Settings, roles: Catalog, **keys: Any) -> Spec | None:
    """It has no right that its author could not hand on. A command's author gets one only if it is named."""
    if settings.arbiter == "none" or (author.is_program and not settings.arbiter):
        return None
    check = None if settings.expect_failing else settings.check
    keys = {"name": "arbiter", "role": DEFAULT_ROLE, "check": check, **keys}
    spec = _aide("arbitrate", author, settings.arbiter, settings, roles, keys)
    if spec.is_program:
        raise UsageError("bad_option", "--arbiter takes an agent CLI, a model such as anthropic:ID, or none.")
    ceiling = handed_on(author.role, author.ceiling, spec.role.name)
    return replace(spec, role=ceiling.over(spec.role), ceiling=ceiling)


def reducer_for(settings: Settings, roles: Catalog, **keys: Any) -> Spec:
    return settle(Task.parse({"role": DEFAULT_ROLE, **keys, "read_only": True}), settings, roles, "reduce")


def _aide(
    duty: Duty, author: Spec, named: str | None, settings: Settings, roles: Catalog, keys: dict[str, Any]
) -> Spec:
    """`named` is a worker or a model. Without it, the author's worker serves."""
    if not (author.is_program or author.worker == settings.worker):
        settings = settings.model_copy(update={"worker": author.worker, "model": author.model})
    if named:
        keys["worker" if _names_worker(named) else "model"] = named
    spec = settle(
        Task.parse(
            {"prompt": "-", "priority": author.task.priority, "labels": author.task.labels or None, **keys}
        ),
        settings,
        roles,
        duty,
    )
    return replace(spec, isolation=stronger(author.isolation, spec.role.isolation))


def _names_worker(name: str) -> bool:
    """For an option that takes a worker or a model."""
    return name in AGENT_CLIS or name.startswith("acp:")


def _limit(key: str, task: Task, settings: Settings, roles: int | None = None) -> Any:
    """A limit that the user set for the run is a ceiling. A default is only a default."""
    own, runs = getattr(task, key), getattr(settings, key)
    if own is None and (own := roles) is None:
        return runs
    return min(own, runs) if key in settings.model_fields_set else own
