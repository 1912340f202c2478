from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.values import Usage
from fanfold.gateway.config import Config
from fanfold.gateway.limits import DailyBudget, LimitError, RateLimiter
from fanfold.gateway.store import Store
from fanfold.testing import Call
from tests.gateway.talking import talking


async def test_the_days_budget_stops_calls_and_outlasts_a_restart(repo, scripted):
    model = scripted(lambda request: Call("Glob", pattern=f"*{request.turn}"))
    async with talking(daily_tokens=300) as talk:
        assert "the gateway has used 360 tokens" in (await talk.ask("loop")).text
    async with talking({"max_tokens": 300}) as talk:
        with pytest.raises(LimitError, match="midnight"):
            await talk.send("more", "direct:u2")
    assert len(model.requests) == 3


async def test_the_budget_starts_afresh_at_midnight_in_its_zone(tmp_path):
    now, store = datetime(2026, 3, 1, 22, 30, tzinfo=UTC).timestamp(), Store(tmp_path / "db")
    daily_budget = DailyBudget(
        store, Config.parse({"daily_budget": 1, "timezone": "europe/berlin"}), lambda: now
    )
    daily_budget.add(Usage(10, 0, 1.0))
    with pytest.raises(LimitError) as refused:
        daily_budget.check()
    assert refused.value.retry_after == 1_800
    now += 1_800
    assert daily_budget.today()[1].known_cost == 0
    await store.aclose()


@given(st.integers(1, 20), st.lists(st.tuples(st.floats(0, 20), st.sampled_from("ab")), max_size=100))
def test_no_sender_passes_its_rate_and_the_stated_wait_is_enough(limit, steps):
    now = 0
    rate, passed = RateLimiter(limit, lambda: now), {"a": [], "b": []}
    for seconds, sender in steps:
        now += seconds
        if wait := rate.wait(sender):
            assert len(passed[sender]) >= limit
            now += wait + 1e-5
            assert not rate.wait(sender)
        passed[sender].append(now)
        for count, since in enumerate(reversed(passed[sender]), 1):
            assert count <= limit * (1 + (now - since + 1e-3) / 60)
