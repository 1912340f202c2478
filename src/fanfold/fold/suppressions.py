"""Whether a change gets rid of findings by telling the linter not to look."""

import re
from collections.abc import Sequence

from fanfold.core.results import Result
from fanfold.trees.git import shown
from fanfold.trees.repository import Repository

_MARK = re.compile(
    rb"(?i)\bnoqa\b|\b(?:type|pyright):\s*ignore|\bmypy:\s*(?:ignore|disable)|\b(?:pylint|ruff):\s*(?:disable|ignore)"
    rb"|\bfmt:\s*(?:off|skip)|eslint-disable|/\*\s*eslint\s|@ts-(?:ignore|nocheck|expect-error)|\bnolint\b"
    rb"|\b(?:biome|prettier)-ignore|\bnosec\b|\bnosemgrep\b|rubocop:disable|shellcheck disable|#!?\[allow\("
)
_IGNORE_FILE = re.compile(r"(?:^|/)\.(?:git)?ignore$")


def suppressed(repo: Repository, before: str, after: str, gone: Sequence[Result]) -> list[Result]:
    """Those of the findings `gone` whose file has gained a mark such as `noqa`, or may be ignored. Blocks."""
    changed = {shown(item.path): item for item in repo.differences(before, after)}
    ignores = any(map(_IGNORE_FILE.search, changed))
    edited = [item for path in {each.file for each in gone} if (item := changed.get(path or "")) and item.new]
    texts = repo.read([blob for item in edited for blob in (item.old, item.new) if blob])

    def marks(blob: str | None) -> int:
        return len(_MARK.findall(texts.get(blob or "", b"")))

    marked = {shown(item.path) for item in edited if marks(item.new) > marks(item.old)}
    return [each for each in gone if each.file in marked or (ignores and each.file not in changed)]
