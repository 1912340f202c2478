"""Signing a run's commits as the user's config says. Each is signed once, since a key may need a touch."""

import os
import re
from contextlib import suppress
from subprocess import PIPE, TimeoutExpired

import psutil

from fanfold.core.errors import FanfoldError
from fanfold.core.refs import Refs
from fanfold.core.text import ending, inert
from fanfold.trees.repository import Repository, is_true

SECONDS = 120


class Signer:
    """A ref holds each commit's signed copy. Its methods block."""

    def __init__(self, repo: Repository, run: str, base: str) -> None:
        self._repo, self._base = repo, base
        self._prefix = Refs(run).private("signed/")

    @property
    def is_on(self) -> bool:
        return is_true(self._repo.users_setting("commit.gpgsign"))

    def copy_of(self, commit: str) -> str:
        """Its signed copy, or `commit` itself if it has none."""
        return self._repo.resolve(self._prefix + commit) or commit

    def signed(self, commit: str, *, onto: str | None = None) -> str:
        """`commit` with its history since the base signed, but for what `onto` holds."""
        repo = self._repo
        if not self.is_on:
            return commit
        copies = {ref.removeprefix(self._prefix): copy for ref, copy in repo.refs(self._prefix).items()}
        since = [self._base, *copies.values(), *filter(None, [onto])]
        stdin = "".join(f"^{each}\n" for each in since).encode()
        text = repo.git.text(
            "rev-list", "--reverse", "--topo-order", "--parents", "--stdin", commit, "--", stdin=stdin
        )
        rows = [row.split() for row in text.splitlines() if row.split()[0] not in copies]
        first_parents = repo.git.text("rev-list", "--first-parent", "--stdin", commit, "--", stdin=stdin)
        ours = set(first_parents.split())
        for own, *parents in rows:
            if own not in ours and copies.keys().isdisjoint(parents):
                continue  # A merged branch's commits are their authors' to sign.
            copies[own] = self._sign(own, [copies.get(parent, parent) for parent in parents])
            repo.pin({self._prefix + own: copies[own]})
        return copies.get(commit, commit)

    def _sign(self, commit: str, parents: list[str]) -> str:
        """Unlike fanfold's other git commands, this one keeps the terminal, to ask for a passphrase."""
        repo = self._repo
        header, _, message = repo.git.run("cat-file", "commit", commit).stdout.partition(b"\n\n")
        author = re.search(r"^author (.*) <(.*)> (.*)$", os.fsdecode(header), re.MULTILINE)
        assert author
        git = repo.git.with_env(
            GIT_AUTHOR_NAME=author[1], GIT_AUTHOR_EMAIL=author[2], GIT_AUTHOR_DATE=author[3]
        )
        argv = ["git", "commit-tree", "-S", repo.tree_of(commit), *(f"-p{parent}" for parent in parents)]
        with psutil.Popen(
            argv, cwd=repo.root, env=git.environment(), stdin=PIPE, stdout=PIPE, stderr=PIPE
        ) as process:
            try:
                output, errors = process.communicate(message, timeout=SECONDS)
            except TimeoutExpired:
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                raise _failure(f"the key gave no signature within {SECONDS} s") from None
        if process.returncode:
            raise _failure(ending(inert(errors.decode(errors="replace")), 1_000))
        return os.fsdecode(output).strip()


def _failure(why: str) -> FanfoldError:
    return FanfoldError(
        "signing_failed", f"Your git config asks for signed commits, and signing failed: {why}"
    )
