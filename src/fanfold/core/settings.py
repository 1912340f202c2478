"""The options of a run."""

import json
import re
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from fanfold.core.options import Amount, Count, Options, Positive, Text, Texts
from fanfold.core.role import TIERS
from fanfold.core.task_routes import Route

OF_CHECKING = ("check", "results", "setup", "baseline", "expect_failing", "edits_tests")
"""The options that say how a change is checked."""


def _lanes(limits: dict[str, int]) -> dict[str, int]:
    if not all(re.fullmatch(r"(role|provider):\S+", lane.lower()) for lane in limits):
        raise ValueError("should name each lane as role:NAME or provider:NAME")
    return {lane.lower(): limit for lane, limit in limits.items()}


def _paths(given: object) -> object:
    items = given if isinstance(given, list | tuple) else [given]
    return [str(item) if isinstance(item, PurePath) else item for item in items]


def _tiers(given: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    tiers = {
        provider.lower(): {TIERS.get(tier.lower(), tier.lower()): model for tier, model in models.items()}
        for provider, models in given.items()
    }
    if any(tier not in TIERS.values() for models in tiers.values() for tier in models):
        raise ValueError("should give each provider's fast, standard or deep model")
    return tiers


def _json_text(given: object) -> object:
    return json.dumps(given, default=str) if isinstance(given, dict) else given


def _memory(size: int) -> int:
    if size < 10**7:
        raise ValueError("should be at least 10MB, with its unit")
    return size


class Settings(Options):
    """Run options, under the names that flags, task files and settings files share."""

    jobs: Positive = 8
    check: Text | None = None
    results: Texts = ()
    baseline: bool = False
    expect_failing: bool = False
    edits_tests: bool = False
    setup: Text | None = None
    worker: Text | None = None
    model: Text | None = None
    role: Text | None = None
    roles: Annotated[Texts, BeforeValidator(_paths)] = ()
    agents: Annotated[Text, BeforeValidator(_json_text)] | None = None
    routes: tuple[Annotated[Route, BeforeValidator(Route.nested)], ...] = ()
    tiers: Annotated[dict[str, dict[str, Text]], AfterValidator(_tiers)] = {}  # noqa: RUF012
    context_window: Annotated[int, Field(ge=1_000)] | None = None
    fallback: Text | None = None
    withhold_key: bool = False
    isolation: Text | None = None
    allow_write: Annotated[Texts, BeforeValidator(_paths)] = ()
    allow_read: Annotated[Texts, BeforeValidator(_paths)] = ()
    env: Texts = ()
    no_network: bool = False
    allow_fetch: Texts = ()
    searxng: Text | None = None
    memory: Annotated[ByteSize, AfterValidator(_memory)] | None = None
    cpus: Amount | None = None
    cpu_time: Amount | None = None
    image: Text | None = None
    kernel: Text | None = None
    cluster: Text | None = None
    exchange: Text | None = None
    labels: Texts = ()
    read_only: bool = False
    base: Text | None = None
    include_dirty: bool = False
    budget: Amount | None = None
    no_extra_usage: bool = False
    max_tokens: Positive | None = None
    max_agents: Positive = 1_000
    max_delegated: Count = 32
    max_depth: Annotated[int, Field(ge=1, le=5)] = 3
    lanes: Annotated[dict[str, Positive], AfterValidator(_lanes)] = {}  # noqa: RUF012 (pydantic copies it)
    max_turns: Positive = 100
    timeout: Amount = 3600
    stall: Amount = 900
    max_wait: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 6 * 3600
    retries: Count = 2
    repairs: Count = 2
    review: Text | None = None
    review_with: Text | None = None
    arbiter: Text | None = None
    gate: bool = False
    alert: Text | None = None
    notify: Text | None = None
    arg: dict[str, Any] = {}  # noqa: RUF012
    dry_run: bool = False
