"""Limits on spend, for a run or for one agent and everything below it."""

from dataclasses import dataclass

from fanfold.core.state import Tally
from fanfold.core.values import Reason

WARN_AT = 0.8


@dataclass(frozen=True, slots=True)
class Budget:
    usd: float | None = None
    tokens: int | None = None
    owner: str | None = None
    """The agent whose subtree it covers. None is the whole run."""
    remedy: str | None = None
    """What to do once it is spent, if not to raise it."""

    def __bool__(self) -> bool:
        return bool(self.usd or self.tokens)

    def __str__(self) -> str:
        limits = [self.usd and f"${self.usd:,g}", self.tokens and f"{self.tokens:,} tokens"]
        return " and ".join(limit for limit in limits if isinstance(limit, str))

    def share(self, spent: Tally) -> float:
        """How much of the tighter limit is used."""
        usd = round(spent.known_cost / self.usd, 10) if self.usd else 0
        return max(usd, spent.usage.tokens / self.tokens if self.tokens else 0)

    def exhausted(self, spent: Tally) -> Reason | None:
        if self.share(spent) < 1:
            return None
        by_tokens = self.tokens and spent.usage.tokens >= self.tokens
        key = "max_tokens" if by_tokens else "budget"
        used = f"{spent.usage.tokens:,} tokens" if by_tokens else f"${spent.known_cost:,.4g}"
        mend = f"raise its `{key}`" if self.owner else f"resume with a higher --{key.replace('_', '-')}"
        return Reason(
            "budget", f"{self.owner or 'the run'} has used {used} of its {self}; {self.remedy or mend}"
        )

    def warning(self, spent: Tally) -> str | None:
        if not WARN_AT <= (share := self.share(spent)) < 1:
            return None
        return f"{self.owner or 'The run'} has passed {WARN_AT:.0%} of its {self} ({share:.0%} used)."
