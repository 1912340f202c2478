import pytest

from fanfold.trees.repository_warnings import problems
from tests.repos import commit
from tests.trees.support import paths, said, sh


@pytest.fixture(autouse=True)
def included(repo):
    commit(repo, {".gitignore": ".env\nlocal/\n*.log\nnode_modules\n", ".worktreeinclude": ".env\n*.key\n"})
    sh(repo, "mkdir -p local node_modules/x; echo one | tee .env local/a.key b.key c.log node_modules/x/.env")


def test_files_that_match_and_are_ignored_are_copied_and_never_land(repo, start):
    tree = start()
    listed = sh(tree.path, "git ls-files --others; git status --short")
    assert listed.split() == [".env", "local/a.key"]
    sh(tree.path, "echo two > .env; rm .gitignore; git add -f .env local")
    snapshot = tree.snapshot()
    assert paths(snapshot) == [".gitignore"]
    assert ".env: edited, but copied by .worktreeinclude" in said(snapshot)
    assert (repo / ".env").read_text() == "one\n"


def test_only_what_changed_on_either_side_is_copied_again(repo, start):
    tree = start(begin=False)
    before = (tree.path / "local/a.key").stat().st_ctime_ns
    sh(tree.path, "echo bad > .env; touch local/junk")
    tree.open("HEAD")
    assert sh(tree.path, "cat .env; ls local") == "one\na.key"
    assert (tree.path / "local/a.key").stat().st_ctime_ns == before
    sh(repo, "echo two > .env; rm local/a.key")
    tree.open("HEAD")
    assert sh(tree.path, "cat .env; git ls-files --others") == "two\n.env"


def test_nothing_is_written_through_a_link(repo, project, start, tmp_path):
    sh(repo, f"mv .env ../real; ln -s {tmp_path}/real .env; mkdir ../out; ln -s {tmp_path}/out local/d.key")
    tree = start(begin=False)
    sh(tree.path, f"echo bad > .env; rm -r local; ln -s {tmp_path}/out local")
    tree.open("HEAD")
    assert sh(tmp_path, "cat real; ls out") == "one"
    assert sh(tree.path, "ls local") == "a.key"
    assert "cannot copy local/d.key" in problems(project, "HEAD")[0]


def test_setup_keeps_its_edits_to_a_copy_and_runs_again_when_the_users_changes(repo, start):
    tree, setup = start(begin=False), "echo set >> .env"

    def opened():
        tree.open("HEAD")
        if needed := tree.needs_setup(setup):
            sh(tree.path, setup)
            tree.setup_done(setup)
        return needed, sh(tree.path, "cat .env")

    assert [opened(), opened()] == [(True, "one\nset"), (False, "one\nset")]
    sh(repo, "touch local/new.key")
    assert opened() == (True, "one\nset")
    sh(repo, "echo two > .env")
    assert opened() == (True, "two\nset")
