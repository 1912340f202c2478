"""Times, sizes and spend as people read them."""

from fanfold.core.values import Usage


def clock(seconds: float) -> str:
    minutes, second = divmod(max(0, int(seconds)), 60)
    return f"{minutes}:{second:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def spend(usage: Usage) -> str:
    """Dollars where the price is known, else tokens. `~` marks an estimate."""
    return ("~" if usage.estimated else "") + _amount(usage)


def _amount(usage: Usage) -> str:
    if usage.cost_usd is not None:
        return "<$0.01" if 0 < usage.cost_usd < 0.005 else f"${usage.cost_usd:,.2f}"
    for unit, suffix in ((10**6, "M"), (10**3, "k")):
        if usage.tokens >= unit:
            decimals = 1 if usage.tokens < 10 * unit else 0
            return f"{usage.tokens / unit:.{decimals}f}{suffix} tok"
    return f"{usage.tokens} tok" if usage.tokens else ""


def size(count: int) -> str:
    for unit, suffix in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if count >= unit:
            return f"{count / unit:.1f} {suffix}"
    return f"{count} B"
