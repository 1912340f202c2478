import pytest

from fanfold.fold.erasure import erasures
from fanfold.trees.repository import Repository


@pytest.mark.parametrize(
    ("base", "landed", "own", "repair", "erases"),
    [
        ("a", "a one", "a two", "a two", True),
        ("a - b", "a + b", "(a - b) * 2", "(a - b) * 2", True),
        ("a < b", "a <= b", "a > b", "a > b", True),
        ("not a", "a", "not b", "not b", True),
        ("old = 2\nx", "x", "old = 3\nx", "old = 3\nx", True),
        ("a\nb\nc", "a\nc", "a\nb\nd", "a\nb\nd", True),
        ("a", "a one", "a two", "a two one", False),
        ("a - b", "a + b", "(a - b) * 2", "(a + b) * 2", False),
        ("not a", "a", "not b", "b", False),
        ("old()", "old()\nold(1)", "new()", "new()\nnew(1)", False),
        ("old()", "new()", "old()\nold(1)", "new()\nnew(1)", False),
        ("x", "if a:\n  f(1)", "if b:\n  f(2)", "if a or b:\n  f(1 if a else 2)", False),
    ],
)
def test_a_repair_erases_what_it_leaves_out_of_the_landed_edit(repo, base, landed, own, repair, erases):
    git = Repository.find(repo)

    def commit(text, parent):
        return git.commit(
            git.with_blobs(parent, {"config.txt": git.write_blob(text.encode())}), [parent], "A"
        )

    start = commit(base, git.head())
    assert bool(erasures(git, commit(own, start), commit(repair, commit(landed, start)))) == erases
