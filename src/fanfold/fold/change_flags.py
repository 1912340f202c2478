"""What a person should look at in a change that passes: large files, and names that clash in case."""

from collections.abc import Sequence

from fanfold.core.codes import Code
from fanfold.core.text import listing, plural
from fanfold.core.values import Reason
from fanfold.trees.case_insensitive import collisions
from fanfold.trees.git import shown
from fanfold.trees.repository import Difference, Repository
from fanfold.trees.snapshot import LARGE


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
