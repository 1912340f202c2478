"""Trees on a case-insensitive disk: the usual one on a Mac, or else one that FUSE makes."""

import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest

from fanfold.trees.pool import TreePool
from fanfold.trees.repository import Repository
from tests.repos import commit, git
from tests.trees.support import REF, on_disk, paths, sh

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    store, mount = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("mount")
    if store.with_name(store.name.upper()).exists():
        yield store
        return
    if os.getuid() or not Path("/dev/fuse").exists():
        pytest.skip("needs a case-insensitive disk, or root and FUSE")
    if os.environ.get("CI"):
        import_module("mfusepy")  # In CI a missing module is a failure.
    pytest.importorskip("mfusepy")
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("case_insensitive_fuse.py"), store, mount]
    ) as server:
        while not mount.is_mount():
            assert server.poll() is None
            time.sleep(0.02)
        yield mount
        subprocess.run(["umount", mount], check=True)


@pytest.fixture
def tree(repo, tmp_path, disk):
    git(repo, "config", "core.ignoreCase", "true")  # As `git init` sets it on such a disk.
    commit(repo, {"button.js": "b\n", "src/a.js": "a\n", "src/ui/c.js": "c\n"})
    tree = TreePool(Repository.find(repo), disk / tmp_path.name).acquire()
    tree.open("HEAD")
    yield tree
    tree.release()


def names(repo, commit):
    return git(repo, "ls-tree", "-r", "--name-only", commit).split()


@pytest.mark.parametrize(
    ("deed", "after"),
    [
        ("git mv button.js Button.js", "Button.js src/a.js src/ui/c.js"),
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
