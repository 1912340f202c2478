import pytest

from tests.repos import commit, git
from tests.running import checkout, fanfold, run


async def test_apply_fast_forwards_and_keeps_unrelated_edits(repo):
    result = await run({"a": "touch a"})
    (repo / "README.md").write_text("mine\n")
    fanfold("apply")
    assert git(repo, "rev-parse", "HEAD") == git(repo, "rev-parse", result["branch"])
    assert git(repo, "status", "--porcelain") == "M README.md" and (repo / "a").exists()
    assert "already" in fanfold("apply").stdout


async def test_after_head_has_moved_apply_merges_what_passes(repo):
    await run({"a": "touch a"}, check="true")
    mine = commit(repo, {"mine": ""})
    fanfold("apply")
    assert (
        git(repo, "rev-parse", "HEAD^1") == mine and (repo / "a").exists() and not git(repo, "status", "-s")
    )


@pytest.mark.parametrize(
    ("files", "committed", "cause"),
    [
        ({"a": "mine\n"}, True, "conflicts with main in a"),
        ({"clash": ""}, True, "check fails"),
        ({"a": "mine\n"}, False, "a"),
    ],
)
async def test_a_refused_apply_changes_nothing(repo, files, committed, cause):
    await run({"a": "echo theirs > a"}, check="test ! -e a || test ! -e clash")
    if committed:
        commit(repo, files)
    else:
        (repo / "a").write_text(files["a"])
    before = checkout(repo)
    assert cause in fanfold("apply", code=1).stderr
    assert checkout(repo) == before


async def test_after_include_dirty_only_the_agents_changes_arrive_uncommitted(repo):
    (repo / "config.txt").write_text("a\nb\nmine\n")
    (repo / "new").write_text("untracked\n")
    head = git(repo, "rev-parse", "HEAD")
    await run({"a": "cat new >> config.txt"}, include_dirty=True, check="true")
    (repo / "README.md").write_text("edited since\n")
    for _ in range(2):
        fanfold("apply")
        assert (repo / "config.txt").read_text() == "a\nb\nmine\nuntracked\n"
    assert git(repo, "rev-parse", "HEAD") == head and not git(repo, "diff", "--cached")
    assert (repo / "README.md").read_text() == "edited since\n"


async def test_a_repository_with_no_commit_yet_can_be_run_and_applied(tmp_path):
    git(tmp_path, "init", "-qb", "main")
    await run({"a": "touch a"}, folder=tmp_path)
    fanfold("apply", cwd=tmp_path)
    assert git(tmp_path, "ls-tree", "--name-only", "main") == "a"


async def test_with_no_result_there_is_nothing_to_apply(repo):
    await run({"a": "false"})
    assert "no result branch" in fanfold("apply", code=1).stderr


async def test_apply_brings_in_neither_less_nor_more_than_the_result(repo):
    git(repo, "checkout", "-qb", "feature")
    commit(repo, {"unfinished": ""})
    result = await run({"a": "touch a"})
    git(repo, "checkout", "-q", "main")
    assert "git cherry-pick" in fanfold("apply", code=1).stderr
    git(repo, "checkout", "-q", result["branch"])
    commit(repo, {"mine": ""})
    git(repo, "checkout", "-q", "feature")
    assert "has commits of yours" in fanfold("apply").stderr
    assert (repo / "a").exists() and (repo / "mine").exists()
