"""What a snapshot must not store: known secrets, and the pool's path."""

import json
import random
import subprocess
import tracemalloc

import pytest

from fanfold.core.secrets import Redactor
from fanfold.trees.git import CHUNK
from fanfold.trees.leaks import Leak, Scanner, without
from tests.repos import commit, git
from tests.trees.support import REF, paths, said, sh

TOKEN, OLD = "tok-5f1c9e0b7a3d4e62", "old-77c1d0aa93be4f05"
MARK = "[fanfold removed the secret DEPLOY_TOKEN]"


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", TOKEN)
    monkeypatch.setenv("SAMPLE_API_KEY", OLD)


def everything(repo):
    return subprocess.check_output(["git", "cat-file", "--batch", "--batch-all-objects"], cwd=repo)


def leaks(project, commit):
    return Scanner(project, "HEAD", Redactor()).in_change(commit, project.differences("HEAD", commit))


def test_no_secret_reaches_the_repository_by_any_way(repo, project, start):
    commit(repo, {".gitignore": "*.local\n", "sample": OLD})
    tree = start()
    script = r"""
        git checkout -qb named-$DEPLOY_TOKEN; git commit -q --allow-empty -m A; git checkout -q -
        git checkout -qb side; git commit -q --allow-empty -m $DEPLOY_TOKEN; git checkout -q -
        echo $DEPLOY_TOKEN > README.md; git stash -q
        echo $SAMPLE_API_KEY $DEPLOY_TOKEN | tee log a.local; chmod +x log
        echo $SAMPLE_API_KEY a.local > fine
        printf '\0\377%s\0' $DEPLOY_TOKEN > binary; touch name-$DEPLOY_TOKEN; ln -s $DEPLOY_TOKEN link
    """
    sh(tree.path, script)
    tree.checkpoint()
    snapshot = tree.snapshot()
    assert TOKEN.encode() not in everything(repo) and TOKEN not in said(snapshot)
    assert TOKEN not in git(repo, "for-each-ref")
    named = ["binary", "link", "log", f"name-{MARK}"]
    assert leaks(project, snapshot.commit) == [Leak(path, "DEPLOY_TOKEN") for path in named]
    assert git(repo, "show", f"{REF}:log") == git(repo, "show", f"{REF}-ignored:a.local") == f"{OLD} {MARK}"
    assert git(repo, "ls-tree", REF, "log").startswith("100755")
    assert said(snapshot).count("holds the secret DEPLOY_TOKEN, so it is on no ref") == 2


def test_a_secret_is_removed_whole_and_also_where_json_has_escaped_it(repo, start, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url := "postgres://app:9d41c07be2f35a68@db.example.test/app")
    monkeypatch.setenv("SIGNING_KEY", key := "5be0\n71cd\n93af\n2c68")
    tree = start()
    (tree.path / "env.json").write_text(json.dumps([url, key]))
    stored = json.loads(git(repo, "show", f"{tree.snapshot().commit}:env.json"))
    assert stored == [MARK.replace("DEPLOY_TOKEN", name) for name in ("DATABASE_URL", "SIGNING_KEY")]


def test_a_mark_that_is_left_in_counts_as_the_secret(project, start):
    tree = start()
    sh(tree.path, "echo $DEPLOY_TOKEN | tee a b")
    first = tree.snapshot().commit
    tree.open("HEAD")
    tree.begin([REF], "Again", first)
    sh(tree.path, "rm a")
    assert leaks(project, tree.snapshot().commit) == [Leak("b", "DEPLOY_TOKEN")]


def test_a_secret_that_the_snapshot_did_not_know_is_found_in_its_commit(project, start, monkeypatch):
    tree = start()
    sh(tree.path, "echo late-0c4b7e19d2f6a853 > a; echo b > b")
    work = tree.snapshot().commit
    assert leaks(project, work) == []
    monkeypatch.setenv("LATE_TOKEN", "late-0c4b7e19d2f6a853")
    assert leaks(project, work) == [Leak("a", "LATE_TOKEN")]
    assert Scanner(project, "HEAD", Redactor()).in_history(work) == ["LATE_TOKEN"]


def test_a_large_file_is_scanned_and_rewritten_in_bounded_memory(repo, project, start):
    tree = start()
    with (tree.path / "core").open("wb") as file:
        file.seek(30 * CHUNK - 5)
        file.write(TOKEN.encode())
    tracemalloc.start()
    work = tree.snapshot().commit
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert leaks(project, work) == [Leak("core", "DEPLOY_TOKEN")] and peak < 12 * CHUNK
    assert int(git(repo, "cat-file", "-s", f"{work}:core")) == 30 * CHUNK - 5 + len(MARK)


def test_removal_does_not_depend_on_where_chunks_end():
    chance = random.Random(1)
    for _ in range(500):
        text = bytes(chance.choices(b"ab", k=30))
        cuts = [0, *sorted(chance.choices(range(30), k=6)), 30]
        chunks = [text[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        assert b"".join(without({b"aba": "DEPLOY_TOKEN"}, chunks)) == text.replace(b"aba", MARK.encode())


def test_an_absolute_link_into_the_tree_lands_as_a_relative_one(repo, tmp_path, start):
    tree = start()
    (tmp_path / "alias").symlink_to(tmp_path / "pool")
    aliased = tmp_path / "alias" / tree.path.relative_to(tmp_path / "pool")
    sh(tree.path, f"mkdir d; ln -s $PWD/v1 a; ln -s {aliased}/a d/b; ln -s $PWD d/top; ln -s /bin/sh sh")
    sh(tree.path, f"ln -sf $PWD/d/b README.md; ln -s {repo}/v2 d/seen-at-checkout")
    links = {path: git(repo, "show", f"{REF}:{path}") for path in paths(tree.snapshot())}
    assert links.pop("d/seen-at-checkout") == "../v2"
    assert links == {"README.md": "d/b", "a": "v1", "d/b": "../a", "d/top": "..", "sh": "/bin/sh"}
