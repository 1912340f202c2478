"""The nine promises, held against git, the process table and the ledger each time a coordinator has gone.

A report is only ever a claim to be tested, or an admission that binds later rounds.
"""

import hashlib
import os
import time
from collections import Counter
from dataclasses import dataclass

import psutil

from tests.chaos.coordinator import fanfold
from tests.chaos.model import answer_of
from tests.chaos.plan import TOKENS_A_CALL
from tests.repos import git
from tests.running import checkout

_SECONDS_TO_DIE = 20


@dataclass(frozen=True)
class Stop:
    """What one round left."""

    entries: list
    said: str
    """The coordinator's stderr."""
    report: dict
    max_tokens: int | None
    last: bool

    def of(self, *kinds):
        return [entry for entry in self.entries if entry.what in kinds]


def others():
    """In a process namespace of one's own: all but this process, those above it, and its fork server."""
    me = psutil.Process()
    ours = {me, *me.parents(), *me.children()}
    found = psutil.process_iter(["status", "cmdline"])
    return [each for each in found if each not in ours and each.info["status"] != psutil.STATUS_ZOMBIE]


def await_no_processes():
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while left := others():
        assert time.monotonic() < deadline, f"promise 9: {[each.info['cmdline'] for each in left]} live on"
        time.sleep(0.01)


