"""Which failures share a task, and which tasks may run at once. These are pure functions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from fanfold.core.results import Result

FINDINGS_IN_A_TASK = 20
FILES_IN_A_TASK = 5
"""Files share a task up to both limits. One file's findings are never split."""

_ERROR = re.compile(r"\b(?!\w*Assert|Expect)[A-Z]\w*(?:Error|Exception)\b: .+|\bpanic: .+")
_VALUE = re.compile(r"""(['"`])[A-Za-z_][\w.]*\1|('[^']*'|"[^"]*"|\b\d\w*)""")
_LOCATION = re.compile(r"^\S*?\d+[\d:,) ]*:\s*")
# Findings in files that use something, about the file that defines it.
_ABOUT_ANOTHER_FILE = re.compile(
    r"has no (?:attribute|exported member)|does not exist (?:on|in) type|unresolved|unable to resolve"
    r"|cannot find (?:module|implementation)|not found in|(?:arguments?(?: \S+)?|call) (?:to|for) ['\"]",
    re.IGNORECASE,
)

Reach = Callable[[str], frozenset[str] | None]
"""The project's code that a file may run, or None if that is not known."""


@dataclass(frozen=True, slots=True)
class Group:
    """The failures of one task."""

    name: str
    failures: tuple[Result, ...]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(failure.id for failure in self.failures)

    @property
    def only_findings(self) -> bool:
        return all(failure.kind == "finding" for failure in self.failures)

    def suspects(self, reach: Reach) -> frozenset[str] | None:
        """The files that may hold the cause. None stands for any."""
        if self.only_findings:
            return frozenset(_file(failure) for failure in self.failures)
        found = [reach(path) for path in {_source(each) or _file(each) for each in self.failures}]
        return None if None in found else frozenset().union(*filter(None, found))


def groups_of(failures: Iterable[Result]) -> list[Group]:
    """Each failure is in one group. Those that hide other results come first, and then the largest."""
    ordered = sorted(failures, key=lambda failure: failure.id)
    groups = [
        *_by_cause([failure for failure in ordered if failure.kind != "finding"]),
        *_by_file([failure for failure in ordered if failure.kind == "finding"]),
    ]
    return sorted(
        groups,
        key=lambda group: (
            all(failure.kind != "suite" for failure in group.failures),
            group.only_findings,
            -len(group.failures),
        ),
    )


def in_sight(failures: Sequence[Result]) -> Sequence[Result]:
    """The failures that are worth a task now: a failed build comes alone, since it hides the rest."""
    return [each for each in failures if each.kind == "suite" and not each.suite] or failures


def to_start(
    waiting: Sequence[Group], running: Sequence[Group], reach: Reach, *, jobs: int, width: int
) -> list[Group]:
    """Those of `waiting` that may start. Each runs beside fewer than `width` that may share its cause."""
    going = [(group, group.suspects(reach)) for group in running]
    for group in waiting:
        if len(going) >= jobs:
            break
        own = group.suspects(reach)
        related = [other for other, theirs in going if own is None or theirs is None or own & theirs]
        if len(related) < (1 if group.only_findings else width):
            going.append((group, own))
    return [group for group, _ in going[len(running) :]]


def next_width(width: float, *, cured_others: bool, wasted: bool) -> float:
    """After a task that mended something, or that was `wasted` on a cause that another mended first."""
    if wasted:
        return max(1, width / 2)
    return width if cured_others else width + 0.5


def _by_cause(tests: list[Result]) -> Iterator[Group]:
    """By the source file that raised, else by an error that several files share, else by test file."""
    errors = {test.id: _error(test) for test in tests}
    files, sources = defaultdict(set), dict[str, str]()
    for test in tests:
        if error := errors[test.id]:
            files[error].add(_file(test))
            if source := _source(test):
                sources.setdefault(error, source)
    found = defaultdict(list)
    for test in tests:
        error = errors[test.id]
        shared = sources.get(error) or (error if len(files[error]) > 1 else "")
        found[_source(test) or shared or _file(test)].append(test)
    for cause, members in found.items():
        yield Group(cause.partition(":")[0] if cause in files and cause else _stem(cause), tuple(members))


def _by_file(findings: list[Result]) -> Iterator[Group]:
    same, by_file = defaultdict(list), defaultdict(list)
    for finding in findings:
        same[_LOCATION.sub("", finding.message.partition("\n")[0])].append(finding)
    for message, members in same.items():
        if len({_file(each) for each in members}) > 1 and _ABOUT_ANOTHER_FILE.search(message):
            yield Group(message, tuple(members))
        else:
            for finding in members:
                by_file[_file(finding)].append(finding)
    packs: list[list[str]] = []
    room = 0
    for file in sorted(by_file, key=lambda file: (len(by_file[file]) > FINDINGS_IN_A_TASK // 2, file)):
        if len(by_file[file]) > room or len(packs[-1]) == FILES_IN_A_TASK:
            packs.append([])
            room = FINDINGS_IN_A_TASK
        packs[-1].append(file)
        room -= len(by_file[file])
    for pack in packs:
        yield Group(_stem(pack[0]), tuple(finding for file in pack for finding in by_file[file]))


def _error(failure: Result) -> str:
    """Its error without the values, but with the names that it quotes. Empty for a failed assertion."""
    if "assert" in failure.message[:200].partition("\n")[0].lower():
        return ""
    found = _ERROR.search(failure.message[:2_000])
    return _VALUE.sub(lambda match: "_" if match[2] else match[0], found[0]) if found else ""


def _source(failure: Result) -> str:
    return (failure.origin or "").partition(":")[0]


def _file(failure: Result) -> str:
    return failure.file or failure.suite or ("" if failure.kind == "test" else failure.id)


def _stem(path: str) -> str:
    return PurePosixPath(path).stem or "tests"
