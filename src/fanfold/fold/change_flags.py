"""What a person should look at in a change that passes: weaker tests, an edited check, or hazardous files."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from fanfold.core.codes import Code
from fanfold.core.text import listing, plural
from fanfold.core.values import Reason
from fanfold.trees.case_insensitive import collisions
from fanfold.trees.git import shown
from fanfold.trees.repository import Difference, Repository
from fanfold.trees.snapshot import LARGE

_MOST_FILES = 500
_TEST_FILE = re.compile(
    r"(?:^|/)(?:tests?|specs?|__tests__|testing)/|(?:^|/)(?:tests?[_.-]|conftest\.)[^/]*$"
    r"|[_.-](?:tests?|spec)\.\w+$|Tests?\.\w+$|\.rs$"
)
_TEST = re.compile(
    r"\bdef test|\bfunc Test|\b(?:it|test)(?:\.\w+)?\s*\(\s*['\"`]|\bit ['\"]"
    r"|#\[(?:\w+::)?test\b|@Test\b|\[Fact\]"
)
_ASSERTION = re.compile(
    r"\b(?:assert\w*|expect|should)\b|\braises\(|\brequire\.\w+\(|\bt\.(?:Error|Fatal|\w*[eE]qual|ok|is|throws)"
)
_SKIP = re.compile(
    r"\bmark\.(?:skip|xfail)|\bpytest\.(?:skip|xfail)\(|@(?:unittest\.)?(?:skip|expectedFailure)|\bskipTest\("
    r"|\b(?:it|test|describe)\.(?:skip|only|todo)\b|\bx(?:it|describe)\b|\bt\.Skip|#\[ignore|@Disabled|@Ignore"
    r"|^\s+return;?\s*$"
)
_COMMENT = re.compile(r"\s*(?:#(?!\[)|//)")
_NAME = re.compile(
    r"\b(?!assert|to[A-Z]|(?:not|in|is|or|and|[tT]rue|[fF]alse|None|null)\b)[A-Za-z_][\w.]*(?<!self)"
)
_SCRIPT = re.compile(r"\.(?:sh|bash|py|[cm]?js|ts|rb|pl)$")
# For a word of a check, the files that decide what it runs. Of a file with many jobs only some lines count.
_ANY = ""
_SETTINGS = {
    "make": {"Makefile": _ANY, "makefile": _ANY, "GNUmakefile": _ANY},
    "just": {"justfile": _ANY, "Justfile": _ANY},
    "tox": {"tox.ini": _ANY},
    "nox": {"noxfile.py": _ANY},
    "pytest": {"conftest.py": _ANY, "pytest.ini": _ANY, "pytest.py": _ANY}
    | dict.fromkeys(
        ("pyproject.toml", "setup.cfg", "tox.ini"), r"pytest|addopts|testpaths|python_(files|func)"
    ),
    "cargo": {"Cargo.toml": r"\b(?:auto|doc)?tests?\b|harness"},
} | {
    runner: {
        "package.json": r'"(?:pre|post)?(?:test|lint|check)[\w:-]*"\s*:',
        "jest.config.*": _ANY,
        "vitest.config.*": _ANY,
    }
    for runner in ("npm", "pnpm", "yarn", "bun", "npx", "jest", "vitest")
}


def flags(repo: Repository, start: str, commit: str, checks: Sequence[str]) -> tuple[Reason, ...]:
    """Whether the change weakens tests or edits what `checks` run. Blocks."""
    changed = repo.differences(start, commit)

    def lines(item: Difference) -> tuple[list[str], list[str]]:
        return repo.changed_lines(start, commit, [item.path])

    tests = [item for item in changed if _TEST_FILE.search(item.path)][:_MOST_FILES]
    found = []
    if any(item.old for item in tests):
        arrived = [item for item in tests if not item.old]
        deleted = [
            shown(item.path)
            for item in tests
            if not (item.new or item.path.endswith(".rs") or any(_moved(item, other) for other in arrived))
        ]
        faults = [f"deletes {listing(deleted)}"] if deleted else []
        faults += weakenings(*repo.changed_lines(start, commit, [item.path for item in tests]))
        if faults:
            where = "" if deleted else f" in {listing([shown(item.path) for item in tests if item.old])}"
            found.append(Reason(Code.WEAKENS_TESTS, ", ".join(faults) + where))
    if edited := list(_run_by(checks, repo.prefix, changed, lines)):
        found.append(Reason(Code.EDITS_CHECK, f"edits {listing(edited)}, which the check runs"))
    return tuple(found)


def large_files(repo: Repository, written: Sequence[Difference]) -> Reason | None:
    """Blocks."""
    sizes = zip(repo.sizes([str(item.new) for item in written]), (item.path for item in written), strict=True)
    if not (large := sorted((pair for pair in sizes if pair[0] >= LARGE), reverse=True)):
        return None
    named = [f"{shown(path)} ({size / 10**6:,.0f} MB)" for size, path in large]
    return Reason(Code.LARGE_FILE, f"commits {plural(len(large), 'large file')}: {listing(named)}")


def case_collisions(repo: Repository, commit: str, written: Sequence[Difference]) -> Reason | None:
    """Names that clash in case between the new files among `written` and the rest of `commit`. Blocks."""
    if not (groups := collisions(repo, commit, [item.path for item in written if not item.old])):
        return None
    named = listing([" and ".join(map(shown, group)) for group in groups])
    return Reason(
        "case_collision", f"leaves names that differ only in case, which clash on macOS and Windows: {named}"
    )


def _moved(old: Difference, new: Difference) -> bool:
    """Whether a test file was moved to a name under which a test runner would still find it."""
    before, after = PurePosixPath(old.path), PurePosixPath(new.path)
    found = before.suffix == after.suffix and (
        _TEST_FILE.search(after.name) or not _TEST_FILE.search(before.name)
    )
    return before.name == after.name or bool(found and old.old == new.new)


def concerns(paths: Iterable[str], checks: Sequence[str]) -> bool:
    """Whether `flags` could find anything. It saves asking git."""
    names = [*_words(checks), *(name for word in _words(checks) for name in _SETTINGS.get(word, ()))]
    return any(
        _TEST_FILE.search(path) or any(PurePosixPath(path).match(name) for name in names) for path in paths
    )


def weakenings(removed: Sequence[str], added: Sequence[str]) -> list[str]:
    """How a diff weakens tests. Counts are over all test files, so moving or renaming a test is harmless."""

    def matching(pattern: re.Pattern[str], lines: Sequence[str]) -> list[str]:
        return [line for line in lines if pattern.search(line) and not _COMMENT.match(line)]

    def lost(pattern: re.Pattern[str]) -> int:
        return len(matching(pattern, removed)) - len(matching(pattern, added))

    before, after = (Counter(map(_shape, matching(_ASSERTION, lines))) for lines in (removed, added))
    dropped = max(lost(_ASSERTION), 0)
    counts = [
        ("removes", lost(_TEST), "test"),
        ("skips", -lost(_SKIP), "test"),
        ("removes", dropped, "assertion"),
        ("changes", (before - after).total() - dropped, "assertion"),
    ]
    return [f"{verb} {plural(count, noun)}" for verb, count, noun in counts if count > 0]


def _shape(assertion: str) -> str:
    """The operators and literals of an assertion, without its names."""
    shape = "".join(_NAME.sub("_", assertion.replace(".", " . ")).replace("'", '"').split())
    return re.sub(r"_(?:\._)+", "_", shape)


def _words(checks: Sequence[str]) -> set[str]:
    return {PurePosixPath(word).name for check in checks for word in re.findall(r"[\w./-]+", check)} - {""}


def _run_by(
    checks: Sequence[str],
    folder: str,
    changed: Sequence[Difference],
    lines: Callable[[Difference], tuple[list[str], list[str]]],
) -> Iterator[str]:
    programs = {
        str(PurePosixPath(folder, word))
        for check in checks
        for lead, word in re.findall(r"((?:^|[;&|(\n])\s*(?:(?:ba)?sh\s+)?)?([\w./-]+)", f";{check}")
        if lead or _SCRIPT.search(word)
    }
    settings = [entry for word in _words(checks) for entry in _SETTINGS.get(word, {}).items()]
    for item in changed:
        patterns = [pattern for name, pattern in settings if PurePosixPath(item.path).match(name)]
        if (
            (item.old and item.path in programs)
            or _ANY in patterns
            or (
                patterns
                and re.search("|".join(patterns), "\n".join(line for side in lines(item) for line in side))
            )
        ):
            yield shown(item.path)
