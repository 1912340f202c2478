"""Seeded sequences of revisions, some of them killed, against a model of what the result should hold."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fanfold.testing import Shell
from tests.repos import commit, git
from tests.running import NATIVE, fanfold, report, task_file

CHECK = 'git rev-parse HEAD^{tree} >> "$MARKS/passed"'


def obedient(request):
    return "Done: Work" if request.step else Shell(request.last.rpartition("Message from the user:\n")[2])


def held(repo, ref):
    names = set(git(repo, "ls-tree", "--name-only", ref).split()) - {"README.md", "config.txt"}
    return {name: git(repo, "show", f"{ref}:{name}") for name in names}


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_the_branch_and_the_checkout_hold_what_was_last_asked_for(repo, marks, scripted, seed):
    chance, model = random.Random(seed), scripted(obedient)
    work, dropped, base = dict.fromkeys("abcd", "0"), set(), {}
    tasks = {name: f"echo 0 > {name}" for name in work}
    run = report("run", task_file(marks, tasks, model=NATIVE, check=CHECK))["run"]
    has_applied = False
    for step in map(str, range(1, 9)):
        name, calls = chance.choice(sorted(work)), len(model.requests)
        verb = chance.choice(["send", "drop", "retry", "add", "hand back", "apply" if step > "4" else "base"])
        if verb == "apply":
            if work.keys() - dropped or has_applied:
                has_applied = bool(fanfold("apply"))
                assert held(repo, "main") == base | {key: work[key] for key in work.keys() - dropped}
            continue
        if verb == "drop" and name in dropped:
            continue
        if verb == "send":
            command, work[name] = ["send", name, f"echo {step} > {name}"], step
        elif verb == "retry":
            command, work[name] = ["resume", "--retry", name], "0"
        elif verb == "add":
            name = f"n{step}"
            command, work[name] = ["add", "-t", f"echo 0 > {name}", "--as", name], "0"
        elif verb == "hand back":
            git(repo, "switch", "-qC", "mine", f"refs/fanfold/{run}/{name}")
            commit(repo, {name: f"{step}\n"})
            git(repo, "switch", "-q", "main")
            command, work[name] = ["add", "--branch", "mine", "--as", name], step
        elif verb == "base":
            commit(repo, {f"m{step}": ""})
            command, base[f"m{step}"] = ["resume", "--base", "main"], ""
        else:
            command = ["drop", name]
        dropped = dropped | {name} if verb == "drop" else dropped if verb == "base" else dropped - {name}
        if point := chance.choice([None, "first-check", "before-swap", "first-move"]):
            dying = [sys.executable, Path(__file__).with_name("dying.py"), point, *command]
            ended = subprocess.run(dying, capture_output=True, check=False)
            assert ended.returncode in (0, -signal.SIGKILL), ended.stderr
        result = report(*(["resume"] if point else command))
        wanted = {key: work[key] for key in work.keys() - dropped}
        assert len(model.requests) - calls == 2 * (verb in ("send", "retry", "add"))
        if wanted:
            assert held(repo, result["branch"]) == base | wanted
            assert git(repo, "rev-parse", f"{result['branch']}^{{tree}}") in (marks / "passed").read_text()
