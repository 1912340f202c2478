"""What tokens cost, from the list prices that ship with genai-prices."""

from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


def load() -> None:
    """Do the slow import now. It blocks, so call it from a thread before the first `price`."""
    has_price("gpt-5")


def price(
    model: str,
    *,
    input_tokens: int,
    output_tokens: int,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
    searches: int = 0,
    provider: str | None = None,
) -> float | None:
    """Dollars for one call, or None if a price is unknown. `input_tokens` includes the cached ones."""
    from genai_prices import Usage

    if not (found := _find(model, provider)):
        return None
    seller, info = found
    usage = Usage(
        # genai-prices raises if the parts exceed the whole, as they do where a server counts them apart.
        input_tokens=max(input_tokens, cache_read_tokens + cache_write_tokens),
        output_tokens=output_tokens,
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
    )
    cost = info.calc_price(usage, seller).total_price
    if searches:
        if not (fee := info.calc_price(Usage(web_searches=searches), seller).total_price):
            return None
        cost += fee
    return float(cost)


def has_price(model: str, provider: str | None = None) -> bool:
    return price(model, input_tokens=1, output_tokens=1, provider=provider) is not None


def context_window(model: str, provider: str | None) -> int | None:
    found = _find(model, provider)
    return found[1].context_window if found else None


def provider_at(url: str) -> str | None:
    """The provider whose API is at `url`, if it is a known one."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(None, None, url).id
    except LookupError:
        return None


@lru_cache(maxsize=256)
def _find(model: str, provider: str | None) -> "tuple[Provider, ModelInfo] | None":
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        return None
