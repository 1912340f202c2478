from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.state import Tally
from fanfold.core.values import Usage
from fanfold.executor.watchdog import LOOP_ROUNDS, LoopDetector
from fanfold.scheduling.limits import Budget


@given(st.lists(st.integers(0, 3), max_size=10), st.lists(st.integers(0, 3), min_size=1, max_size=3))
def test_any_short_circle_is_noticed(before, circle):
    repeats = LoopDetector()
    assert [repeats.is_loop("Bash", str(call), "same") for call in before + circle * LOOP_ROUNDS][-1]


@given(st.lists(st.integers(0, 1), max_size=60))
def test_calls_whose_results_change_are_no_circle(calls):
    repeats = LoopDetector()
    assert not any(repeats.is_loop("Bash", str(call), str(turn)) for turn, call in enumerate(calls))


@given(st.integers(1, 30), st.integers(1, 30))
def test_a_budget_warns_from_four_fifths_and_is_spent_at_the_whole(dimes, calls):
    spent, budget = Tally(), Budget(usd=dimes / 10, tokens=10**6)
    for _ in range(calls):
        spent.replace(Usage(), Usage(1, 1, 0.1))
    assert bool(budget.exhausted(spent)) == (calls >= dimes)
    assert bool(budget.warning(spent)) == (4 * dimes <= 5 * calls < 5 * dimes)
