import pytest

from fanfold.trees.pool import TreePool
from fanfold.trees.repository_warnings import problems
from tests.repos import git, make_repo
from tests.trees.support import on_disk, paths, said, sh

LOCAL = "git -c protocol.file.allow=always"


@pytest.fixture(autouse=True)
def submodule(repo, tmp_path):
    library = make_repo(tmp_path / "library", {"code": "code\n", "more": "more\n", ".gitignore": "*.o\n"})
    sh(repo, f"{LOCAL} submodule add -q {library} vendor/lib; git commit -qm Submodule")
    git(repo, "config", "submodule.recurse", "true")
    return repo / "vendor/lib"


def refused(tmp_path):
    return {name.partition("/")[2]: data for name, data in on_disk(tmp_path / "pool/refused").items()}


def test_submodules_are_filled_as_recorded_and_the_users_stay_as_they_are(repo, project, submodule, start):
    inner = make_repo(repo.parent / "inner", {"deep": "deep\n"})
    sh(submodule, f"{LOCAL} submodule add -q {inner} in; echo new > code; git commit -qam New")
    sh(repo, "git commit -qam Bump; echo dirty > vendor/lib/code")
    before = on_disk(repo / ".git/modules"), on_disk(submodule)
    tree = start()
    assert sh(tree.path, "cat vendor/lib/code vendor/lib/in/deep; git status --short") == "new\ndeep"
    sh(tree.path, "echo x > vendor/lib/in/deep")
    assert "submodule vendor/lib/in cannot land. Copied deep" in said(tree.snapshot())
    tree.open("HEAD^")
    assert sh(tree.path, "cat vendor/lib/code; ls vendor/lib; git status --short") == "code\ncode\nmore"
    tree.open("HEAD^^")
    assert not (tree.path / "vendor").exists()
    tree.open("HEAD")
    assert sh(tree.path, "cat vendor/lib/in/deep; git status --short") == "deep"
    assert (on_disk(repo / ".git/modules"), on_disk(submodule)) == before
    assert problems(project, "HEAD") == []
    assert repo / ".git/modules/vendor/lib/modules/in/objects" in tree.object_stores().values()


@pytest.mark.parametrize(
    ("deed", "kept"),
    [
        ("touch vendor/lib/code vendor/lib/built.o", []),
        ("rm -r vendor", []),
        ("rm -r vendor/lib; echo x > vendor/lib", ["vendor/lib"]),
        ("rm -r vendor; ln -s ../../../repo/vendor vendor", None),
        (
            "cd vendor/lib; echo x | tee x code; git add x; git commit -qm x; echo [ > .git/config",
            ["code", "x"],
        ),
    ],
)
def test_work_in_a_submodule_is_kept_but_does_not_land(submodule, start, tmp_path, deed, kept):
    tree, before = start(), on_disk(submodule)
    sh(tree.path, f"echo w > work; {deed}")
    snapshot = tree.snapshot()
    if kept is not None:
        assert paths(snapshot) == ["work"]
        assert sorted(name for name in refused(tmp_path) if "dot-git/" not in name) == kept
        assert ("submodule" in said(snapshot)) == bool(kept)
        assert ("dot-git/HEAD" in refused(tmp_path)) == ("commit" in deed)
    tree.open("HEAD")
    assert sh(tree.path, "cat vendor/lib/code; git status --short") == "code"
    assert on_disk(submodule) == before


def test_a_rescue_keeps_work_in_a_submodule(project, start, tmp_path):
    tree = start()
    sh(tree.path, "echo x > vendor/lib/code")
    tree.release()
    TreePool(project, tmp_path / "pool").rescue()
    assert refused(tmp_path) == {"code": b"x\n"}


@pytest.mark.parametrize(("setup", "again"), [("touch vendor/lib/made", False), ("rm vendor/lib/more", True)])
def test_what_setup_does_in_a_submodule_is_not_work(start, setup, again):
    tree = start(begin=False)
    tree.needs_setup(setup)
    sh(tree.path, f"git submodule -q update --init; {setup}")
    tree.setup_done(setup)
    tree.begin(["refs/fanfold/run/task"], "Work")
    assert tree.snapshot().notices == ()
    tree.open("HEAD")
    assert tree.needs_setup(setup) == again


@pytest.mark.parametrize(
    "loss",
    [
        "git submodule -q deinit --all",
        "cd ../library; git commit -qm Later --allow-empty; new=$(git rev-parse HEAD); cd ../repo;"
        " git update-index --cacheinfo 160000,$new,vendor/lib; git commit -qm Bump",
    ],
)
def test_a_submodule_that_cannot_be_filled_is_named_with_its_cure(repo, project, start, tmp_path, loss):
    sh(repo, loss)
    [notice] = problems(project, "HEAD")
    assert "vendor/lib will be empty" in notice
    tree = start()
    sh(tree.path, "echo x > vendor/lib/x")
    assert tree.snapshot().commit is None
    assert refused(tmp_path) == {"vendor/lib/x": b"x\n"}
    sh(tmp_path, notice.split("`")[1].replace("git", LOCAL, 1))
    tree.open("HEAD")
    assert sh(tree.path, "ls vendor/lib") == "code\nmore"