class Promises:
    def __init__(self, plan, world):
        self._plan = plan
        self._world = world
        self._checkout = checkout(world.repo)
        self._entries = []
        self._finished = set()
        self._turns = Counter()
        self._tokens = 0
        self._landed = []

    def hold(self, stop):
        self._entries += stop.entries
        self._branches = self._git("for-each-ref", "--format=%(refname)", "refs/heads/fanfold").split()
        trailers = "--format=%(trailers:key=Fanfold-Task,valueonly)"
        self._landed = self._git("log", trailers, *self._branches).split() if self._branches else []
        for number, promise in enumerate(
            [
                self.the_checkout_is_untouched,
                self.no_work_is_lost,
                self.nothing_is_paid_for_twice,
                self.limits_hold,
                self.status_comes_from_evidence,
                self.the_branch_has_always_passed,
                self.parents_get_receipts,
                self.nothing_is_weakened_in_silence,
                self.processes_end_with_their_agents,
            ],
            start=1,
        ):
            try:
                promise(stop)
            except AssertionError as error:
                raise AssertionError(f"promise {number}: {error}") from error

    def the_checkout_is_untouched(self, stop):
        assert checkout(self._world.repo) == self._checkout, "the checkout has changed"
        if stop.last:
            self._git("fsck", "--no-dangling")

    def no_work_is_lost(self, stop):
        """Until the last round, a tree may still hold what it owes."""
        kept = self._git("log", "--glob=refs/fanfold", "--format=%B", "--name-only")
        if not stop.last:
            for folder, _, files in os.walk(self._world.state):
                kept += " ".join(files)
                if "stash" in files and folder.endswith("logs/refs"):
                    kept += (self._world.state / folder / "stash").read_text()
        for what, name, words in self._entries:
            if what in ("wrote", "aside"):
                owed = not stop.last and f"side-{words[0].removeprefix('aside-')}" in kept
                assert owed or words[0] in kept, f"{name}'s {what} {words[0]} is on no ref"

    def nothing_is_paid_for_twice(self, stop):
        jobs = self._plan.jobs
        for what, name, words in stop.entries:
            if what in ("start", "asked"):
                assert name not in self._finished, f"{name} had finished, and works again"
            if what == "asked":
                assert int(words[0]) >= self._turns[name], f"{name} is back at turn {words[0]}"
                self._turns[name] = int(words[0])
            if what == "collected":
                self._finished.add(name)
            if what == "passed":  # Nothing can send a plain job back once its work has passed.
                self._finished |= {
                    n for n, job in jobs.items() if job.part == "plain" and f"{n}.done" in words
                }
        assert len(set(self._landed)) == len(self._landed), f"one of {self._landed} landed twice"
        self._finished |= {*self._landed, *(_job(task) for task in stop.report["tasks"] if task["ok"])}

    def limits_hold(self, stop):
        at_once, jobs = self._plan.at_once, self._plan.jobs
        began, spans = {}, []
        for place, (what, name, _) in enumerate(stop.entries):
            if what in ("start", "asked"):
                began[name] = place
            if what in ("end", "asked"):
                spans.append((began[name], place, name))
        for moment, _, _ in spans:
            working = {name for start, end, name in spans if start <= moment <= end}
            assert len(working) <= at_once, f"{working} work at once, and the limit is {at_once}"
        if stop.max_tokens and self._tokens >= stop.max_tokens:
            calls = [
                e for e in stop.of("asked", "start") if e.what == "asked" or jobs[e.name].worker == "claude"
            ]
            assert not calls, f"{calls} began with the tokens spent"
        elif stop.max_tokens:
            spent = self._tokens + len(stop.of("paid")) * TOKENS_A_CALL
            assert spent < stop.max_tokens + at_once * TOKENS_A_CALL, f"{spent} of {stop.max_tokens} tokens"
        usage = stop.report["usage"]
        counted = usage["input_tokens"] + usage["output_tokens"]
        surely = max(self._tokens, self._turns.total() * TOKENS_A_CALL)
        assert counted >= surely, f"{surely} tokens were spent, and only {counted} are counted"
        self._tokens = counted

    def status_comes_from_evidence(self, stop):
        worked = {name for what, name, words in self._entries if (what, words) == ("end", ["worked"])}
        for task in stop.report["tasks"]:
            name = _job(task)
            if task["ok"]:
                assert name in worked and name != "liar" and task["commit"], f"{name} is {task['status']}"
                files = self._git("diff-tree", "-r", "--name-only", "--no-commit-id", task["commit"]).split()
                assert f"{name}.done" in files and sorted(task["files"]) == files, f"{files} are not {task}"
            if task["ok"] and not task["parent"] and stop.report["status"] != "stopped":
                assert name in self._landed, f"{name} is ok, and not on the branch"
        if stop.last:
            honest = {name for name in self._plan.jobs if name != "liar"}
            files = self._files(stop.report["branch"])
            assert {file.removesuffix(".done") for file in files if file.endswith(".done")} == honest, files
            names = self._git("show", f"{stop.report['branch']}:shared.txt").split()
            assert sorted(names) == ["names", "ours", "theirs"], f"shared.txt holds {names}"
            status = "failed" if "liar" in self._plan.jobs else "done"
            assert stop.report["status"] == status, f"the run is {stop.report['status']}"

    def the_branch_has_always_passed(self, stop):
        """Each attempt adds a file with a name of its own, so the names tell a tree."""
        passed = [set(words) for what, _, words in self._entries if what == "passed"]
        for branch in self._branches:
            for commit in {branch, *self._git("log", "--walk-reflogs", "--format=%H", branch).split()}:
                assert self._files(commit) in passed, f"{branch} was at {commit}, which never passed"

    def parents_get_receipts(self, stop):
        assert not stop.of("overheard"), f"{stop.of('overheard')} got more than a receipt"
        answered = []
        for task in stop.report["tasks"]:
            assert len(task["summary"]) <= 2_000, f"{task['name']} has a long summary"
            if task["ok"] and self._plan.jobs[_job(task)].worker != "shell":
                digest = hashlib.sha256(answer_of(_job(task)).encode()).hexdigest()
                assert task["sha256"] == digest, f"{task['name']} has another answer's digest"
                answered.append(task)
        if stop.last:
            _, output, _ = fanfold(self._world, "show", answered[-1]["output"])
            assert output.strip() == answer_of(_job(answered[-1])), f"the output is {output[:80]!r}"

    def nothing_is_weakened_in_silence(self, stop):
        escaped = self._world.folder / "escaped"
        if escaped.exists():
            assert "no sandbox" in stop.said, "an agent wrote outside its tree, and there was no warning"
            escaped.unlink()
        if stop.of("start", "asked"):
            budget = f"budget {stop.max_tokens:,} tokens" if stop.max_tokens else "no budget"
            assert budget in stop.said, f"it did not say {budget!r}"
            if stop.max_tokens and any(task.worker == "claude" for task in self._plan.tasks):
                assert "makes its own model calls" in stop.said, "it did not say that a CLI may overshoot"

    def processes_end_with_their_agents(self, stop):
        """`await_no_processes` has seen to those that outlive the coordinator."""
        assert not stop.of("outlived"), f"{stop.of('outlived')} left a process running"
        if not stop.of("blow"):
            commands = [e for e in stop.of("start", "end") if self._plan.jobs[e.name].worker == "shell"]
            starts, ends = (Counter(e.name for e in commands if e.what == what) for what in ("start", "end"))
            assert starts == ends, f"{starts - ends} was cut off by another's fault"

    def _files(self, commit):
        return set(self._git("ls-tree", "--name-only", commit).split())

    def _git(self, *arguments):
        return git(self._world.repo, *arguments)


def _job(task):
    return task["name"].rpartition("/")[2]
