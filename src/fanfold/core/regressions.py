"""Comparing a check's single results before and after a change. These are pure functions."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from fanfold.core.results import Result, Results

NONE = Results({})


def fails(results: Results, result_id: str) -> bool:
    return (result := results.by_id.get(result_id)) is not None and result.status == "failed"


def new_failures(before: Results, after: Results) -> list[Result]:
    """What fails `after` and did not `before`, but for what a failure had kept from being seen."""
    suites = [result for result in before.by_id.values() if result.kind == "suite"]
    hid_tests = {suite.suite for suite in suites}
    # A linter is not hidden by a test suite that still fails to load.
    hid_findings = {suite.suite for suite in suites if not fails(after, suite.id)}

    def was_hidden(result: Result) -> bool:
        hidden = hid_findings if result.kind == "finding" else hid_tests
        return result.id not in before.by_id and not hidden.isdisjoint(("", result.suite, result.file))

    return [
        result
        for result in after.by_id.values()
        if result.status == "failed" and not (fails(before, result.id) or was_hidden(result))
    ]


def mended(before: Results, after: Results) -> list[Result]:
    return [result for result in before.failures if not fails(after, result.id)]


def lost_tests(before: Results, after: Results, *, may_move: bool = False) -> list[Result]:
    """The tests that ran `before`, and are gone or skipped `after`.

    A passing test is not lost if a new one with other parameters takes its place. With `may_move`, nor if
    a new one has its name or is in its suite.
    """
    lost = [
        old
        for old in _tests(before)
        if old.status != "skipped" and (old.id not in after.by_id or after.by_id[old.id].status == "skipped")
    ]
    arrived = [new for new in _tests(after) if new.status == "passed" and new.id not in before.by_id]
    keys: list[Callable[[Result], Hashable]] = [lambda test: (test.suite, test.name)]
    if may_move:
        keys += [lambda test: test.name, lambda test: test.suite]
    for key in keys:
        renamed = [old for old in lost if old.status == "passed" and old.id not in after.by_id]
        pairs = Counter(map(key, renamed)) & Counter(map(key, arrived))
        replaced = _take(renamed, key, pairs.copy())
        taken = _take(arrived, key, pairs)
        lost = [old for old in lost if old.id not in replaced]
        arrived = [new for new in arrived if new.id not in taken]
    return lost


def _tests(results: Results) -> Iterable[Result]:
    return (result for result in results.by_id.values() if result.kind == "test")


def _take(tests: list[Result], key: Callable[[Result], Hashable], counts: Counter[Hashable]) -> set[str]:
    """The ids of as many tests for each key as `counts` says."""
    taken = set()
    for test in tests:
        if counts[key(test)] > 0:
            counts[key(test)] -= 1
            taken.add(test.id)
    return taken
