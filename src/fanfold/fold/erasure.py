"""Whether a repair has dropped what other tasks landed while its author worked."""

import re
from collections import Counter
from dataclasses import dataclass

from fanfold.core.text import listing, one_line
from fanfold.fold.lock_files import is_lock_file
from fanfold.trees.git import shown
from fanfold.trees.repository import Repository

_WORD = re.compile(rb"[\w\x80-\xff]+|[-+*/%<>=!&|^~]+")
_MOST_NAMED = 12


@dataclass(frozen=True, slots=True)
class Erasure:
    path: str
    words: tuple[str, ...]
    """Those that landed, and are gone again."""
    lines: tuple[str, ...]
    """The lines, or else words, that were removed and are back."""
    example: str = ""
    """A line that landed with one of `words`."""

    def __str__(self) -> str:
        words, lines = (
            listing([f"`{each}`" for each in found], _MOST_NAMED) for found in (self.words, self.lines)
        )
        what = [words and f"drops {words} (as in `{self.example}`)", lines and f"brings back {lines}"]
        return f"{self.path}: {' and '.join(filter(None, what)) or 'undoes the change that landed'}"


def erasures(repo: Repository, original: str, repair: str) -> list[Erasure]:
    """`original` is a commit on the tip that its author first had, and `repair` on a later one. Blocks."""
    start, tip = f"{original}^", f"{repair}^"
    landed = {item.path: item for item in repo.differences(start, tip) if not is_lock_file(item.path)}
    own, redone = (
        {item.path: item for item in repo.differences(*span)} for span in ((start, original), (tip, repair))
    )
    if not (shared := sorted(landed.keys() & redone.keys())):
        return []
    items = [*own.values(), *redone.values(), *(landed[path] for path in shared)]
    texts = repo.read({blob for item in items for blob in (item.old, item.new) if blob})

    def words(blob: str | None) -> Counter[bytes]:
        return Counter(_WORD.findall(texts.get(blob or "", b"")))

    def lines(blob: str | None) -> Counter[bytes]:
        return Counter(line.strip() for line in texts.get(blob or "", b"").splitlines() if _WORD.search(line))

    # Removing these is the author's job, as in a rename. And what it takes to another file is not lost.
    spared = {word for item in own.values() for word in words(item.old).keys() - words(item.new).keys()}
    for path in redone.keys() - landed.keys():
        gained = words(redone[path].new) - words(redone[path].old)
        spared |= set(gained - words(own[path].new) if path in own else gained)
    found = []
    for path in shared:
        old, theirs, new = landed[path].old, landed[path].new, redone[path].new
        first = own[path].new if path in own else old
        if any(blob and (blob not in texts or b"\0" in texts[blob]) for blob in (theirs, new)):
            found.append(Erasure(shown(path), (), ()))  # Nothing can be merged in it, so one side has lost.
            continue
        before, after, gone = words(old), words(new), lines(old) - lines(theirs)
        dropped = [
            word for word in words(theirs) - before if after[word] <= before[word] and word not in spared
        ]
        back = [line for line in lines(new) - lines(theirs) - (lines(first) - lines(old)) if line in gone]
        # A removal is also undone if all of it is back, in a line that the author has edited.
        removed, added = (before - words(theirs)) & words(first), words(first) - before
        if not (dropped or back) and removed and removed <= after - words(theirs) - added:
            back = list(removed)
        if dropped or back:
            lost = (line for line in lines(theirs) - lines(old) if dropped and dropped[0] in line)
            found.append(Erasure(shown(path), _shown(dropped), _shown(back), *_shown([next(lost, b"")])))
    return found


def _shown(texts: list[bytes]) -> tuple[str, ...]:
    return tuple(one_line(text.decode(errors="replace"), 80) for text in texts)
