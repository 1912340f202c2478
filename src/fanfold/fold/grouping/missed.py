"""The places that a repeated edit may have missed. No patch shows them, so the result is searched. Blocks."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from fanfold.fold.grouping import rules
from fanfold.fold.grouping.groups import FEW, Group, Grouped
from fanfold.trees.git import shown
from fanfold.trees.repository import Repository

_MOST_SEARCHED = 10
_LONGEST = 200


@dataclass(frozen=True, slots=True)
class Place:
    path: str
    line: int | None = None
    text: str = ""


@dataclass(frozen=True, slots=True)
class Missed:
    group: int
    """Its number, from 1."""
    what: str
    places: list[Place]


def missed(repo: Repository, commit: str, grouped: Grouped, *, everywhere: bool) -> Iterator[Missed]:
    """Without `everywhere`, only the changed files count, since the rest may be another task's."""
    changed = {file.path for file in grouped.files}
    edits = [*grouped.odd, *(edit for each in grouped.groups for edit in each.edits)]
    written = {(edit.path, edit.line + at) for edit in edits for at in range(len(edit.new))}
    odd = {(edit.path, edit.line + at) for edit in grouped.odd for at in range(len(edit.new))}
    groups = [each for each in grouped.groups[:_MOST_SEARCHED] if len(each.edits) > FEW]
    tree, asked = repo.searchable(commit), set()
    for number, group in enumerate(groups, 1):
        kinds = {posixpath.splitext(path)[1] for path in group.paths}
        if (target := _target(group)) and target[0] not in asked:
            text, stays = target
            asked.add(text)
            places = [
                place
                for place in _search(repo, tree, text)
                if (place.path, place.line) not in (written if stays else odd)
                if place.path in changed or (everywhere and posixpath.splitext(place.path)[1] in kinds)
            ]
            # Text that is left in more places than it was changed in is not what the edit went by.
            if 0 < len(places) <= sum(len(each.edits) for each in groups if _target(each) == target):
                yield Missed(
                    number, f"`{text}` is unchanged", sorted(places, key=lambda p: p.path not in changed)
                )
        if not group.example.old and (paths := _lacking(repo, tree, group, groups, kinds, everywhere)):
            yield Missed(number, "it is not made", [Place(path) for path in paths])


def _target(group: Group) -> tuple[str, bool] | None:
    """The text that the edit seems to look for, and whether that is still there afterwards."""
    texts = [
        line.strip() for each in group.rule for run in rules.literals(each.old) for line in run.split("\n")
    ]
    if text := max((text for text in texts if re.search(r"\w\w", text)), key=len, default="")[:_LONGEST]:
        return text, text in "".join(group.example.new)
    callee, word = group.usual.get("in a call of", ""), group.usual.get("before", "")
    if word and rules.is_word(word):
        return word, True
    return (f"{callee}(", True) if callee and rules.is_word(callee) else None


def _search(repo: Repository, tree: str, text: str) -> Iterator[Place]:
    options = ("-IFnz", "--no-color", "--no-column", "--no-textconv", "-f", "-")
    output = repo.git.text("grep", *options, tree, "--", stdin=text.encode(), ok=(0, 1, 128))
    whole = re.compile(rf"(?:(?<!\w)|(?!\w)){re.escape(text)}(?:(?!\w)|(?<!\w))")
    for path, number, line in re.findall(rf"{tree}:([^\0]*)\0(\d+)\0(.*)\n?", output):
        if whole.search(line):
            yield Place(shown(path), int(number), shown(line).strip()[:_LONGEST])


def _lacking(
    repo: Repository, tree: str, group: Group, groups: list[Group], kinds: set[str], everywhere: bool
) -> list[str]:
    """The few files that lack the lines that it adds, among those of another group or all of their kind."""
    line = max(group.example.new, key=len).strip()
    options = ("-IFlz", "--no-color", "--no-textconv", "-f", "-")
    found = repo.git.fields("grep", *options, tree, "--", stdin=line.encode(), ok=(0, 1, 128))
    has = {shown(path.removeprefix(f"{tree}:")) for path in found}
    peers = [set(other.paths) for other in groups]
    if everywhere:
        folder = posixpath.commonpath([posixpath.dirname(path) for path in group.paths])
        rows = (row.split(None, 4) for row in repo.git.fields("ls-tree", "-rlz", "--full-tree", tree))
        paths = (shown(path) for *_, size, path in rows if size not in ("0", "-"))
        within = f"{folder}/" if folder else ""
        peers.append({p for p in paths if p.startswith(within) and posixpath.splitext(p)[1] in kinds})
    return sorted({path for each in peers if len(each - has) * 9 <= len(each & has) for path in each - has})
