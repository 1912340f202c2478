"""Runs follow their repository, and no other."""

import asyncio
import json
import os
import shutil

import pytest

from fanfold.cli import execute
from fanfold.gateway.gateway import store_path
from fanfold.store.runs import list_runs
from fanfold.trees import location
from tests.formats.keeping import KEPT, restore
from tests.repos import commit, git, make_repo
from tests.running import alive, awaiting, checkout, fanfold, kept, pid_in, run, start, task_file, until


def forget_checkouts(home, under):
    shutil.rmtree(home / "fanfold/checkouts")
    for path in (*home.glob("fanfold/runs/*/checkout.json"), *under.rglob("fanfold-id")):
        path.unlink()
    for file in home.glob("fanfold/projects/*/trees/*/origin"):
        borrowing = location.files_of(file.parent) / ".git/objects/info/alternates"
        if borrowing.exists():
            borrowing.write_text(f"{file.readlink()}/objects\n")
    for entry in home.glob("fanfold/projects/*/trees/*-named"):
        location.files_of(entry).rename(entry / "tree")
        entry.rename(str(entry).removesuffix("-named"))


@pytest.fixture(params=["this release", "an earlier release"])
def stored(request, home, tmp_path, unconfined):
    """Call it to leave the runs so far as that release stores them."""

    def store():
        if request.param != "this release":
            forget_checkouts(home, tmp_path)

    return store


@pytest.fixture
def at(monkeypatch, capfd):
    def command(folder, *args, code=0):
        monkeypatch.chdir(folder)
        capfd.readouterr()
        exited, said = execute(list(args)), "".join(capfd.readouterr())
        assert exited == code, said
        return said

    return command


def finished(folder, name="a"):
    return asyncio.run(run({name: f"echo {name} > {name}"}, folder=folder))["run"]


def runs_of(project):
    return {folder.run for folder, _ in list_runs(project)}


def between_disks(source, target):
    shutil.copytree(source, target, symlinks=True)
    shutil.rmtree(source)


@pytest.mark.parametrize("move", [shutil.move, between_disks])
def test_runs_follow_a_moved_repository_and_not_the_one_that_takes_its_place(repo, stored, at, move):
    name, gateway = finished(repo), store_path(repo)
    stored()
    move(repo, moved := repo.with_name("moved"))
    git(moved.parent, "clone", "-q", "moved", "repo")
    before = checkout(repo)
    assert name not in at(repo, "ps") and store_path(repo) != gateway
    assert "run this command there" in at(repo, "apply", name, code=2)
    assert "run this command there" in at(repo, "resume", name, code=2)
    assert checkout(repo) == before
    other = finished(repo, "b")
    assert [each["project"] for each in json.loads(at(moved, "ps", "--json"))["runs"]] == [str(moved)]
    assert store_path(moved) == gateway and runs_of(repo) == {other}
    assert "+a" in at(moved, "diff") and name in at(moved, "show")
    at(moved, "apply")
    assert (moved / "a").exists() and not (repo / "a").exists()
    assert "idle trees" in at(moved, "clean") and not runs_of(moved)
    assert store_path(moved) == gateway


def test_recorded_runs_and_their_gateway_store_follow(home, tmp_path, at):
    restore(KEPT[0], project := tmp_path / "project")
    runs, gateway = runs_of(project), store_path(project)
    forget_checkouts(home, project)
    moved = project.rename(tmp_path / "moved")
    assert store_path(moved) == gateway and runs_of(moved) == runs and len(runs) == 4
    for name in runs:
        at(moved, "diff", name)


def test_a_run_killed_in_a_subfolder_goes_on_with_its_files_and_its_task_file(repo, stored, marks):
    commit(repo, {"sub/keep": ""})
    work = f'echo once >> log; echo $$ > "$MARKS/pid"; {awaiting("go")}'
    with start("run", task_file(repo / "sub", {"a": work}), cwd=repo / "sub") as process:
        agent = pid_in(marks / "pid")
        process.kill()
    until(lambda: not alive(agent))
    assert not kept(repo, "sub/log")
    stored()
    moved = repo.rename(repo.with_name("moved"))
    (marks / "go").touch()
    task_file(moved / "sub", {"a": work, "b": "touch b"})
    fanfold("resume", cwd=moved)
    again = moved.rename(repo.with_name("again"))
    fanfold("apply", cwd=again)
    assert (again / "sub/log").read_text() == "once\nonce\n" and (again / "sub/b").exists()


