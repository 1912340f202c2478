"""The refs that a coordinator keeps on the exchange. Each push there costs more for every ref that it has."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from fanfold.trees.exchange import Exchange

SPARE = 16
"""The latest that nobody needs stay, so that the next push has little to add."""


class Shelf:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._names: dict[str, str] = {}
        """A ref that holds each commit."""
        self._users: Counter[str] = Counter()
        self._spare: dict[str, None] = {}
        self._doomed: list[str] = []
        self._pushing = asyncio.Lock()

    @contextmanager
    def loan(self) -> Iterator["Loan"]:
        loan = Loan(self)
        try:
            yield loan
        finally:
            for commit in loan.commits:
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
                self._doomed += filter(None, [self._names.pop(commit, None)])
            new = {commit: f"in/{commit}" for commit in self._users if commit not in self._names}
            doomed, self._doomed = self._doomed, []
            await self._exchange.push(dict.fromkeys(doomed) | {name: commit for commit, name in new.items()})
            self._names |= new


class Loan:
    """What one agent or check needs the nodes to be able to fetch."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self.commits: set[str] = set()

    async def offer(self, *commits: str | None) -> None:
        await self._shelf._offer({self._use(commit) for commit in commits if commit})

    def adopt(self, refs: Mapping[str, str]) -> None:
        """A node's refs, once all that they hold is recorded here."""
        for name, commit in refs.items():
            if name.startswith("text/") or self._shelf._names.setdefault(self._use(commit), name) != name:
                self._shelf._doomed.append(name)

    def _use(self, commit: str) -> str:
        if commit not in self.commits:
            self.commits.add(commit)
            self._shelf._users[commit] += 1
            self._shelf._spare.pop(commit, None)
        return commit
