"""The user's checkout is theirs, and no work is lost."""

import asyncio

import pytest

from tests.repos import git
from tests.running import (
    after_landing,
    awaiting,
    checkout,
    endings,
    kept,
    report,
    run,
    start,
    task_file,
    until,
)


async def test_agents_that_use_git_freely_leave_a_dirty_checkout_as_it_was(repo):
    (repo / "README.md").write_text("stashed\n")
    git(repo, "stash")
    (repo / "README.md").write_text("staged\n")
    git(repo, "add", "README.md")
    (repo / "config.txt").write_text("unstaged\n")
    (repo / "untracked").touch()
    before = checkout(repo)
    wild = (
        "git stash clear; git config user.name Agent; git checkout -qb mine; git branch -D main; git tag v9;"
    )
    result = await run(
        {"a": wild + "cp README.md seen; git add -A; git commit -qm mine"}, check="touch leftover"
    )
    assert checkout(repo) == before
    assert git(repo, "diff", "--name-only", "main", result["branch"]) == "seen"
    assert git(repo, "show", f"{result['branch']}:seen") == "hello"
    assert "Uncommitted changes are left out" in result["notices"][0]


async def test_stashes_side_branches_and_failed_work_outlast_the_trees_reuse(repo):
    messy = (
        "echo stashed > README.md; git stash -q; git checkout -qb side; echo sided > side; git add side;"
        "git commit -qm side; git checkout -q -; echo loose > loose; exit 1"
    )
    result = await run({"messy": messy, "next": "test ! -e loose && touch next"}, jobs=1)
    assert endings(result) == {"messy": "failed", "next": "merged"}
    git(repo, "gc", "--quiet", "--prune=now")
    assert "stashed" in kept(repo, "README.md") and kept(repo, "side") == {"sided"}
    assert git(repo, "show", f"refs/fanfold/{result['run']}/messy:loose") == "loose"


def test_a_killed_runs_work_is_kept_before_another_run_reuses_its_tree(repo, marks):
    killed = start("run", "--worker", "shell", "-t", 'echo precious > draft; touch "$MARKS/on"; sleep 300')
    until((marks / "on").exists)
    killed.kill()
    killed.communicate()
    assert report("run", "--worker", "shell", "-t", "test ! -e draft && touch other")["status"] == "done"
    assert kept(repo, "draft") == {"precious"}


async def test_the_users_git_config_changes_no_result(repo, marks, tmp_path):
    tasks = {"a": "echo x >> config.txt", "b": "echo 한글 > 파일.txt"}
    plain = await run(tasks, check="true")
    trap = tmp_path / "hooks" / "trap"
    trap.parent.mkdir()
    trap.write_text('#!/bin/sh\ntouch "$MARKS/ran"; exit 1\n')
    trap.chmod(0o755)
    for hook in ("post-commit", "post-checkout", "reference-transaction", "post-index-change"):
        trap.with_name(hook).symlink_to(trap)
    hostile = {
        "diff.external": trap,
        "diff.noprefix": "true",
        "color.ui": "always",
        "core.hooksPath": trap.parent,
    }
    for key, value in hostile.items():
        git(repo, "config", key, str(value))
    before = checkout(repo)
    result = await run(tasks, check="true")
    assert checkout(repo) == before and not (marks / "ran").exists()
    assert [task["files"] for task in result["tasks"]] == [["config.txt"], ["파일.txt"]]
    assert len({git(repo, "rev-parse", f"{each['branch']}^{{tree}}") for each in (plain, result)}) == 1


@pytest.mark.thorough
def test_two_runs_each_hold_sixteen_trees_at_once(repo, marks, tmp_path):
    foreign = repo / ".git" / "index.lock"
    foreign.touch()
    tasks = {
        f"t{n}": f'pwd > "$(mktemp -p "$MARKS" in.XXXXXX)"; {awaiting("go")}; touch t{n}' for n in range(16)
    }
    path = task_file(tmp_path, tasks, jobs=16)
    runs = [start("run", path), start("run", path)]
    until(lambda: len({path.read_text() for path in marks.glob("in.*")} - {""}) == 32)
    (marks / "go").touch()
    for process in runs:
        assert "16 of 16 merged" in process.communicate()[0]
    assert foreign.exists()


async def test_a_result_branch_that_the_user_checks_out_is_not_moved_under_them(repo, marks):
    tasks = {"a": "touch a", "b": f'{after_landing(repo, "a")}; touch "$MARKS/a"; {awaiting("go")}; touch b'}
    going = asyncio.create_task(run(tasks))
    await asyncio.to_thread(until, (marks / "a").exists)
    first = git(repo, "branch", "--list", "--format=%(refname:short)", "fanfold/*")
    git(repo, "checkout", "-q", first)
    (marks / "go").touch()
    result = await going
    assert git(repo, "status", "--porcelain") == "" and result["branch"] == f"{first}-2"
    assert git(repo, "diff", "--name-only", "main", result["branch"]).split() == ["a", "b"]
