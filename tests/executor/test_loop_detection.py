from hypothesis import given
from hypothesis import strategies as st

from fanfold.executor.watchdog import LOOP_ROUNDS, LoopDetector


@given(st.lists(st.integers(0, 3), max_size=10), st.lists(st.integers(0, 3), min_size=1, max_size=3))
def test_any_short_circle_is_noticed(before, circle):
    repeats = LoopDetector()
    assert [repeats.is_loop("Bash", str(call), "same") for call in before + circle * LOOP_ROUNDS][-1]


@given(st.lists(st.integers(0, 1), max_size=60))
def test_calls_whose_results_change_are_no_circle(calls):
    repeats = LoopDetector()
    assert not any(repeats.is_loop("Bash", str(call), str(turn)) for turn, call in enumerate(calls))
