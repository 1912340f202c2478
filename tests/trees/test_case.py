"""Trees on a case-insensitive disk: the usual one on a Mac, or the folder that $CASELESS_FOLDER names."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from fanfold.trees.pool import TreePool
from tests.repos import commit, git
from tests.trees.acting import REF, on_disk, paths, sh


@pytest.fixture
def tree(repo, project, tmp_path):
    folder = Path(tempfile.mkdtemp(prefix="pool", dir=os.environ.get("CASELESS_FOLDER", tmp_path)))
    if not folder.with_name(folder.name.upper()).exists():
        pytest.skip("needs a case-insensitive disk")
    commit(repo, {"button.js": "b\n", "src/a.js": "a\n", "src/ui/c.js": "c\n"})
    tree = TreePool(project, folder).acquire()
    tree.open("HEAD")
    yield tree
    tree.release()
    shutil.rmtree(folder)


def names(repo, commit):
    return git(repo, "ls-tree", "-r", "--name-only", commit).split()


@pytest.mark.parametrize(
    ("deed", "after"),
    [
        ("git mv button.js x; git mv x Button.js", "Button.js src/a.js src/ui/c.js"),
        ("mv button.js x; mv x Button.js; echo more >> button.js", "Button.js src/a.js src/ui/c.js"),
        ("mv src x; mv x Src; echo n > src/n.js; rm src/a.js", "Src/n.js Src/ui/c.js button.js"),
        ("mv src/ui x; mv x src/UI", "button.js src/UI/c.js src/a.js"),
        ("echo more >> BUTTON.js; echo n > SRC/n.js", "button.js src/a.js src/n.js src/ui/c.js"),
    ],
)
def test_a_change_of_case_lands_one_name(repo, tree, deed, after):
    tree.begin([REF], "Work")
    sh(tree.path, deed)
    work, expected = tree.snapshot().commit, sorted([*after.split(), "README.md", "config.txt"])
    assert names(repo, work) == expected
    for start in ("HEAD", work, "HEAD"):
        tree.open(start)
        assert sorted(on_disk(tree.path)) == names(repo, start)
    tree.begin([REF], "Again", work)
    assert names(repo, tree.snapshot().commit) == expected


def test_names_that_clash_in_the_base_are_no_change(repo, tree):
    for path in ("Button.js", "SRC/d.js"):
        git(
            repo,
            "update-index",
            "--add",
            "--cacheinfo",
            "100644",
            git(repo, "rev-parse", "@:README.md"),
            path,
        )
    git(repo, "commit", "-qm", "Clash")
    for _ in range(2):
        tree.open("HEAD")
        tree.begin([REF], "Work")
        sh(tree.path, "echo w > work")
        assert paths(tree.snapshot()) == ["work"]
