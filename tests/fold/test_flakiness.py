"""Flaky or guilty: the real queue and checker, with checks that are seeded rules about a tree's files."""

import asyncio
import random

import pytest

from fanfold.executor.check_history import CheckHistory
from fanfold.executor.checks import Checker, Reference
from fanfold.executor.commands import TIMED_OUT, CommandResult
from fanfold.fold.bisection import bisect


class Rules(Checker):
    """A commit is the names of its changes, and `failure` gives the test that fails on them, if any."""

    def __init__(self, failure, names=""):
        super().__init__(CheckHistory())
        self.failure, self.names, self.runs, self.at_once = failure, names, [], 0

    async def tree_of(self, commit):
        return commit

    async def run(self, commit, command):
        self.at_once += 1
        await asyncio.sleep(0)
        failing = self.failure(commit)
        await asyncio.sleep(0)
        self.at_once -= 1
        self.runs.append((commit, failing))
        return CommandResult(command, int(bool(failing)), f"FAILED {failing}")

    def judge(self, commit, **options):
        return Checker.check(self, commit, ["test"], against=Reference("-", {"test": None}), **options)


class Stacked:
    def __init__(self, rules, guess=None):
        self.rules, self.guess = rules, guess

    async def check(self, count, **options):
        return await self.rules.judge(self.rules.names[:count], **options)

    async def check_alone(self, index, seen):
        return await self.rules.judge(self.rules.names[index])

    check_on_tip = check_alone

    def likeliest(self, seen, among):
        return self.guess if self.guess in among else None


async def test_a_failure_that_was_seen_lands_only_if_it_recurs_elsewhere_or_three_passes_follow():
    seen = lucky = blamed_wrongly = 0
    for seed in range(400):
        chance = random.Random(seed)
        names = "".join(chance.sample("abcdefgx", 8))[: chance.randint(1, 8)]
        rules = Rules(lambda tree, chance=chance: "x" in tree and chance.random() < 0.5 and "test_x", names)
        found = await bisect(Stacked(rules, chance.randrange(16)), len(names))
        sound = names[: found.sound]
        if any(failing for _, failing in rules.runs):
            seen += 1
            blamed_wrongly += bool(found.fault) and names[found.culprit] != "x"
            if "x" in sound:
                lucky += 1
                assert [failing for tree, failing in rules.runs if tree == sound][-3:] == [False] * 3
            assert found.fault or sound == names
    assert seen > 80 and lucky < seen / 5 and blamed_wrongly < seen / 6


@pytest.mark.parametrize("size", [2, 5, 16])
async def test_a_fault_that_always_shows_is_pinned_on_its_change(size):
    names = "abcdefghijklmnop"[:size]
    for index, culprit in enumerate(names):
        for cause in ({culprit}, {"a", culprit}):
            rules = Rules(lambda tree, cause=cause: cause <= set(tree) and "test_x", names)
            found = await bisect(Stacked(rules), size)
            assert (found.sound, found.culprit, found.unexplained) == (index, index, False) and found.fault
            assert found.alone == (len(cause) == 1)
            for guess in range(size):
                assert (await bisect(Stacked(Rules(rules.failure, names), guess), size)).culprit == index


async def test_a_change_that_hangs_the_check_is_found_with_one_more_timeout():
    class Hangs(Rules):
        async def run(self, commit, command):
            ran = await super().run(commit, command)
            return CommandResult(command, TIMED_OUT, "stopped") if ran.exit_code else ran

    rules = Hangs(lambda tree: "a" in tree and "hang", "bacdefghijklmnop")
    assert (await bisect(Stacked(rules), 16)).culprit == 1
    assert sum(bool(failing) for _, failing in rules.runs) == 2


async def test_a_test_that_is_flaky_on_the_tip_excuses_itself_and_no_other():
    chance = random.Random(1)

    def failure(tree):
        if tree == "guilty" and chance.random() < 0.7:
            return "test_other"
        return (tree == "breaks it" or chance.random() < 0.4) and "test_flaky"

    rules = Rules(failure)
    blamed = [await rules.judge(f"innocent {number}") for number in range(30)]
    assert not any(blamed[5:])  # Until the tip is seen to fail, two failures look like guilt.
    assert len(rules.history.flaky["test"]) == 1
    assert await rules.judge("breaks it") and "test_other" in (await rules.judge("guilty")).output


async def test_checks_that_clash_take_turns_from_then_on():
    rules = Rules(lambda tree: rules.at_once > 1 and "test_port")
    assert not any(await asyncio.gather(*map(rules.judge, "abcd"))) and rules.history.takes_turns
    rules.runs.clear()
    assert not any(await asyncio.gather(*map(rules.judge, "efgh")))
    assert rules.runs == [(name, False) for name in "efgh"]


async def test_a_guilty_change_beside_others_does_not_make_checks_take_turns():
    rules = Rules(lambda tree: tree == "x" and "test_x")
    assert [bool(failed) for failed in await asyncio.gather(*map(rules.judge, "axb"))] == [False, True, False]
    assert not rules.history.takes_turns
