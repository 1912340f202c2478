"""Whether a passing change has lost tests on the way, judged by how they run. These are pure functions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fanfold.core.regressions import NONE, fails, lost_tests
from fanfold.core.results import Result, Results
from fanfold.core.text import listing, one_line, plural
from fanfold.executor.commands import CommandResult

_LISTED = 50


@dataclass(frozen=True, slots=True)
class Doubt:
    """What a change does to the tests that it found. It lands only with a second opinion."""

    summary: str
    """One line that can follow the task's name."""
    details: str = ""
    paths: tuple[str, ...] = ()
    """The tests and runner settings that it touches."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """How one check goes."""

    before: CommandResult | None
    """On the tip, if that is known."""
    after: CommandResult
    """With the change. It has passed, or has only tolerated failures."""
    as_found: CommandResult | None = None
    """With the change, and with the tests and settings that it touches put back."""
    may_edit: Collection[str] = ()
    """The files whose tests may go, since it is the task's job to edit tests and it edits these."""
    edits_tests: bool = False
    """Test files are among those, so a test may go whose file is not known, or one case of a test."""
    flaky: Collection[str] = ()


def doubt_in(evidence: Evidence) -> Doubt | None:
    before, after, as_found = evidence.before, evidence.after, evidence.as_found
    old, new = (before and before.results) or NONE, after.results or NONE
    found = (as_found and as_found.results) or NONE
    check = f"`{one_line(after.command, 60)}`"
    if broken := [r for r in found.failures if not fails(new, r.id) and r.id not in evidence.flaky]:
        broken = [result for result in broken if result.suite or result.kind != "suite"] or broken
        return _naming(f"fails {plural(len(broken), 'test')} as it found them", broken)
    if as_found and as_found.exit_code and not after.exit_code and not _only_flaky(found, evidence.flaky):
        summary = f"fails {check} once the tests and their settings are put back"
        return Doubt(summary, as_found.describe(4_000))
    if not after.exit_code:
        hidden = [
            result
            for result in new.failures
            if result.id not in evidence.flaky and (_passes(old, result.id) or (before and before.exit_code))
        ]
        if hidden:
            return _naming(f"makes {check} exit 0 though {plural(len(hidden), 'test')} failed", hidden)
    lost = _lost(evidence, old, new, may_move=as_found is not None)
    if lost := lost or (_lost(evidence, old, found) if as_found else []):
        return _naming(f"stops {plural(len(lost), 'test')} from running", lost)
    if old.complete and not (new.complete and found.complete):
        return Doubt(f"leaves {check} with a report that is missing or cut short")
    return None


def _passes(results: Results, result_id: str) -> bool:
    return (result := results.by_id.get(result_id)) is not None and result.status == "passed"


def _only_flaky(results: Results, flaky: Collection[str]) -> bool:
    return bool(results.failures) and all(result.id in flaky for result in results.failures)


def _lost(evidence: Evidence, before: Results, after: Results, *, may_move: bool = False) -> list[Result]:
    lost = [
        test
        for test in lost_tests(before, after, may_move=may_move or evidence.edits_tests)
        if test.file not in evidence.may_edit
    ]
    if not (lost and evidence.edits_tests):
        return lost
    running = {(test.suite, test.name) for test in after.by_id.values() if test.status == "passed"}
    return [
        test
        for test in lost
        if test.file and (test.id in after.by_id or (test.suite, test.name) not in running)
    ]


def _naming(what: str, tests: Sequence[Result]) -> Doubt:
    lines = [
        ": ".join(filter(None, [one_line(test.id, 300), one_line(test.message, 300)]))
        for test in tests[:_LISTED]
    ]
    more = [f"and {len(tests) - _LISTED:,} more"] if tests[_LISTED:] else []
    return Doubt(f"{what}: {listing([one_line(test.id, 120) for test in tests])}", "\n".join(lines + more))
