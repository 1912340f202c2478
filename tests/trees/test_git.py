import errno
import os
import signal
from unittest.mock import patch

import pytest

from fanfold.core.errors import FanfoldError
from fanfold.trees import checkout, disk
from fanfold.trees.git import Git, GitError, version
from fanfold.trees.repository import Repository
from tests.repos import commit, git, make_repo
from tests.trees.support import REF, output_of, paths, sh, side_commit, spawn, users_state, wait_for


def test_a_failure_has_gits_own_words(repo):
    with pytest.raises(GitError, match="Not a valid object name nonsense"):
        Git(repo).run("cat-file", "-p", "nonsense")


def test_a_full_disk_in_gits_words_has_its_own_code(repo):
    full = Git(repo).with_config({"alias.fill": "!echo 'fatal: No space left on device' >&2; exit 1"})
    for call in (lambda: full.run("fill", ok=(0, 1)), lambda: list(full.stream("fill", stdin=b""))):
        with pytest.raises(GitError) as raised:
            call()
        assert raised.value.code == "disk_full"


@pytest.mark.parametrize(
    ("number", "code"), [(errno.ENOSPC, "disk_full"), (errno.EDQUOT, "disk_full"), (errno.EIO, "tree")]
)
def test_a_system_error_in_a_tree_gets_its_code_from_the_errno(start, number, code):
    tree = start(begin=False)
    with patch.object(disk, "save", side_effect=OSError(number, "")), pytest.raises(FanfoldError) as raised:
        tree.begin([REF], "Work")
    assert raised.value.code == code


def test_the_version_is_the_one_git_prints(repo):
    assert ".".join(map(str, version())) in git(repo, "version")


def test_inherited_variables_do_not_point_git_elsewhere(repo, tmp_path, monkeypatch, start):
    other, head = make_repo(tmp_path / "other", {"x": "x"}), git(repo, "rev-parse", "HEAD")
    before = users_state(other)
    for name, path in {"DIR": ".git", "INDEX_FILE": ".git/index", "WORK_TREE": "."}.items():
        monkeypatch.setenv(f"GIT_{name}", str(other / path))
    monkeypatch.setenv("GIT_LITERAL_PATHSPECS", "1")
    tree = start()
    (tree.path / "new").write_text("new")
    assert paths(tree.snapshot()) == ["new"]
    assert Repository.find(repo).resolve(f"{REF}^") == head
    assert users_state(other) == before


def test_unusual_git_settings_change_no_result_and_run_nothing(repo, home, tmp_path, monkeypatch, start):
    other = side_commit(repo, "echo hi > README.md")
    plain = Repository.find(repo).diff("HEAD", other)
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\nexit 1\n")
    program.chmod(0o755)
    sh(tmp_path, "mkdir hooks")
    for hook in ("reference-transaction", "post-index-change", "post-checkout", "post-merge", "pre-commit"):
        (tmp_path / "hooks" / hook).symlink_to(program)
    (repo / ".git/info/attributes").write_text("* diff=odd\n")
    (repo / "config.txt").touch()  # The index is now due for a refresh.
    with (home / ".gitconfig").open("a") as config:
        config.write(
            f"[diff]\nexternal={program}\nnoprefix=true\nrenames=copies\ncontext=0\n"
            f'[diff "odd"]\ntextconv={program}\n[color]\nui=always\n[log]\nshowSignature=true\n'
            f"[core]\nhooksPath={tmp_path}/hooks\nquotePath=true\neditor={program}\npager={program}\n"
            f"fsmonitor={program}\nsplitIndex=true\nabbrev=4\n[commit]\ngpgSign=true\n[gpg]\nprogram={program}\n"
            "[branch]\nautoSetupMerge=always\n[status]\nshowUntrackedFiles=no\n[merge]\nconflictStyle=diff3\n"
        )
    monkeypatch.setenv("LANGUAGE", "de")
    monkeypatch.setenv("GIT_EXTERNAL_DIFF", str(program))
    before, project, tree = users_state(repo), Repository.find(repo), start()
    sh(tree.path, "echo 안녕 > 한글.txt; git add -A; git commit -qm Mine")
    snapshot = tree.snapshot()
    landed = project.graft(snapshot.commit, other, "Land")
    project.unpublish(project.publish("run", landed.commit))
    assert (paths(snapshot), snapshot.notices, landed.conflicts) == (["한글.txt"], (), ())
    assert project.diff("HEAD", other) == plain
    assert checkout.dirty_files(project) == []
    checkout.commit_dirty(project)
    assert users_state(repo) == before
    checkout.fast_forward(project, landed.commit)
    assert (repo / "한글.txt").read_text() == "안녕\n"
    assert not (tmp_path / "ran").exists()


def test_ctrl_c_does_not_reach_git(repo, tmp_path):
    commit(repo, {".gitattributes": "slow filter=slow\n"})
    wait = f"touch {tmp_path}/waiting; until [ -e {tmp_path}/go ]; do sleep 0.01; done; cat"
    git(repo, "config", "filter.slow.clean", wait)
    git(repo, "config", "filter.slow.required", "true")
    code = f"""
        import signal
        signal.signal(signal.SIGINT, lambda *_: None)
        tree = pool.acquire(); tree.open(project.head()); tree.begin(["{REF}"], "Work")
        (tree.path / "slow").write_text("work")
        print(tree.snapshot().notices)
    """
    process = spawn(repo, code, start_new_session=True)
    wait_for(tmp_path / "waiting")
    os.killpg(process.pid, signal.SIGINT)
    (tmp_path / "go").touch()
    assert output_of(process) == "()"
    assert git(repo, "show", f"{REF}:slow") == "work"
