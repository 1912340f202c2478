"""Matching paths against a task's `owns`, which only gives warnings and never locks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from fanfold.core.task import Task


def covers(pattern: str, path: str) -> bool:
    """Whether `pattern` matches `path` or a folder above it. `*` also matches `/`."""
    pattern = _clean(pattern)
    forms = {pattern, pattern.replace("**/", "")}
    return path == pattern or any(fnmatchcase(path, form) or fnmatchcase(path, f"{form}/*") for form in forms)


def strays(owns: Sequence[str], paths: Iterable[str]) -> list[str]:
    """The paths that a task changed and does not own. A task that names nothing owns everything."""
    return [path for path in paths if owns and not any(covers(pattern, path) for pattern in owns)]


def overlaps(tasks: Sequence[Task], may_share: Callable[[str], bool]) -> Iterator[tuple[str, str, str]]:
    """Pairs of named tasks that own the same path and may run at once, with that path."""
    after = {str(task.name): task.after for task in tasks}
    claims = [
        (str(task.name), _clean(pattern)) for task in tasks for pattern in task.owns if not may_share(pattern)
    ]
    by_stem = defaultdict(list)
    for claim in claims:
        by_stem[_stem(claim[1])].append(claim)
    seen: set[frozenset[str]] = set()
    for name, pattern in claims:
        for stem in accumulate(_stem(pattern), lambda parts, part: (*parts, part), initial=_stem("*")):
            for other, wider in by_stem.get(stem, ()):
                pair = frozenset((name, other))
                if len(pair) == 2 and pair not in seen and covers(wider, pattern):
                    seen.add(pair)
                    if not _follows(after, name, other) and not _follows(after, other, name):
                        yield other, name, pattern


def _clean(pattern: str) -> str:
    return pattern.removeprefix("./").strip("/")


def _stem(pattern: str) -> tuple[str, ...]:
    """The leading components that hold no wildcard."""
    return tuple(filter(None, re.sub(r"[^/]*[*?\[].*", "", pattern).split("/")))


def _follows(after: dict[str, tuple[str, ...]], name: str, other: str) -> bool:
    seen, todo = {name}, [name]
    while todo and other not in seen:
        fresh = set(after.get(todo.pop(), ())) - seen
        seen |= fresh
        todo += fresh
    return other in seen
