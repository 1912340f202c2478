"""Applies to one checkout take turns, and one that fails undoes only what it wrote."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from fanfold.core.errors import FanfoldError
from fanfold.runs.apply import apply_run
from fanfold.store.runs import RunFolder
from fanfold.trees.checkout import apply_uncommitted, fast_forward
from fanfold.trees.git import Git
from fanfold.trees.repository import Repository
from tests.repos import commit, git
from tests.running import awaiting, checkout, run, start, until

LINES = "".join(f"line {number}\n" for number in range(40))


def edit(number, **options):
    command = f"sed 's/^line {number}$/edit {number}/' list > new && mv new list"
    return asyncio.run(run({"a": command}, **options))["run"]


@pytest.mark.parametrize("dirty", [False, True])
def test_applies_from_several_threads_all_land(repo, unconfined, dirty):
    commit(repo, {"list": LINES})
    if dirty:
        (repo / "README.md").write_text("mine\n")
    runs = [edit(number, include_dirty=dirty) for number in (1, 15, 30)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: apply_run(RunFolder.of(name), print), [*runs, runs[0]]))
    assert (repo / "list").read_text().count("edit") == 3
    assert git(repo, "status", "--porcelain").split() == (["M", "README.md", "M", "list"] if dirty else [])


def test_an_apply_waits_for_one_with_another_state_folder_until_that_is_killed(repo, marks, monkeypatch):
    commit(repo, {"list": LINES})
    edit(
        1, isolation="process", check=f'[ ! -e later ] || {{ touch "$MARKS/checking"; {awaiting("never")}; }}'
    )
    commit(repo, {"later": ""})
    before = checkout(repo)
    with start("apply") as first:
        try:
            until((marks / "checking").exists)
            monkeypatch.setenv("FANFOLD_HOME", str(marks / "state"))
            edit(30)
            second = start("apply")
            assert "Waiting for another apply" in second.stderr.readline()
            assert checkout(repo) == before
        finally:
            first.kill()
    second.communicate()
    assert second.returncode == 0 and (repo / "list").read_text() == LINES.replace("line 30", "edit 30")


@pytest.fixture
def work(repo):
    git(repo, "checkout", "-qb", "work")
    made = commit(repo, {"README.md": "new\n", "config.txt": "new\n", "added": "new\n"})
    git(repo, "checkout", "-q", "main")
    return made


def just_before(monkeypatch, wanted, action):
    """Someone else acts at the last moment before a git command."""
    real = Git.run

    def late(self, *args, **options):
        if args[0] in wanted and not {"--dry-run", "--check", "-i"} & set(args):
            action()
        return real(self, *args, **options)

    monkeypatch.setattr(Git, "run", late)


@pytest.mark.parametrize("committed", [False, True])
def test_a_failed_apply_leaves_what_someone_else_wrote_meanwhile(repo, work, monkeypatch, committed):
    theirs = [repo / "config.txt", repo / "added"]
    just_before(monkeypatch, ("read-tree", "apply"), lambda: [path.write_text("theirs\n") for path in theirs])
    project = Repository.find(repo)
    with pytest.raises(FanfoldError, match=r"config\.txt"):
        fast_forward(project, work) if committed else apply_uncommitted(project, project.head(), work)
    assert [path.read_text() for path in theirs] == ["theirs\n"] * 2
    assert (repo / "README.md").read_text() == "hello\n"


def test_a_failed_apply_does_not_undo_a_commit_made_meanwhile(repo, work, monkeypatch):
    just_before(monkeypatch, ("update-ref",), lambda: commit(repo, {"config.txt": "theirs\n"}))
    with pytest.raises(FanfoldError):
        fast_forward(Repository.find(repo), work)
    assert (repo / "config.txt").read_text() == "theirs\n" and not git(repo, "status", "--porcelain")
