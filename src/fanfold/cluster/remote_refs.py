"""Reference counting for the coordinator's refs on the exchange, where every ref makes pushes slower."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from fanfold.trees.exchange import Exchange

SPARE = 16
"""This many unused refs are kept, so that the next push has few objects to send."""


class RemoteRefs:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._names: dict[str, str] = {}
        """The ref that holds each commit."""
        self._users: Counter[str] = Counter()
        self._spare: dict[str, None] = {}
        self._obsolete: list[str] = []
        self._pushing = asyncio.Lock()

    @contextmanager
    def lease(self) -> Iterator["RefLease"]:
        lease = RefLease(self)
        try:
            yield lease
        finally:
            for commit in lease.commits:
                self._users[commit] -= 1
                if not self._users[commit]:
                    del self._users[commit]
                    self._spare[commit] = None

    async def _offer(self, commits: set[str]) -> None:
        """One push at a time, so that a ref is never deleted after it has been put back."""
        if commits <= self._names.keys():
            return
        async with self._pushing:
            if commits <= self._names.keys():
                return
            for commit in list(islice(self._spare, max(len(self._spare) - SPARE, 0))):
                del self._spare[commit]
                self._obsolete += filter(None, [self._names.pop(commit, None)])
            new = {commit: f"in/{commit}" for commit in self._users if commit not in self._names}
            obsolete, self._obsolete = self._obsolete, []
            await self._exchange.push(
                dict.fromkeys(obsolete) | {name: commit for commit, name in new.items()}
            )
            self._names |= new


class RefLease:
    """The commits that nodes must be able to fetch for one agent or check."""

    def __init__(self, refs: RemoteRefs) -> None:
        self._refs = refs
        self.commits: set[str] = set()

    async def offer(self, *commits: str | None) -> None:
        await self._refs._offer({self._use(commit) for commit in commits if commit})

    def adopt(self, refs: Mapping[str, str]) -> None:
        """Take over a node's refs, once their contents are recorded here."""
        for name, commit in refs.items():
            if name.startswith("text/") or self._refs._names.setdefault(self._use(commit), name) != name:
                self._refs._obsolete.append(name)

    def _use(self, commit: str) -> str:
        if commit not in self.commits:
            self.commits.add(commit)
            self._refs._users[commit] += 1
            self._refs._spare.pop(commit, None)
        return commit
