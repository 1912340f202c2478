"""Sparse checkouts and partial clones."""

import pytest

from fanfold.trees.repository import Repository
from fanfold.trees.repository_warnings import problems
from tests.repos import commit, git
from tests.running import fanfold, task_file
from tests.trees.support import REF, on_disk, paths, sh

TOP = ["README.md", "config.txt"]


@pytest.fixture
def clone(repo, tmp_path):
    files = {"in/a": "1\n2\n3\n4\n5\n", "out/b": "b\n", "out/.gitignore": "*.o\n", "far/deep/c": "c\n"}
    commit(repo, files | {"far/.gitattributes": "*.x text\n"})
    git(repo, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "-q", "--filter=blob:none", "--sparse", repo.as_uri(), "clone")
    git(tmp_path / "clone", "sparse-checkout", "set", "--sparse-index", "in")
    return tmp_path / "clone"


def missing(clone):
    return git(clone, "rev-list", "--objects", "--missing=print", "--quiet", "origin/main").split()


def test_a_run_and_its_apply_fetch_nothing_beyond_the_cone(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "a-long-enough-secret-8f3a")
    (clone / ".git/info/exclude").write_text(".env\n")
    (clone / ".env").write_text("DB_PASSWORD=6e1f08c3b97a\n")
    before = missing(clone)
    tasks = {
        "first": "sed -i.bak s/1/one/ in/a; rm in/a.bak; git stash -q; git stash apply -q",
        "last": "sed -i.bak s/5/five/ in/a; rm in/a.bak",
        "new": {"prompt": "mkdir fresh; echo n > fresh/n", "check": "test -f fresh/n"},
        "leak": "printf a-long-enough-%s secret-8f3a > in/log",
    }
    file = task_file(tmp_path, tasks, check="test -f in/a && test ! -e out && test ! -e far")
    fanfold("run", file, cwd=clone, code=1)
    commit(clone, {"in/mine": "m\n"})
    fanfold("apply", cwd=clone)
    changed = git(clone, "diff", "--name-status", "--no-renames", "origin/main", "HEAD").split()
    assert changed == ["A", "fresh/n", "M", "in/a", "A", "in/mine"]
    assert len(before) == 4 and missing(clone) == before


def test_the_agents_git_keeps_to_the_cone_and_may_change_it(clone, start):
    assert problems(Repository.find(clone), "HEAD") == []
    tree = start(clone)
    assert sorted(on_disk(tree.path)) == [*TOP, "in/a"]
    assert sh(tree.path, "git status --short; git reset -q --hard; git sparse-checkout list") == "in"
    sh(tree.path, "git sparse-checkout set out; echo more >> out/b; echo new | tee out/new out/x.o")
    snapshot = tree.snapshot()
    assert paths(snapshot) == ["out/b", "out/new"]
    tree.open(snapshot.commit)
    assert sorted(on_disk(tree.path)) == [*TOP, "in/a", "out/b", "out/new"]
    tree.open("HEAD")
    assert sorted(on_disk(tree.path)) == [*TOP, "in/a"]


def test_work_outside_the_cone_is_carried_and_can_be_deleted(clone, start):
    tree = start(clone)
    sh(tree.path, "mkdir out; echo mine | tee out/b out/new")
    first = tree.snapshot().commit
    tree.open("HEAD")
    tree.begin([REF], "Again", first)
    assert git(clone, "diff", first, tree.snapshot().commit) == ""
    tree.open(first)
    tree.begin([REF], "Later")
    sh(tree.path, "rm out/new")
    assert paths(tree.snapshot()) == ["out/new"]


def test_a_lost_index_deletes_nothing_outside_the_cone(clone, start):
    tree = start(clone)
    sh(tree.path, "rm -r ../index .git in/a")
    assert paths(tree.snapshot()) == ["in/a"]


def test_a_pooled_tree_follows_the_cone(clone, start):
    whole = ["far/.gitattributes", "far/deep/c", "in/a", "out/.gitignore", "out/b"]
    cones = {"set in": ["in/a"], "set far": whole[:2], "disable": whole, "set --no-cone /*.* b": ["out/b"]}
    for change, expected in cones.items():
        git(clone, "sparse-checkout", *change.split())
        tree = start(clone)
        assert sorted(on_disk(tree.path)) == [*TOP, *expected]
        assert tree.snapshot().commit is None
        tree.release()
    assert len(list(tree.path.parent.parent.iterdir())) == 1
