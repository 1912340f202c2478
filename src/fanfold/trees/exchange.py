"""The git remote through which a cluster's code and outputs move.

Under a run's prefix, `in/` holds commits for nodes, `work/` what agents wrote, and `text/` whatever else is
too large for a message, as the message of a commit.
"""

import asyncio
import os
import re
import secrets
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, product
from urllib.parse import urlsplit

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import UsageError
from fanfold.core.refs import Refs
from fanfold.core.text import ending, inert
from fanfold.trees.git import GitError
from fanfold.trees.repository import Repository

WIP = "-wip"
"""Ends the name of an attempt's work so far."""
_GIT_SECONDS = 1_800  # The first push or fetch moves the whole history.
_MOST_AT_ONCE = 200
_OPTIONS = {
    "push": (
        "--quiet",
        "--force",
        "--atomic",
        "--no-verify",
        "--no-follow-tags",
        "--no-signed",
        "--recurse-submodules=no",
    ),
    "fetch": ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-prune"),
    "ls-remote": (),
}


def address_of(repo: Repository, given: str, folder: str) -> str:
    """A remote's name or a relative path means nothing on another machine. Blocks."""
    url = repo.config.get(f"remote.{given}.url", given)
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.password or (parts.username and parts.scheme.startswith("http")):
            raise UsageError(
                "bad_option",
                "The exchange's address holds a login, which would be stored in the cluster's history. "
                "Use SSH or a git credential helper.",
            )
    if re.match(r"[^/]+:", url):
        return url
    path = os.path.realpath(os.path.join(folder, os.path.expanduser(url)))  # noqa: PTH111, PTH118
    if "/" not in url and not os.path.lexists(path):
        raise UsageError(
            "no_exchange", f"--exchange {given} is neither a remote of this repository nor a path."
        )
    return path


class Exchange:
    def __init__(self, repo: Repository, url: str, name: str, patience: float = 60) -> None:
        """`name` is the run's. A failed transfer is tried again for `patience` seconds."""
        self.repo = repo
        self.url = url
        self.prefix = f"refs/fanfold/{name}/"
        self._patience = patience
        self._there: set[str] = set()
        """Commits that have been obtained."""
        self._waiting: defaultdict[str, list[dict[str, None]]] = defaultdict(list)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def reach(self) -> None:
        """Raises `UsageError` unless it can be both read and written."""
        trial = f"{self.prefix}trial-{secrets.token_hex(4)}"
        try:
            await self._git("ls-remote", [trial], 60)
            if await in_thread((self.repo.common_dir / "shallow").exists):  # It must hold the rest already.
                await self._git("push", [f"HEAD:{trial}"])
            await self._git("push", [f":{trial}"], 60)
        except GitError as error:
            raise UsageError("no_exchange", error.message) from None

    async def obtain(self, *commits: str | None) -> None:
        """Commits that the other side has offered."""
        new = [commit for commit in commits if commit and commit not in self._there]
        if missing := [commit for commit in new if not await in_thread(self._has, commit)]:
            await self.fetch(missing)
            await in_thread(
                self.repo.pin, {"refs/seen": missing[0]}
            )  # Or each fetch would start from nothing.
        self._there.update(new)

    async def pack(self, text: str) -> str:
        return await in_thread(lambda: self.repo.commit(self._nothing, [], text))

    async def unpack(self, commit: str) -> str:
        return await in_thread(self.repo.message_of, commit)

    async def push(self, refs: Mapping[str, str | None]) -> None:
        """At one stroke, so that a result is never seen without its work. None deletes a ref."""
        await self._together("push", [f"{commit or ''}:{self.prefix}{name}" for name, commit in refs.items()])

    async def fetch(self, commits: Iterable[str]) -> None:
        """Those that refs there point at. The caller pins what it means to keep."""
        await self._together("fetch", list(commits))

    async def listed(self, *patterns: str) -> dict[str, str]:
        said = await self._patiently("ls-remote", [self.prefix + pattern for pattern in patterns])
        rows = (line.split("\t") for line in said.splitlines())
        return {ref.removeprefix(self.prefix): commit for commit, ref in rows if ref.startswith(self.prefix)}

    async def salvage(self, run: str) -> list[str]:
        """Pin the work that arrived after its attempt was given up, and return those refs."""
        refs = Refs(run)
        held = set((await in_thread(self.repo.refs, refs.prefix)).values())
        late = {name: commit for name, commit in (await self.listed("work/*")).items() if commit not in held}
        await self.fetch(late.values())
        pins = {refs.private(f"attempts/{name.removeprefix('work/')}-late"): late[name] for name in late}
        await in_thread(self.repo.pin, pins)
        return list(pins)

    async def clear(self) -> int:
        await self.push(dict.fromkeys(found := await self.listed("*")))
        return len(found)

    @cached_property
    def _nothing(self) -> str:
        return self.repo.git.text("mktree")

    def _has(self, commit: str) -> bool:
        """With all that it reaches: a fetch that is under way may have stored the commit alone."""
        walk = ("rev-list", "--quiet", "--objects", "--no-walk", commit, "--")
        return not self.repo.git.run(*walk, ok=range(256)).returncode

    async def _together(self, verb: str, specs: Collection[str]) -> None:
        """Whoever's turn it is takes along all that wait."""
        if not specs:
            return
        waiting = self._waiting[verb]
        waiting.append(own := dict.fromkeys(specs))
        try:
            async with self._turns[verb]:
                while own:
                    batch = list(dict.fromkeys(chain(own, *waiting)))[:_MOST_AT_ONCE]
                    try:
                        await self._git(verb, batch)
                    except GitError:  # It may be another's fault.
                        await self._patiently(verb, batch := list(own)[:_MOST_AT_ONCE])
                    for each, spec in product(waiting, batch):
                        each.pop(spec, None)
        finally:
            waiting[:] = [each for each in waiting if each is not own]

    async def _patiently(self, verb: str, specs: list[str]) -> str:
        deadline, wait = time.monotonic() + self._patience, 0.25
        while True:
            try:
                return await self._git(verb, specs)
            except GitError:
                if time.monotonic() + wait > deadline:
                    raise
            await asyncio.sleep(wait)
            wait = min(wait * 2, 5)

    async def _git(self, verb: str, specs: list[str], seconds: float = _GIT_SECONDS) -> str:
        """Not in a thread, since a network can hang and a stop must not wait for it."""
        process = await asyncio.create_subprocess_exec(
            *("git", verb, *_OPTIONS[verb], "--", self.url, *specs),
            cwd=self.repo.root,
            env=self.repo.git.environment(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        try:
            async with asyncio.timeout(seconds):
                said, complaint = await process.communicate()
        except TimeoutError:
            said, complaint = b"", f"no answer in {seconds:g} s".encode()
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)  # So that git removes its lock files.
                await finish(process.wait())
        if process.returncode:
            words = ending(" ".join(inert(complaint.decode(errors="replace")).split()), 1_000)
            raise GitError("exchange", f"git {verb} failed on the exchange {self.url}: {words}")
        return said.decode(errors="replace")
