"""How long a hold lasts, from a series of refusals."""

from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.accounts import PLAN_SPENT, Account
from fanfold.core.events import AttemptStarted, Held
from fanfold.core.values import Reason
from fanfold.scheduling.holds import UNPROVEN_SECONDS, planned

START, MAX_WAIT = 1e9, 6 * 3600
DOWN, SPENT = Reason("unavailable", "502"), Reason("quota", "spent")


def refusal(reason, at, resets_at=None):
    return Held("account", "provider", reason, resets_at, at=at)


@given(
    st.sampled_from([(DOWN, None), (SPENT, -600), (SPENT, 0), (SPENT, 1), (SPENT, 9_000), (PLAN_SPENT, -1)]),
    st.booleans(),
)
def test_a_provider_that_never_recovers_is_tried_seldom_and_not_for_ever(case, answers_each_try):
    (reason, reset), account, now, tries = case, Account(), START, 0
    while (
        hold := planned(refusal(reason, now, reset if reset is None else now + reset), account, MAX_WAIT)
    ).until:
        account.hold, now, tries = hold, hold.until, tries + 1
        if answers_each_try and (reset or 0) <= 0:
            account.answered(AttemptStarted("a", 1, "", at=now), now, now)
        assert now - START <= MAX_WAIT + 1 and tries < (3 if reason == PLAN_SPENT else 100)
    assert tries


def test_a_night_asleep_does_not_use_up_the_wait():
    account = Account()
    account.hold = planned(refusal(DOWN, START), account, MAX_WAIT)
    assert planned(refusal(DOWN, START + 1), account, MAX_WAIT) is None
    assert planned(refusal(DOWN, START + 2 * MAX_WAIT), account, MAX_WAIT).until


def test_an_outage_after_a_long_limit_has_an_allowance_of_its_own():
    account = Account()
    account.held(planned(Held("a", "p", SPENT, 21_000, at=1_000), account, 20_000))
    down = Held("a", "p", DOWN, at=21_020)
    account.held(planned(down, account, 20_000, responded=False))
    later = Held("a", "p", down.reason, at=21_020 + 2 * UNPROVEN_SECONDS)
    assert planned(later, account, 20_000, responded=False).until
