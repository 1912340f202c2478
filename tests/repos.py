"""Real git repositories for tests."""

import subprocess


def git(folder, *args):
    done = subprocess.run(["git", *args], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _commit(folder, files, message):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "add", "-A")
    git(folder, "-c", "maintenance.auto=false", "commit", "-qm", message)


def commit(folder, files, message="Change"):
    _commit(folder, files, message)
    return git(folder, "rev-parse", "HEAD")


def make_repo(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "-qb", "main")
    _commit(folder, files, "Start")
    return folder


def hook(folder, name, script, place=".git/hooks"):
    (path := folder / place / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
