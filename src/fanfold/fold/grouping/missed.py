"""The places that a repeated edit may have missed. No patch shows them, so the result is searched. Blocks."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fanfold.fold.grouping import rules
from fanfold.fold.grouping.groups import FEW, Edit, Group, Grouped, is_prose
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
    rare = set(grouped.rare)
    tree, asked = repo.searchable(commit), set()
    targets = [_target(group) for group in groups]
    for number, (group, target) in enumerate(zip(groups, targets, strict=True), 1):
        if group in rare:
            continue
        kinds = {posixpath.splitext(path)[1] for path in group.paths}
        if target and target not in asked:
            asked.add(target)
            stays = any(target in line for line in group.example.new)
            places = [
                place
                for place in _search(repo, tree, target, in_code=stays)
                if (place.path, place.line) not in (written if stays else odd)
                if place.path in changed or (everywhere and posixpath.splitext(place.path)[1] in kinds)
            ]
            made = [each for each, other in zip(groups, targets, strict=True) if other == target]
            if places := _likeliest(places, target, [edit for each in made for edit in each.edits]):
                yield Missed(number, f"`{target}` is unchanged", places)
        if not group.example.old and (paths := _lacking(repo, tree, group, groups, kinds, everywhere)):
            yield Missed(number, "it is not made", [Place(path) for path in paths])


def _target(group: Group) -> str:
    """The text that the edit seems to look for: what it removes, or else what is always where it is made."""
    runs = (run for each in group.rule for run in rules.literals(each.old))
    texts = [line.strip() for run in runs for line in run.split("\n") if rules.ANY_WORD not in line]
    if text := max((text for text in texts if re.search(r"\w\w", text)), key=len, default=""):
        return text[:_LONGEST]
    if any(rules.ANY_WORD in each.old for each in group.rule):
        return ""  # The words around it are in lines that have no need of the edit, too.
    if rules.is_word(callee := group.usual.get("in a call of") or " "):
        return f"{callee}("
    places = [
        (edit.sides[0], at) for edit in group.edits for each, at, _ in edit.found if each == group.rule[0]
    ]
    text = ""
    for reach in (-2, -1, 0, 1):  # The two tokens on either side, as far as nearly all agree.
        [(token, count)] = Counter(
            old[at + reach : at + reach + 1] if at + reach >= 0 else () for old, at in places
        ).most_common(1)
        if token and count * 10 >= len(places) * 9 and token != ("\n",):
            text += token[0]
        elif reach < 0:
            text = ""
        else:
            break
    return text.lstrip() if re.search(r"\w\w", text) else ""


def _likeliest(places: list[Place], target: str, edits: list[Edit]) -> list[Place]:
    """Those most like the changed lines come first, and one of each file before a second of any."""
    lines = {(edit.path, line) for edit in edits for line in edit.old if target in line}
    known = Counter(trait for path, line in lines for trait in _traits(path, line, target))
    unlike = {p: sum(known[t] * 200 <= len(lines) for t in _traits(p.path, p.text, target)) for p in places}
    [(usual, count)] = Counter(_next_word(line, target) for _, line in lines).most_common(1) or [("", 0)]
    if count * 10 >= len(lines) * 9:  # As `junit` is for an edit to the `org` of `org.junit`.
        unlike = {place: score + (_next_word(place.text, target) != usual) for place, score in unlike.items()}
    # Text that is left in more places than it was changed in is not all that the edit went by.
    if len(places) > len(edits):
        places = [place for place in places if not unlike[place]]
    if len(places) > len(edits):
        return []
    seen, rank = Counter[tuple[int, str]](), {}
    for place in places:
        seen[unlike[place], place.path] += 1
        rank[place] = unlike[place], seen[unlike[place], place.path]
    return sorted(places, key=rank.__getitem__)


def _next_word(line: str, target: str) -> str:
    found = re.search(r"\w+", line.partition(target)[2])
    return found[0] if found else ""


def _traits(path: str, line: str, target: str) -> Iterator[tuple[str, object]]:
    line = line.strip()[:_LONGEST]
    lead, _, rest = line.partition(target)
    yield "prose", is_prose(path, lead)
    yield "starts with a word", rules.is_word(line)
    yield "open brackets", rest.count("(") - rest.count(")") + lead.count("(") - lead.count(")")
    yield "has a bracket", "(" in rest or ")" in rest
    yield "is quoted", "`" in line


def _search(repo: Repository, tree: str, text: str, *, in_code: bool) -> Iterator[Place]:
    options = ("-IFnz", "--no-color", "--no-column", "--no-textconv", "-f", "-")
    output = repo.git.text("grep", *options, tree, "--", stdin=text.encode(), ok=(0, 1, 128))
    whole = re.compile(rf"(?:(?<!\w)|(?!\w)){re.escape(text)}(?:(?!\w)|(?<!\w))")
    for path, number, line in re.findall(rf"{tree}:([^\0]*)\0(\d+)\0(.*)\n?", output):
        if (found := whole.search(line)) and not (in_code and is_prose(path, line[: found.start()])):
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
