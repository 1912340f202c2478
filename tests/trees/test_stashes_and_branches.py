import pytest

from tests.repos import git
from tests.trees.support import REF, paths, said, sh


@pytest.mark.parametrize("packing", ["true", "git gc -q"])
def test_stashes_and_side_branches_outlast_the_tree(repo, project, start, packing):
    tree = start()
    sh(tree.path, "echo one > README.md; git stash -q; echo two > loose; git stash -qu")
    sh(
        tree.path,
        "git switch -qc try/this; echo side > side; git add side; git commit -qm Side; git switch -q -",
    )
    sh(tree.path, f"git branch idle; {packing}")
    snapshot = tree.snapshot()
    tree.open(project.head())
    git(repo, "gc", "-q", "--prune=now")
    branch, *stashes = kept = list(project.refs("refs/fanfold/"))
    assert (snapshot.commit, stashes) == (None, [f"{REF}-stash-1", f"{REF}-stash-2"])
    assert branch.startswith(f"{REF}-branch-try-this")
    assert all(ref in said(snapshot) for ref in kept)
    wanted = (f"{branch}:side", f"{stashes[0]}:README.md", f"{stashes[1]}^3:loose")
    assert git(repo, "show", *wanted).split() == ["side", "one", "two"]
    git(repo, "fsck")


def test_a_later_attempt_does_not_overwrite_what_an_earlier_one_kept(repo, project, start):
    tree = start(begin=False)
    for text in ("one", "two"):
        tree.open(project.head())
        tree.begin([REF], "Work")
        sh(tree.path, f"git switch -qc side; echo {text} > README.md; git commit -qam x; git switch -q -")
        sh(tree.path, f"echo {text} > README.md; git stash -q")
        tree.snapshot()
    for first, second in (("stash-1", "stash-2"), ("branch-side", "branch-side-2")):
        assert git(repo, "show", f"{REF}-{first}:README.md", f"{REF}-{second}:README.md") == "one\ntwo"


@pytest.mark.parametrize("where", ["true", "git switch -qc feature", "git switch -q --detach"])
@pytest.mark.parametrize("undone", [False, True])
def test_the_agents_own_commits_are_kept_only_if_the_snapshot_lacks_their_content(
    repo, project, start, where, undone
):
    tree = start()
    sh(
        tree.path,
        f"{where}; echo a > a; git add a; git commit -qm A; echo b > b; git add b; git commit -qm B",
    )
    sh(tree.path, "rm a" if undone else "echo c > c")
    tree.snapshot()
    assert [git(repo, "show", f"{ref}:a") for ref in project.refs(f"{REF}-")] == ["a"] * undone


def test_the_agents_config_hooks_and_alternates_are_not_obeyed(repo, project, tmp_path, start):
    sh(tmp_path, "git init -q other; cd other; echo s > s; git add s; git commit -qm Other")
    foreign, tree = git(tmp_path / "other", "rev-parse", "HEAD"), start()
    sh(
        tree.path,
        f"""
        echo s > README.md; git stash -q; echo w > work
        echo {tmp_path}/other/.git/objects >> .git/objects/info/alternates; git branch borrowed {foreign}
        mkdir .git/hooks; printf '#!/bin/sh\\ntouch {tmp_path}/ran\\n' > .git/hooks/reference-transaction
        chmod +x .git/hooks/*; echo '* filter=x' > .git/info/attributes
        for key in core.fsmonitor filter.x.clean; do git config $key 'touch {tmp_path}/ran'; done
        """,
    )
    snapshot = tree.snapshot()
    assert (paths(snapshot), list(project.refs(f"{REF}-"))) == (["work"], [f"{REF}-stash-1"])
    assert "Could not keep the agent's branch borrowed" in said(snapshot)
    assert project.resolve(foreign) is None and not (tmp_path / "ran").exists()


def test_a_damaged_object_leaves_no_broken_ref_in_the_users_repository(repo, project, start):
    tree = start()
    sh(tree.path, "echo stashed > README.md; git stash -q")
    blob, other = sh(tree.path, "git rev-parse stash:README.md; echo x | git hash-object -w --stdin").split()
    sh(tree.path / ".git/objects", f"mv -f {other[:2]}/{other[2:]} {blob[:2]}/{blob[2:]}")
    assert "Could not keep the agent's stash" in said(tree.snapshot())
    assert project.refs(REF) == {}
    git(repo, "fsck")
