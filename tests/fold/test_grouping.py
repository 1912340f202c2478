import random
from collections import Counter
from difflib import unified_diff

import pytest

from fanfold.fold import patches
from fanfold.fold.grouping import rules
from fanfold.fold.grouping.groups import group
from fanfold.fold.patches import FileDiff, Hunk
from fanfold.trees.repository import Repository
from tests.repos import commit

VALUES = ["a", "b.c", "f(x, y)", "[]", "'p, (q'", "items[0]", "self.size", "g(h(1))", "n"]
CODEMODS = {
    "rename": ("v = old({0}, {1}) + 1", "v = new({0}, {1}) + 1"),
    "import": ("import {0}, old.{1} + 1", "import {0}, new.old.{1} + 1"),
    "argument": ("v = old({0}, {1}) + 1", "v = old({0}, {1}, new=True) + 1"),
    "wrap": ("v = old({0}, {1}) + 1", "v = new(old({0}, {1})) + 1"),
    "swap": ("v = old({0}, {1}) + 1", "v = new({1}, {0}) + 1"),
    "two rules": ("v = old({0}, {1}) + 1", "v = new({0}, {1}, k) + 1"),
    "lines": ("old({0}, {1}) + 1", "with new({0}) as k:\n    k.run({1}) + 1"),
}
DEVIATIONS = [
    lambda text, swapped: text.replace("+ 1", "- 1"),
    lambda text, swapped: text.replace("+ 1", "+ 2"),
    lambda text, swapped: text.replace("new", "knew"),
    lambda text, swapped: text.replace("new", "new new"),
    lambda text, swapped: f"{text}\nextra()",
    lambda text, swapped: f" {text}",
    lambda text, swapped: f"{text}\r",
    lambda text, swapped: "\n".join(text.split("\n")[:-1]),
    lambda text, swapped: swapped,
    lambda text, swapped: text.replace(") + 1", " + 1)") if ") + 1" in text else f"{text} ",
    lambda text, swapped: text.replace(", k)", ")") if ", k)" in text else f"{text}  ",
]


def diff_of(path, old, new):
    lines = list(unified_diff(old, new, n=10**6, lineterm=""))[3:]
    counts = Counter(line[0] for line in lines)
    return FileDiff(path, "modified", counts["+"], counts["-"], hunks=[Hunk(1, 1, "", lines)])


def assert_accounted_for(files):
    """Each changed line is shown, or is in an edit that the rules of its groups make exactly."""
    grouped = group(files)
    folded = {edit: [] for each in grouped.groups for edit in each.edits}
    for each in grouped.groups:
        for edit in each.edits:
            folded[edit] += each.rule
    for edit, rewrites in folded.items():
        assert {rewrite for rewrite, *_ in edit.found} == set(rewrites)
        change = Counter(edit.sides[1])
        change.subtract(edit.sides[0])
        for rewrite, *_ in edit.found:
            change.update(rewrite.old)
            change.subtract(rewrite.new)
        assert not any(change.values())
    edits = [*grouped.odd, *folded]
    seen = Counter(
        (e.path, mark + line)
        for e in edits
        for mark, side in zip("-+", (e.old, e.new), strict=True)
        for line in side
    )
    assert seen == Counter(
        (f.path, f"{line}\n") for f in files for line in f.hunks[0].lines if line[0] != " "
    )
    return grouped


@pytest.mark.parametrize("name", CODEMODS)
@pytest.mark.parametrize("seed", range(4))
def test_a_codemod_is_folded_and_no_deviation_is(name, seed):
    rng, (before, after), files = random.Random(seed), CODEMODS[name], []
    planted = [each for each in DEVIATIONS for _ in range(rng.randint(1, 3))]
    for number in range(len(planted) + 60):
        old, new = ["start"], ["start"]
        for place in range(rng.randint(1, 3)):
            values, margin = rng.sample(VALUES, 2), "    " * rng.randrange(3)
            text = after.format(*values)
            if planted[number:] and not place:
                text = planted[number](text, after.format(*values[::-1]))
            between = [f"kept {place}"] * rng.randrange(2)
            old += [margin + before.format(*values), *between]
            new += [*(margin + line for line in text.split("\n") if line), *between]
        files.append(diff_of(str(number), old, new))
    grouped = assert_accounted_for(files)
    odd = {int(edit.path) for edit in grouped.odd}
    assert odd >= set(range(len(planted))) and len(odd) <= len(planted) + 6


@pytest.mark.parametrize("seed", range(3))
def test_no_line_of_any_change_is_left_out(seed):
    rng, words = random.Random(seed), ["a", "b", "(", ")", ", ", "'", " ", "\t"]

    def lines():
        return ["".join(rng.choices(words, k=rng.randrange(4))) for _ in range(rng.randrange(5))]

    assert_accounted_for([diff_of(str(n), ["x", *lines()], ["y", *lines()]) for n in range(300)])


def test_a_repeated_edit_in_a_place_unlike_the_others_is_odd():
    def changed(old, new, count=1):
        return [diff_of(f"{old}{new}{n}", old.split("\n"), new.split("\n")) for n in range(count)]

    files = changed("get(u)", "get(u, t=5)", 30) + changed("get(f(u))", "get(f(u, t=5))")
    files += changed("old()", "new()", 30) + changed("say('old')", "say('new')")
    files += changed("a\nb\nc\nd", "# c\na\nb\nc\nd", 30) + changed("a\nb\nc\nd", "a\nb\nc\nd\n# c")
    files += [diff_of(f"typo{n}", ["x = old", "a"] * 5, ["x = nwe", "a"] * 5) for n in range(2)]
    grouped = assert_accounted_for(files)
    assert [sorted(each.paths) for each in grouped.rare] == [["typo0", "typo1"]]
    assert sorted(edit.new[0] for edit in grouped.odd) == ["# c\n", "get(f(u, t=5))\n", "say('new')\n"]
    assert {rules.describe(each.rule) for each in grouped.groups[:3]} == {
        ("", ", t=5"),
        ("old", "new"),
        ("", "# c\n"),
    }


def test_quotes_around_any_text_and_a_removed_name_that_varies_are_one_edit_each():
    texts = ["a b", "c", "x, y", "d", "(", " | ", ""]
    pairs = [(f"f('{a}', '{b}')", f'f("{a}", "{b}")') for a in texts for b in texts]
    pairs += [(f"super(C{n}, self).run()", "super().run()") for n in range(20)]
    slips = [
        ("f('a', 'c')", 'f("a", "d")'),
        ("f('a')", "f(\"a')"),
        ("super(C, other).run()", "super().run()"),
    ]
    grouped = group(diff_of(str(n), [old], [new]) for n, (old, new) in enumerate(pairs + slips))
    assert [len(each.edits) for each in grouped.groups] == [49, 20] and len(grouped.odd) == 3


def test_limits_are_for_each_file_and_counts_stay_true(repo):
    start = commit(repo, {"z.py": "diff --git a b\nold"})
    end = commit(repo, {"a.lock": "x\n" * 6_000, "b": "y" * 3 * 2**20, "z.py": "diff --git a b\nnew"})
    repository = Repository.find(repo)
    lock, long, last = patches.read(repository, start, end, file_bytes=200)
    assert (lock.added, lock.cut, lock.generated, long.added, long.cut) == (6_000, True, True, 1, True)
    assert not last.cut and [line[0] for line in last.hunks[0].lines] == list(" -\\+\\")
    assert list(patches.read(repository, start, end, only=last)) == [last]
