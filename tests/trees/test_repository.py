import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanfold.core.errors import UsageError
from fanfold.core.values import FileChange
from fanfold.trees.git import GitError
from fanfold.trees.repository import Repository
from tests.repos import commit, git
from tests.trees.support import sh, side_commit, users_state


def test_find_from_a_subfolder_and_outside(repo, tmp_path):
    (repo / "a/b").mkdir(parents=True)
    found = Repository.find(repo / "a/b")
    assert (found.root, found.prefix, found.common_dir) == (repo, "a/b", repo / ".git")
    assert Repository.find(repo).prefix == ""
    assert Repository.find(tmp_path) is None
    (odd := repo.rename(tmp_path / "two\nlines")).joinpath("c\nd").mkdir()
    found = Repository.find(odd / "c\nd")
    assert (found.root, found.prefix) == (odd, "c\nd")
    assert (found.git_dir, found.common_dir, found.object_format) == (odd / ".git", odd / ".git", "sha1")


def test_find_refuses_a_bare_repository(tmp_path):
    git(tmp_path, "init", "-q", "--bare")
    with pytest.raises(UsageError, match="bare"):
        Repository.find(tmp_path)


def test_find_passes_on_gits_refusal(repo, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(UsageError, match="dubious ownership"):
        Repository.find(repo)


def test_find_names_a_missing_or_old_git(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="not on PATH"):
        Repository.find(repo)
    (tmp_path / "git").write_text("#!/bin/sh\necho 'git version 2.37.1 (Apple Git-137.1)'\n")
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/")  # Where git is, is remembered for each PATH.
    with pytest.raises(UsageError, match=r"2\.37\.1 is too old"):
        Repository.find(repo)


def test_head_is_that_of_the_users_linked_worktree(repo, tmp_path, start):
    git(repo, "worktree", "add", "-qb", "feature", str(tmp_path / "linked"))
    head = commit(tmp_path / "linked", {"only-here": "x"})
    project = Repository.find(tmp_path / "linked")
    assert (project.head(), project.branch(), project.common_dir) == (head, "feature", repo / ".git")
    assert sh(start(tmp_path / "linked").path, "git show HEAD:only-here") == "x"


def test_without_a_commit_head_is_always_the_same_empty_one(tmp_path):
    sh(tmp_path, "git init -qb main a; git init -q b; git -C b config user.name Other")
    a, b = Repository.find(tmp_path / "a"), Repository.find(tmp_path / "b")
    assert a.head() == b.head()
    assert (a.files_in(a.head()), a.branch(), a.refs("refs/")) == ([], "main", {})


def test_resolve_gives_commits_only(repo, project):
    sh(repo, "git tag -am v1 v1; git checkout -q --detach")
    assert {project.resolve(rev) for rev in ("v1", "main", ":/Start", "@")} == {project.head()}
    assert project.branch() is None
    for rev in (
        "",
        "--all",
        "-h",
        "^HEAD",
        "HEAD..HEAD",
        "HEAD:README.md",
        "@{u}",
        "0" * 40,
        "a\0",
        "\ud800",
    ):
        assert project.resolve(rev) is None


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("HEADmain^~@{}:/.-!01\n ", max_size=8))
def test_resolve_takes_any_text(project, rev):
    assert project.resolve(rev) in (None, project.head())


def test_changes_and_diff_cover_binary_files_renames_and_any_name(repo, project):
    script = r"mv README.md R; printf '\0\1' > bin; echo x > $(printf 'caf\351'); echo d >> config.txt"
    other = side_commit(repo, script)
    changes = project.changes(project.head(), other)
    assert changes == (
        FileChange("R", 1, 0),
        FileChange("README.md", 0, 1),
        FileChange("bin"),
        FileChange("caf\\xe9", 1, 0),
        FileChange("config.txt", 1, 0),
    )
    json.dumps(project.files_in(other), ensure_ascii=False).encode()
    subprocess.run(["git", "apply", "--index"], input=project.diff("HEAD", other), cwd=repo, check=True)
    assert git(repo, "write-tree") == project.tree_of(other)


def test_graft_lands_only_the_commits_own_difference(repo, project):
    work = side_commit(repo, "echo w > work", side_commit(repo, "echo u > unlanded"))
    tip, before = side_commit(repo, "echo t > tip"), users_state(repo)
    graft = project.graft(work, tip, "Land")
    assert project.files_in(graft.commit) == ["README.md", "config.txt", "tip", "work"]
    assert git(repo, "log", "-1", "--format=%P %T %s", graft.commit) == f"{tip} {graft.tree} Land"
    assert users_state(repo) == before


def test_graft_onto_the_parent_keeps_the_tree(repo, project):
    work = side_commit(repo, "echo w > work")
    graft = project.graft(work, project.head(), "Land \0\ud800")
    assert (graft.tree, graft.conflicts) == (project.tree_of(work), ())
    assert project.resolve(f"{graft.commit}^") == project.head()


