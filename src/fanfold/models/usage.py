"""What one call used: the server's own figures, and an estimate of those that it left out."""

from dataclasses import dataclass
from typing import Any

from fanfold.core.values import Usage
from fanfold.models import prices

BYTES_PER_TOKEN = 4  # Bytes follow tokens more closely than characters do, in most scripts.

_MOST = 10**12
_TICKS_PER_DOLLAR = 10**10


@dataclass(frozen=True, slots=True)
class Counts:
    """As a server reported them. Some report zeros, so 0 means that a count is missing."""

    input: int = 0
    """Cached tokens included."""
    output: int = 0
    """Reasoning included."""
    cache_read: int = 0
    cache_write: int = 0
    searches: int = 0
    cost: float | None = None


def figure(holder: Any, *path: str) -> float | None:
    """The amount at `path`, if there is a sound one. A reply is not thrown away for its bookkeeping."""
    for key in path:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return float(holder) if type(holder) in (int, float) and 0 <= holder <= _MOST else None


def count(holder: Any, *path: str) -> int:
    return int(figure(holder, *path) or 0)


def openai_counts(usage: Any, taken: str, given: str) -> Counts:
    """Read the `usage` of one of OpenAI's APIs, which names input and output `taken` and `given`."""
    prompt, output = count(usage, taken), count(usage, given)
    reasoning = count(usage, f"{given}_details", "reasoning_tokens") or count(usage, "reasoning_tokens")
    # OpenAI counts reasoning within the output. xAI counts it beside the output, and only in the total.
    if reasoning > output:
        output += reasoning
    if prompt:
        output = max(output, count(usage, "total_tokens") - prompt)
    cost = figure(usage, "cost")
    if (ticks := figure(usage, "cost_in_usd_ticks")) is not None:
        cost = ticks / _TICKS_PER_DOLLAR
    elif cost is not None and usage.get("is_byok"):  # Then OpenRouter's own cost is only its fee.
        cost += figure(usage, "cost_details", "upstream_inference_cost") or 0
    read, written = (count(usage, f"{taken}_details", key) for key in ("cached_tokens", "cache_write_tokens"))
    return Counts(prompt, output, read, written, cost=cost)


def usage_of(counts: Counts, sent: int, received: int, model: str, provider: str | None) -> Usage:
    """`sent` and `received` are the bytes of the request and of the model's output."""
    taken = counts.input or -(-sent // BYTES_PER_TOKEN)
    given = counts.output or -(-received // BYTES_PER_TOKEN)
    if not taken and not given:
        return Usage()
    # A proxy that knows no price reports a cost of 0, which must not defeat a budget.
    cost = counts.cost or prices.price(
        model,
        provider=provider,
        input_tokens=taken,
        output_tokens=given,
        cache_read_tokens=counts.cache_read,
        cache_write_tokens=counts.cache_write,
        searches=counts.searches,
    )
    estimated = (taken, given) != (counts.input, counts.output)
    return Usage(taken, given, counts.cost if cost is None else cost, estimated)
