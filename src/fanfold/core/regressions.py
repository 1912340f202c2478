"""Comparing a check's single results before and after a change. These are pure functions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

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

    moved = set(moved_failures(before, after).values())
    return [
        result
        for result in after.by_id.values()
        if result.status == "failed"
        and not (fails(before, result.id) or result.id in moved or was_hidden(result))
    ]


def mended(before: Results, after: Results) -> list[Result]:
    moved = moved_failures(before, after)
    return [result for result in before.failures if not (fails(after, result.id) or result.id in moved)]


def moved_failures(before: Results, after: Results) -> dict[str, str]:
    """The new id of each failure whose whole file was renamed, or whose recipe or script was reworded."""
    arrived = dict(_failures_by_file(after, before))
    return {
        old: new
        for key, ids in _failures_by_file(before, after)
        for old, new in zip(ids, arrived.pop(key, ()), strict=False)
    }


def _failures_by_file(results: Results, other: Results) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """For each file that `other` has nothing from, what its failures are called without it, and their ids."""
    known = {each.file for each in other.by_id.values()}
    found = defaultdict[str, list[tuple[str, str]]](list)
    for each in results.by_id.values():
        if each.status != "failed" or each.id in other.by_id:
            continue
        if each.kind == "step" and each.id.startswith(("make ", "npm run ")):
            found[owner := each.id.partition(": ")[0]].append((owner, each.id))
        elif each.file and each.file not in known:
            name = each.id.replace(each.file, "") if each.file in each.id else each.name or each.id
            found[each.file].append((name, each.id))
    for pairs in map(sorted, found.values()):
        yield tuple(name for name, _ in pairs), [result_id for _, result_id in pairs]


def lost_tests(before: Results, after: Results, *, may_move: bool = False) -> list[Result]:
    """The tests that ran `before`, and are gone or skipped `after`. So is a suite that now skips itself.

    A passing test is not lost if a new one with other parameters takes its place. With `may_move`, nor if
    a new one has its name or is in its suite.
    """
    moved = moved_failures(before, after)
    lost = [
        old
        for old in before.by_id.values()
        if old.status != "skipped"
        and (new.status == "skipped" if (new := after.by_id.get(old.id)) else old.kind == "test")
        and old.id not in moved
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
