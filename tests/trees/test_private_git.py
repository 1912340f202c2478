import shutil
import subprocess

from tests.repos import commit, git
from tests.running import require
from tests.trees.support import sh

CREDENTIALS = [
    ("remote.a.url", "https://me:HUSH@example.test/a.git"),
    ("remote.b.url", "https://HUSH@example.test/b.git"),
    ("remote.c.url", "https://example.test/c.git?private_token=HUSH"),
    ("remote.d.url", "ssh://git:HUSH@example.test/d.git"),
    ("remote.e.url", "https://me:HUSH/@HUSH@example.test/e.git"),
    ("remote.a.pushurl", "https://me:HUSH@example.test/a.git"),
    ("remote.a.proxy", "me:HUSH@example.test:3128"),
    ("branch.main.remote", "https://me:HUSH@example.test/a.git"),
    ("submodule.lib.url", "https://me:HUSH@example.test/lib.git"),
    ("http.https://example.test/.extraheader", "AUTHORIZATION: basic HUSH"),
    ("credential.helper", "!echo HUSH"),
    ("url.https://x:HUSH@example.test/.insteadOf", "https://example.test/"),
    ("lfs.https://x:HUSH@example.test/lfs.access", "basic"),
    ("lfs.url", "https://x:HUSH@example.test/lfs"),
    ("github.oauth-token", "HUSH"),
    ("sendemail.smtpPass", "HUSH"),
    ("tool.apiKey", "HUSH"),
    ("core.sshCommand", "sshpass -p HUSH ssh"),
    ("alias.ping", "!curl -H 'Authorization: token HUSH' example.test"),
    ("tool.other", "HUSH-from-the-environment"),
]


def private_text(tree):
    return b"".join(file.read_bytes() for file in (tree.path / ".git").rglob("*") if file.is_file())


def test_no_credential_in_the_config_reaches_an_agent(repo, tmp_path, start, monkeypatch):
    monkeypatch.setenv("TOOL_TOKEN", "HUSH-from-the-environment")
    for key, value in CREDENTIALS:
        git(repo, "config", "--add", key, value)
    (tmp_path / "more").write_text("[tool]\npassword = HUSH\nlevel = 3\n")
    git(repo, "config", "include.path", str(tmp_path / "more"))
    tree = start()
    assert b"HUSH" not in private_text(tree)
    seen = git(
        tmp_path, "config", "--file", str(tree.path / ".git/config"), "--includes", "--list"
    ).splitlines()
    assert "HUSH" not in "".join(seen)
    assert {"remote.a.url=https://example.test/a.git", "tool.level=3", "core.bare=false"} <= set(seen)
    assert "remote.d.url=ssh://git@example.test/d.git" in seen


def test_tools_find_the_checkouts_remotes_upstream_and_settings_but_cannot_push(repo, tmp_path, start):
    sh(repo, "git tag -am v1 v1; git clone -q . ../clone")
    clone = tmp_path / "clone"
    commit(clone, {"a": "a"})
    sh(
        clone,
        "git config --add my.list 'a # \"b\"'; git config --add my.list c; git remote add hub git@h:o/r",
    )
    asked = """git remote get-url origin; git remote get-url hub; git symbolic-ref refs/remotes/origin/HEAD
        git rev-parse --abbrev-ref @{u}; git describe; git config --get-all my.list"""
    tree = start(clone)
    assert sh(tree.path, asked) == sh(clone, asked)
    push = subprocess.run(["git", "push", "origin", "HEAD:refs/heads/x"], cwd=tree.path, capture_output=True)
    assert push.returncode and not git(repo, "branch", "--list", "x")
    assert tree.snapshot().notices == ()


def test_the_private_git_names_neither_the_tree_nor_the_checkout(repo, tmp_path, home, start):
    (home / ".gitconfig").write_text(f"[core]\nhooksPath = {tmp_path}/hooks\n")
    tree = start()
    assert bytes(tree.path) not in private_text(tree) and bytes(repo) not in private_text(tree)
    assert sh(tree.path, "git rev-parse --git-path hooks") == ".git/hooks"


def test_a_moved_repository_is_found_again(repo, tmp_path, start):
    (first := start(begin=False)).release()
    moved = repo.rename(tmp_path / "moved")
    tree = start(moved)
    assert tree.path == first.path
    assert sh(tree.path, "git show HEAD:README.md") == "hello"


def test_the_object_stores_are_all_that_git_needs_of_the_checkout(repo, tmp_path, start):
    require("git-lfs")
    sh(tmp_path, "git clone -q repo lib; git clone -qs repo top")
    top = tmp_path / "top"
    (top / ".git/objects/info/alternates").write_text("../../../repo/.git/objects\n")
    sh(top, "git -c protocol.file.allow=always submodule -q add ../lib; git lfs install --local")
    commit(top, {".gitattributes": "*.bin filter=lfs -text\n", "a.bin": "large\n"})
    tree = start(top)
    stores = tree.object_stores()
    assert stores.pop(repo / ".git/objects") == repo / ".git/objects"
    for link in list(tree.path.parent.glob("**/origin")):
        if link.is_symlink():
            link.unlink()
    for alias, folder in stores.items():  # As a sandbox would mount them.
        shutil.copytree(folder, alias, ignore=shutil.ignore_patterns("alternates"))
    shutil.rmtree(top)
    asked = (
        "rm a.bin; git checkout -q a.bin; cat a.bin; git show HEAD^:README.md; git -C lib show @:README.md"
    )
    assert sh(tree.path, asked).split() == ["large", "hello", "hello"]