def test_a_copy_leaves_the_original_its_runs(repo, stored, at):
    name = finished(repo)
    stored()
    copy = shutil.copytree(repo, repo.with_name("copy"))
    assert name not in at(copy, "ps")
    assert "this is a copy" in at(copy, "apply", name, code=1)
    at(copy, "clean", "--all", "--force")
    own = finished(copy, "b")
    moved = repo.rename(repo.with_name("moved"))
    if (moved / ".git/fanfold-id").exists():  # Refs alone cannot tell a copy from a moved original.
        assert runs_of(copy) == {own}
    assert runs_of(moved) == {name} and runs_of(copy) == {own}
    assert not (moved / "a").exists() and store_path(copy) != store_path(moved)


@pytest.mark.parametrize("copy_at", ["copy", "repo"])
def test_a_renamed_original_takes_its_runs_back_from_a_copy_which_keeps_its_own(repo, unconfined, copy_at):
    name, gateway = finished(repo), store_path(repo)
    moved = repo.rename(repo.with_name("moved"))
    copy = shutil.copytree(moved, repo.with_name(copy_at))
    own = finished(copy, "b")
    assert [runs_of(moved), runs_of(copy), runs_of(moved)] == [{name}, {own}, {name}]
    assert store_path(moved) == gateway != store_path(copy)


def test_runs_are_listed_and_cleaned_when_no_checkout_can_be_recorded(repo, home, unconfined, at):
    name = finished(repo)
    forget_checkouts(home, repo)
    (home / "fanfold/checkouts").touch()
    assert name in at(repo, "ps") and name in at(repo, "clean", "--force")


def test_a_copy_made_of_hard_links_is_a_copy(repo, unconfined):
    name = finished(repo)
    copy = shutil.copytree(repo, repo.with_name("copy"), copy_function=os.link)
    assert [runs_of(repo), runs_of(copy), runs_of(repo)] == [{name}, set(), {name}]


def test_a_repository_that_an_earlier_release_used_at_two_paths_keeps_the_later_state(
    repo, home, marks, unconfined
):
    work = f'echo unsaved > log; echo $$ > "$MARKS/pid"; {awaiting("go")}'
    with start("run", task_file(marks, {"a": work})) as process:
        agent = pid_in(marks / "pid")
        process.kill()
    until(lambda: not alive(agent))
    (killed,) = runs_of(repo)
    forget_checkouts(home, repo)
    moved = repo.rename(repo.with_name("moved"))
    (home / "fanfold").rename(home / "aside")
    later, gateway = finished(moved, "b"), store_path(moved)
    forget_checkouts(home, moved)
    shutil.copytree(home / "aside", home / "fanfold", symlinks=True, dirs_exist_ok=True)
    assert runs_of(moved) == {killed, later} and store_path(moved) == gateway
    fanfold("clean", cwd=moved)
    assert kept(moved, "log") == {"unsaved"}


def test_linked_worktrees_stay_apart_when_they_move_or_go(repo, stored):
    linked, removed = repo.with_name("linked"), repo.with_name("removed")
    for each in (linked, removed):
        git(repo, "worktree", "add", "-q", each)
    names = [finished(each) for each in (repo, linked, removed)]
    stored()
    git(repo, "worktree", "remove", removed)
    git(repo, "worktree", "move", linked, linked := repo.with_name("elsewhere"))
    moved = repo.rename(repo.with_name("moved"))
    git(moved, "worktree", "repair")
    assert [runs_of(moved), runs_of(linked)] == [{names[0]}, {names[1]}]


def test_a_run_whose_refs_were_cleaned_stays_with_its_repository(repo, stored, at):
    name = asyncio.run(run({"a": "echo answer"}, read_only=True))["run"]
    at(repo, "clean")
    stored()
    assert runs_of(repo) == {name}
    moved = repo.rename(repo.with_name("moved"))
    assert runs_of(moved) == {name} and not runs_of(make_repo(repo, {"other": ""}))
