"""The id that a resume finds an agent by."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence

from fanfold.core.schemas import as_json_schema
from fanfold.fleet.spec import Spec
from fanfold.workers.selection import PYTHON


class Identities:
    """Gives an agent an id from its content, never from the order in which agents start.

    The ids of what it comes after are part of that content, so an edit reaches a task's dependants.
    """

    def __init__(self, run: str, base: str | None) -> None:
        self._run = [run, base]
        self._repeats: Counter[str] = Counter()

    def of(self, spec: Spec, upstream: Sequence[str]) -> str:
        digest = _digest([self._run, _content(spec), sorted(set(upstream))])
        self._repeats[digest] += 1
        return _digest([digest, self._repeats[digest]])[:12]


def child_id(parent: str, spec: Spec, fork: bool) -> str:
    """With no count of repeats in it, so that asking twice for the same thing finds the same child."""
    return _digest([parent, _content(spec), spec.role.name, sorted(spec.task.after), fork])[:12]


def digest_of(*parts: object) -> str:
    return _digest(parts)[:12]


def _content(spec: Spec) -> list[object]:
    """Only the task's own worker and model. Moving a paused run to another must not repeat finished work."""
    task = spec.task
    worker = spec.worker.partition("#")[0] if spec.worker.startswith(PYTHON) else task.worker
    schema = as_json_schema(task.schema)
    return [
        task.context,
        task.prompt,
        spec.role.prompt,
        worker,
        task.model,
        spec.read_only,
        task.check,
        schema,
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
