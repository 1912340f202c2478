"""Puts the tests and the runner's settings back as a change found them, so that they can be run on it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fanfold.trees.git import shown
from fanfold.trees.repository import Repository

_TEST = re.compile(r"(?:^|/)(?:tests?|__tests__|testdata)/|(?:^|/)test_[^/]*$|[_.](?:test|spec)\.\w+$")
_SETTING = re.compile(r"(?:^|/)(?:conftest\.py|pytest\.ini|Makefile|(?:jest|vitest)\.config\.\w+)$")


@dataclass(frozen=True, slots=True)
class PutBack:
    commit: str | None
    """A child of `after` with tests and settings as `before` had them. None if nothing is to be put back."""
    tests: tuple[str, ...]
    """Existing tests, fixtures and snapshots that the change edits or deletes, even with `keep_tests`."""
    settings: tuple[str, ...]
    """Runner settings that it adds, edits or deletes."""
    deleted: tuple[str, ...]
    """Files of tests, not fixtures, that it deletes and does not move to a name that a runner finds."""


def put_back(
    repo: Repository,
    before: str,
    after: str,
    checks: Sequence[str],
    *,
    test_files: Collection[str] = (),
    keep_tests: bool = False,
) -> PutBack:
    """`test_files` are those that single results name. With `keep_tests` only settings go back. Blocks."""
    changed = repo.differences(before, after)
    settings = [item for item in changed if _SETTING.search(item.path)]
    tests = [item for item in changed if _TEST.search(item.path) and item not in settings]
    edited = [item for item in tests if item.old]
    commit = None
    if settings or (edited and not keep_tests):
        back = settings if keep_tests else settings + tests
        rows = (f"{item.old_mode} {item.old or item.new}\t{item.path}" for item in back)
        commit = repo.commit(repo.write_tree(rows, after), [after], "Put back the tests")
    arrived = {item.new for item in tests if not item.old}
    deleted = [item for item in edited if not item.new and item.old not in arrived]
    return PutBack(
        commit, *(tuple(shown(item.path) for item in each) for each in (edited, settings, deleted))
    )
