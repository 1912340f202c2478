"""The user's rules for choosing a task's role, worker and model with no model call."""

import re
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from fanfold.core.names import slug
from fanfold.core.options import Options, Text, Texts
from fanfold.core.ownership import covers
from fanfold.core.task import Task, vouched_words

_PATH_LIKE = re.compile(r"[^\s\"'`(),;:<>\[\]]+")
_WORD = "[A-Za-z0-9_]"  # Only these end a word: a Korean noun runs straight into its particle.


class When(Options):
    """Every key that is set must match, by any one of its values."""

    path: Texts = ()
    keyword: Texts = ()
    role: Texts = ()

    def matches(self, task: Task, role: str) -> bool:
        return (
            (not self.role or slug(role) in map(slug, self.role))
            and (
                not self.keyword
                or any(_says(vouched_words(task.prompt, task.needs_model), word) for word in self.keyword)
            )
            and (not self.path or any(covers(p, path) for path in _paths(task) for p in self.path))
        )


class Route(Options):
    when: Annotated[When, BeforeValidator(When.nested)]
    role: Text | None = None
    worker: Text | None = None
    model: Text | None = None

    @model_validator(mode="after")
    def _chooses(self) -> Self:
        if not (self.role or self.worker or self.model):
            raise ValueError("A rule must choose a role, a worker or a model.")
        return self


def route_for(task: Task, role: str, routes: Sequence[Route]) -> Route | None:
    """The first rule that matches. `role` is the one that the task would have without any."""
    return next((route for route in routes if route.when.matches(task, role)), None)


def _says(text: str, keyword: str) -> bool:
    words = r"\s+".join(map(re.escape, keyword.split()))
    return bool(re.search(f"(?<!{_WORD}){words}(?!{_WORD})", text, re.IGNORECASE))


def _paths(task: Task) -> list[str]:
    """What the task owns, or else the paths that its prompt names."""
    words = (word.rstrip(".!?") for word in _PATH_LIKE.findall(vouched_words(task.prompt, task.needs_model)))
    return [path.removeprefix("./") for path in task.owns or (w for w in words if "/" in w or "." in w)]
