import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.regressions import lost_tests, mended, new_failures
from fanfold.core.results import Result, Results

STATUS = {"+": "passed", "-": "failed", "~": "skipped", "!": "failed", "?": "failed"}


def results(text):
    """`+a::t` passed, `-a::t` failed, `~a::t` was skipped, `!a` did not load, `?a::rule` is a finding."""
    found = {}
    for word in text.split():
        suite, _, name = word[1:].partition("::")
        kind = {"!": "suite", "?": "finding"}.get(word[0], "test")
        found[word[1:]] = Result(word[1:], STATUS[word[0]], kind, suite, name.partition("[")[0], suite)
    return Results(found)


def ids(found):
    return " ".join(each.id for each in found)


@pytest.mark.parametrize(
    ("before", "after", "new", "gone"),
    [
        ("-a::t +a::u", "-a::t -a::u", "a::u", ""),
        ("-a::t", "+a::t -a::added", "a::added", "a::t"),
        ("~a::t", "-a::t", "a::t", ""),
        ("!a +b::t", "-a::t -b::added", "b::added", "a"),
        ("! +b::t", "-a::t -b::t", "b::t", ""),
        ("!", "! ?a::unused", "a::unused", ""),
        ("!a", "?a::unused", "", "a"),
        ("-a::t ?a::unused", "-b::t ?b::unused", "", ""),
        ("-a::t +a::u", "+a::u -b::t", "b::t", "a::t"),
        ("?a::unused ?a::long", "?b::unused", "b::unused", "a::unused a::long"),
        ("?a::unused", "?a::unused ?a::unused#2", "a::unused#2", ""),
    ],
)
def test_a_failure_is_new_unless_it_was_there_or_hidden(before, after, new, gone):
    assert ids(new_failures(results(before), results(after))) == new
    assert ids(mended(results(before), results(after))) == gone


@pytest.mark.parametrize(
    ("before", "after", "lost", "lost_if_it_may_move"),
    [
        ("+a::t +a::u", "+a::u", "a::t", "a::t"),
        ("+a::t", "~a::t +a::u", "a::t", "a::t"),
        ("-a::t", "+a::u", "a::t", "a::t"),
        ("~a::t ?a::unused", "", "", ""),
        ("!a", "~a", "a", "a"),
        ("-a::t", "-b::t", "", ""),
        ("+a::t[1]", "+a::t[2]", "", ""),
        ("+a::t[1] +a::t[2]", "+a::t[3]", "a::t[2]", "a::t[2]"),
        ("+a::t", "+b::t", "a::t", ""),
        ("+a::t", "+a::renamed", "a::t", ""),
        ("+a::t", "+b::other", "a::t", "a::t"),
        ("+a::t +a::u", "+a::v", "a::t a::u", "a::u"),
    ],
)
def test_a_test_is_lost_unless_a_new_one_takes_its_place(before, after, lost, lost_if_it_may_move):
    assert ids(lost_tests(results(before), results(after))) == lost
    assert ids(lost_tests(results(before), results(after), may_move=True)) == lost_if_it_may_move


WORDS = st.lists(st.from_regex(r"[-+~][ab]::[tu](\[[12]\])?", fullmatch=True)).map(" ".join).map(results)


@given(WORDS, WORDS, st.booleans())
def test_fewer_tests_never_run_unnoticed(before, after, may_move):
    def running(found):
        return sum(each.status != "skipped" for each in found.by_id.values())

    assert len(lost_tests(before, after, may_move=may_move)) >= running(before) - running(after)
    assert not (lost_tests(after, after) or new_failures(after, after) or mended(after, after))
