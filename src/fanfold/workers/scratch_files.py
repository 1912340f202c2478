"""Telling a refused write that does no harm from one that may have been the task."""

import os
import re
from pathlib import Path

from fanfold.core.path_view import seen_folder, seen_root
from fanfold.core.protocols import Assignment


def is_scratch(path: object, assignment: Assignment) -> bool:
    """Whether `path` is outside the agent's tree, where no result can be, and the task does not name it.

    Its refusal is only a doubt, so it fails the task only if nothing changed.
    """
    if not (isinstance(path, str) and path):
        return False
    place = assignment.place
    whole = Path(os.path.normpath(seen_folder(place) / os.path.expanduser(path)))  # noqa: PTH111
    if whole.is_relative_to(seen_root(place)) or whole.is_relative_to(place.root):
        return False
    return not is_named(whole, assignment)


def is_named(path: Path, assignment: Assignment) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(path.name)}(?![\w-]|\.\w)", assignment.prompt))
