"""The merge queue over real git, with checks that are rules about a tree's files."""

import asyncio
import random

import pytest

from fanfold.core import events as ev
from fanfold.core.state import RunState
from fanfold.executor.check_history import CheckHistory
from fanfold.executor.checks import Checker
from fanfold.executor.commands import CommandResult
from fanfold.fold.batch import Change
from fanfold.fold.queue import Conflict, MergeQueue
from fanfold.trees.repository import Repository
from tests.repos import git


class World(Checker):
    """A tree fails if it holds all the files of a bad combination. `flakes` can fail a good one too."""

    def __init__(self, folder, bad=(), flakes=lambda tree: False):
        self.folder, self.repo, self.bad, self.flakes = folder, Repository.find(folder), bad, flakes
        self.state, self.passed, self.checks, self.published = RunState(), set(), 0, []
        self.state.apply(ev.RunOpened("run", str(folder), {"check": "rules"}, self.repo.head()))
        self.queue = MergeQueue(self.repo, self.state, self.emit, lambda: asyncio.sleep(0))
        super().__init__(CheckHistory())
        self.during_check = lambda: asyncio.sleep(0)

    def emit(self, event):
        self.state.apply(event)
        if isinstance(event, ev.Published) and event.commit:
            self.published.append(event.commit)

    def sound(self, files):
        return not any(combination <= set(files) for combination in self.bad)

    async def tree_of(self, commit):
        return self.repo.tree_of(commit)

    async def run(self, commit, command):
        self.checks += 1
        await self.during_check()
        tree = self.repo.tree_of(commit)
        if not self.sound(self.repo.files_in(commit)):
            return CommandResult("rules", 1, "FAIL: combination")
        if self.flakes(tree):
            return CommandResult("rules", 1, "FAIL: now and then")
        self.passed.add(tree)
        return CommandResult("rules", 0, "")

    def change(self, name, *shared):
        text = self.repo.git.text
        blob = text("hash-object", "-w", "--stdin", stdin=name.encode())
        rows = [text("ls-tree", "HEAD"), *(f"100644 blob {blob}\t{file}" for file in (name, *shared))]
        commit = self.repo.commit(text("mktree", stdin="\n".join(rows).encode()), [self.repo.head()], name)
        self.emit(ev.Spawned(name, name, {}))
        return Change(agent=name, commit=commit, message=name, check=None, checker=self)

    async def land_all(self, names):
        return await asyncio.gather(*map(self.queue.land, [self.change(name) for name in names]))

    @property
    def landed(self):
        return [landing.agent for landing in self.state.landings]


async def test_waiting_changes_share_one_check_and_keep_a_commit_each(repo):
    world, names = World(repo), list("abcdefgh")
    assert await world.land_all(names) == [None] * 8 and world.checks == 1
    assert git(repo, "log", "--reverse", "--format=%s", "main..fanfold/run").split() == names
    assert world.published == [world.state.tip]


@pytest.mark.parametrize("culprit", "bdh")
async def test_a_failing_batch_is_bisected_to_the_one_change_that_breaks_it(repo, culprit):
    world = World(repo, bad=[{"a", culprit}])
    await world.land_all("abcdefgh")
    assert world.landed == [name for name in "abcdefgh" if name != culprit] and world.checks <= 14


async def test_a_check_that_fails_once_turns_nobody_away(repo):
    failures = iter([True])
    world = World(repo, flakes=lambda tree: next(failures, False))
    assert await world.land_all("abcd") == [None] * 4


async def test_a_rebuild_never_rests_on_the_middle_of_a_batch(repo):
    world = World(repo)
    await world.land_all("ab")
    await world.land_all("cde")
    await world.queue.rewind(4)
    assert world.landed == ["a", "b"]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(8, 40))]
)
async def test_whatever_clashes_flakes_or_stops_the_branch_has_always_passed_and_every_change_ends(
    repo, seed
):
    chance, flaked = random.Random(seed), set()
    names = [f"t{number}" for number in range(chance.randint(2, 12))]

    def flakes(tree):
        first, _ = tree not in flaked, flaked.add(tree)
        return first and chance.random() < 0.15

    world = World(
        repo,
        [
            set(chance.sample(names, chance.randint(2, min(3, len(names)))))
            for _ in range(chance.randint(0, 3))
        ],
        flakes,
    )
    shared = {name: chance.sample("xyz", chance.choice([0, 0, 0, 1])) for name in names}
    waiting, tasks = [world.change(name, *shared[name]) for name in names], {}

    async def meanwhile():
        for _ in range(min(chance.randint(1, 5), len(waiting))):
            change = waiting.pop()
            tasks[change.agent] = asyncio.create_task(world.queue.land(change))
        if chance.random() < 0.15:
            chance.choice(list(tasks.values())).cancel()
        await asyncio.sleep(0)

    world.during_check = meanwhile
    while waiting or not all(task.done() for task in tasks.values()):
        await meanwhile()
        await asyncio.wait(tasks.values())

    assert all(world.repo.tree_of(commit) in world.passed for commit in world.published)
    assert len(set(world.landed)) == len(world.landed)
    final = world.repo.files_in("fanfold/run" if world.landed else "main")
    assert world.sound(final) and set(final) & set(names) == set(world.landed)
    for name, task in tasks.items():
        if task.cancelled():
            continue
        refusal = task.result()
        assert (refusal is None) == (name in world.landed)
        if isinstance(refusal, Conflict):
            assert list(refusal.files) == shared[name] and set(refusal.files) <= set(final)
        elif refusal:
            assert any(name in bad and bad - {name} <= set(final) for bad in world.bad)
