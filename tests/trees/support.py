"""Playing the agent, the user and other processes."""

import os
import subprocess
import sys
import textwrap

from tests.repos import git

REF = "refs/fanfold/run/task"


def sh(folder, script):
    done = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def paths(snapshot):
    return sorted(change.path for change in snapshot.files)


def said(snapshot):
    return "\n".join(snapshot.notices)


def on_disk(folder):
    """Every file but those of the top `.git`, with its bytes."""
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not name.startswith(".git/")}


def users_state(folder):
    """What only `apply` may change."""
    own = [folder / ".git" / name for name in ("index", "HEAD", "config", "refs/stash", "refs/heads/main")]
    return on_disk(folder), [(file.read_bytes(), file.stat().st_ino) for file in own if file.exists()]


def side_commit(repo, script, parent="HEAD"):
    """A commit on `parent`, made away from the user's checkout."""
    folder = repo.parent / "side"
    git(repo, "worktree", "add", "-q", "--detach", str(folder), parent)
    commit = sh(folder, f"{script}\ngit add -A; git commit -qm Side; git rev-parse HEAD").split()[-1]
    git(repo, "worktree", "remove", "--force", str(folder))
    return commit


def spawn(repo, code, **options):
    """Another process, with `project` and `pool` defined. File permissions bind it even under root."""
    opening = (
        "import os, subprocess, sys\n"
        "from pathlib import Path\n"
        "from fanfold.trees.pool import TreePool\n"
        "from fanfold.trees.repository import Repository\n"
        "project = Repository.find(Path.cwd())\n"
        "pool = TreePool(project, Path('../pool'))\n"
    )
    bound = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] if os.getuid() == 0 else []
    argv = [*bound, sys.executable, "-u", "-c", opening + textwrap.dedent(code)]
    return subprocess.Popen(
        argv, cwd=repo, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
    )


def output_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.strip()


def wait_for(path):
    sh(path.parent, f"until [ -e {path.name} ]; do sleep 0.01; done")
