"""Limits that hold for all of a server's runs together, so that a host gains nothing by spawning more."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fanfold.core.errors import UsageError
from fanfold.core.state import RunState

SHARED = ("budget", "max_tokens", "max_agents", "jobs")
Amounts = Mapping[str, float]


def used_by(state: RunState) -> Amounts:
    total = state.total
    return {"budget": total.known_cost, "max_tokens": total.usage.tokens, "max_agents": len(state.history)}


@dataclass(frozen=True, slots=True)
class Claim:
    """A run's part of the shared limits: its own limits while it is going, and afterwards what it used."""

    limits: Amounts = field(default_factory=dict)
    used: Amounts = field(default_factory=dict)
    before: Amounts = field(default_factory=dict)
    """What it had used before this server first resumed it."""

    def on(self, key: str) -> float:
        return max(self.limits.get(key, 0), self.used.get(key, 0)) - self.before.get(key, 0)


def grant(
    options: Mapping[str, Any], claims: Iterable[Claim], asked: Amounts, used: Amounts
) -> dict[str, Any]:
    """A run's limits: what it has `used`, plus what it `asked` for or else all that is left."""
    claims, limits = list(claims), {}
    for key in SHARED:
        left = round(options[key] - sum(claim.on(key) for claim in claims), 6) if key in options else None
        if left is not None and left <= 0:
            if key == "max_agents" and used.get(key):
                left = 0  # The agents that it has can go on.
            else:
                raise _exhausted(key, options[key], any(claim.limits for claim in claims))
        if shares := [share for share in (left, asked.get(key)) if share is not None]:
            limit = used.get(key, 0) + min(shares)
            limits[key] = limit if key == "budget" else int(limit)
    return limits


def _exhausted(key: str, limit: float, reserved: bool) -> UsageError:
    advice = "Only the user can raise it."
    if reserved:
        advice = (
            f"Runs that are going hold the rest. Wait for one to end; next time give each a smaller `{key}`."
        )
    flag = f"--{key.replace('_', '-')} {limit:,.10g}"
    return UsageError("over_ceiling", f"Nothing is left of {flag}, which all runs share. {advice}")
