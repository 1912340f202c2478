"""The merge queue over real git, with checks that are rules about a tree's files."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext, suppress

import pytest

from fanfold.core import events as ev
from fanfold.core.state import RunState
from fanfold.executor.check_history import CheckHistory
from fanfold.executor.checks import Checker
from fanfold.executor.commands import CommandResult
from fanfold.fold.batch import Change
from fanfold.fold.queue import MergeQueue
from fanfold.fold.refusals import Conflict
from fanfold.trees.repository import Repository
from tests.repos import git


class World(Checker):
    """A tree fails if it holds all the files of a bad combination. `flakes` can fail a good one too."""

    def __init__(self, folder, bad=(), flakes=lambda tree: False):
        self.folder, self.repo, self.bad, self.flakes = folder, Repository.find(folder), bad, flakes
        self.state, self.passed, self.checks, self.published = RunState(), set(), 0, []
        self.state.apply(ev.RunOpened("run", str(folder), {"check": "rules"}, self.repo.head()))
        self.queue = self.new_queue()
        super().__init__(CheckHistory())
        self.failure = "FAIL: combination"
        self.during_check = lambda: asyncio.sleep(0)

    def new_queue(self):
        return MergeQueue(
            self.repo, self.state, self.emit, lambda: asyncio.sleep(0), lambda _: nullcontext(self)
        )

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
            return CommandResult("rules", 1, self.failure)
        if self.flakes(tree):
            return CommandResult("rules", 1, "FAIL: now and then")
        self.passed.add(tree)
        return CommandResult("rules", 0, "")

    def change(self, name, *shared, **keys):
        """One on the tip, which adds a file of its name and writes its name in the `shared` files."""
        start, blob = self.state.tip, self.repo.write_blob(name.encode())
        tree = self.repo.write_tree([f"100644 {blob}\t{file}" for file in (name, *shared)], start)
        self.emit(ev.Spawned(name, name, {}))
        commit, paths = self.repo.commit(tree, [start], name), frozenset([name, *shared])
        return Change(agent=name, start=start, commit=commit, message=name, paths=paths, **keys)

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


async def test_a_failure_that_names_a_file_finds_its_culprit_with_no_bisection(repo):
    world, names = World(repo, bad=[{"t19.py"}]), [f"t{number}.py" for number in range(32)]
    world.failure = "t19.py:1: error: no"
    world.history.passes["rules"] = 10
    refusals = await world.land_all(names)
    assert refusals[19].alone and len(world.landed) == 31
    assert world.checks <= 2 + 4  # The batch, the culprit, and the rest in batches that grow again.


async def test_where_work_often_fails_each_change_is_checked_by_itself(repo):
    names = [f"t{number}" for number in range(24)]
    world = World(repo, bad=[{name} for name in names[::2]])
    await world.land_all(names)
    assert sorted(world.landed) == sorted(names[1::2]) and world.checks < 2.2 * len(names)


async def test_a_check_that_fails_once_turns_nobody_away(repo):
    failures = iter([True])
    world = World(repo, flakes=lambda tree: next(failures, False))
    assert await world.land_all("abcd") == [None] * 4


async def test_a_rebuild_never_rests_on_the_middle_of_a_batch(repo):
    world = World(repo)
    await world.land_all("ab")
    await world.land_all("cde")
    await world.queue.staging.rewind(4)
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


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(6, 30))]
)
async def test_on_random_arrivals_failures_and_kills_every_repairable_change_lands_once(repo, seed):
    chance = random.Random(seed)
    names = [f"t{number}" for number in range(chance.randint(3, 9))]
    world = World(repo, [{f"bug-{name}"} for name in names] + [{"new-caller", "rename"}])
    shared = {name: chance.sample("xy", chance.choice([0, 1, 1, 2])) for name in names}
    faults = {name: chance.choice([[], [], [f"bug-{name}"], ["new-caller"], ["rename"]]) for name in names}
    changes = {name: world.change(name, *shared[name], *faults[name], repair_seconds=600) for name in names}
    gives_up, repairs = chance.choice([*names, None]), Counter()

    async def pause():
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0.002)

    async def author(name):
        with world.queue.expecting(name):
            await pause()
            while name not in world.landed and await world.queue.land(changes[name]):
                await pause()
                if name == gives_up:
                    return
                repairs[name] += 1
                changes[name] = world.change(name, *shared[name], repair_seconds=600)

    for kills_left in reversed(range(chance.randint(1, 3))):
        authors = asyncio.gather(*map(author, names), return_exceptions=bool(kills_left))
        checks = iter(range(chance.randint(0, 4), -1, -1))

        async def during_check(authors=authors, checks=checks, kills_left=kills_left):
            if kills_left and not next(checks, 0):
                authors.cancel()
            await pause()

        world.during_check = during_check
        with suppress(asyncio.CancelledError):
            await authors
        world.queue = world.new_queue()
    assert len(set(world.landed)) == len(world.landed) and {*world.landed, gives_up} >= set(names)
    assert all(world.repo.tree_of(commit) in world.passed for commit in world.published)
    assert max(repairs.values(), default=0) <= 5