def test_a_conflict_is_named_and_its_markers_are_found(repo, project):
    commit(repo, {"example": "<<<<<<< an example\n"})
    a, b = (side_commit(repo, f"echo {x} > config.txt; echo {x} > $(printf '\\377')") for x in "xy")
    graft = project.graft(a, b, "Land")
    assert graft.conflicts == ("config.txt", "\\xff")
    assert project.markers(graft.commit, [*graft.conflicts, "example", "absent"]) == graft.conflicts
    repaired = side_commit(repo, r"printf 'Heading\n=======\n' > config.txt; echo more >> example", b)
    assert project.markers(repaired, ["config.txt", "example"]) == ()


def test_a_new_file_follows_a_renamed_folder(repo, project):
    commit(repo, {"old/a": "a\n", "old/b": "b\n"})
    graft = project.graft(side_commit(repo, "echo c > old/c"), side_commit(repo, "mv old new"), "Land")
    assert (graft.conflicts, git(repo, "show", f"{graft.commit}:new/c")) == ((), "c")


def test_a_conflict_over_a_split_folder_is_not_taken_for_a_clean_merge(repo, project):
    commit(repo, {"old/a": "a\n", "old/b": "b\n"})
    split = side_commit(repo, "mkdir x y; mv old/a x; mv old/b y")
    assert project.graft(side_commit(repo, "echo c > old/c"), split, "Land").conflicts == ("old",)


def test_merge_attributes_and_drivers_are_the_users(repo):
    commit(repo, {".gitattributes": "config.txt merge=own\n", "driver": 'echo users > "$1"\n'})
    git(repo, "config", "merge.own.driver", "sh ./driver %A")
    a = side_commit(repo, """echo x > config.txt; echo 'echo agents > "$1"' > driver""")
    graft = Repository.find(repo).graft(a, side_commit(repo, "echo y > config.txt"), "Land")
    assert git(repo, "show", f"{graft.commit}:config.txt") == "users"


def test_merge_has_two_parents_and_a_bad_argument_is_no_conflict(repo, project):
    a, b = side_commit(repo, "echo a > a"), side_commit(repo, "echo b > b")
    merged = project.merge(a, b, "Merge")
    assert git(repo, "log", "-1", "--format=%P", merged.commit) == f"{a} {b}"
    assert project.is_ancestor(b, merged.commit) and not project.is_ancestor(a, b)
    with pytest.raises(GitError, match="merge-tree"):
        project.merge(a, "1" * 40, "Merge")


def test_pins_are_all_or_nothing_and_outlast_gc(repo, project):
    work = side_commit(repo, "echo w > work")
    with pytest.raises(GitError):
        project.pin({"refs/fanfold/r/a": work, "refs/fanfold/r/b": "1" * 40})
    assert project.refs("refs/fanfold/") == {}
    project.pin({"refs/fanfold/r/a": work, "refs/fanfold/r/ab": work, "refs/fanfold/r/c": work})
    project.pin({"refs/fanfold/r/ab": None, "refs/fanfold/r/never": None})
    git(repo, "gc", "-q", "--prune=now")
    assert project.refs("refs/fanfold/r/a") == {"refs/fanfold/r/a": work}
    assert git(repo, "show", f"{work}:work") == "w"


def test_many_threads_pin_and_unpin_at_once(project):
    def churn(n):
        project.pin({f"refs/fanfold/r/{n}": project.head(), f"refs/fanfold/r/{n}-x": project.head()})
        project.pin({f"refs/fanfold/r/{n}-x": None})

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(churn, range(32)))
    assert len(project.refs("refs/fanfold/r/")) == 32


def test_a_checked_out_result_branch_is_neither_moved_nor_deleted(repo, project, tmp_path):
    branch, work = project.publish("r", project.head()), side_commit(repo, "echo w > work")
    git(repo, "worktree", "add", "-q", str(tmp_path / "linked"), branch)
    for change in (lambda: project.publish("r", work), lambda: project.unpublish(branch)):
        with pytest.raises(GitError) as refusal:
            change()
        assert refusal.value.code == "branch_in_use"
    assert project.resolve("fanfold/r") == project.head()


def test_a_branch_named_fanfold_makes_the_result_branch_flat_for_good(repo, project):
    git(repo, "branch", "fanfold")
    assert project.publish("r", project.head()) == "fanfold-r"
    git(repo, "branch", "-D", "fanfold")
    assert project.publish("r", project.head()) == "fanfold-r"
    project.unpublish("fanfold-r")
    project.unpublish("fanfold-r")
    assert list(project.refs("refs/heads/")) == ["refs/heads/main"]


def test_fanfolds_own_refs_do_not_make_a_commit_reachable(repo, project, tmp_path):
    (tmp_path / "noise").write_bytes(os.urandom(50_000))
    work = side_commit(repo, "cp ../noise .")
    project.pin({"refs/fanfold/r/a": work, "refs/heads/fanfold/r": work, "refs/heads/fanfold-s": work})
    assert not project.reachable(work)
    assert 50_000 < project.size([work]) < 52_000
    git(repo, "tag", "mine", work)
    assert project.reachable(work)
    assert project.size([work]) == project.size([]) == 0
