"""One night on two subscriptions, on a scaled clock, with nobody there."""

import asyncio
import json
import re
import threading
import time
from collections import Counter

import pytest

from fanfold.store.runs import list_runs
from fanfold.testing import Shell
from tests.detached import coordinator_of
from tests.detached import no_run_outlives_its_test as no_run_outlives_its_test
from tests.repos import git
from tests.running import endings, report, task_file, until

TASKS = {f"t{n}": {"prompt": f"Task {n}", "worker": ("claude", "codex")[n % 2]} for n in range(24)}
JOBS = 8


class Night:
    """The model. Each trouble begins after so many paid turns, so none depends on the machine's speed."""

    def __init__(self):
        self.service = None
        self.paid = Counter()
        self.held = set()
        self.killed = threading.Event()

    async def __call__(self, request):
        task = int(re.search(r"Task (\d+)", request.prompt)[1])
        if request.turn and not self.killed.is_set():
            self.held.add(task)
            await asyncio.Event().wait()
        self.paid[task, "answer" if request.turn else "command"] += 1
        claude, codex = self.service.claude, self.service.codex
        if sum(other % 2 == task % 2 for other, _ in self.paid) == 12:
            (claude, codex)[task % 2].resets_at = time.time() + 10
        match self.paid.total():
            case 12:
                claude.expire()
                codex.expire()
            case 38:
                claude.status = codex.status = 502
        return "Done." if request.turn else Shell(f"echo {task} >> file{task}")


@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_every_task_lands_and_both_logins_last(subscribed, repo, tmp_path, monkeypatch):
    night = Night()
    service = night.service = subscribed(night)
    accounts = service.claude, service.codex
    for account in accounts:
        account.log_in(expires_in=-1)
    env = service.environment | {"CLAUDE_CODE_MAX_RETRIES": "1"}  # Its ten would outlast a scaled outage.
    monkeypatch.setenv("FANFOLD_HOME", env["FANFOLD_HOME"])
    options = {"jobs": JOBS, "retries": 0, "check": "! grep -c . file* /dev/null | grep -v ':[01]$'"}
    notify = f"cat >> {tmp_path / 'notified'}"
    report(
        "run", task_file(tmp_path, TASKS, worker="claude", **options), "--detach", "--notify", notify, env=env
    )

    until(lambda: len(night.held) == JOBS, 120)
    night.killed.set()
    coordinator_of(folder := list_runs()[0][0]).kill()

    until(lambda: service.claude.status, 200)
    # It lasts until an attempt has failed on it.
    until(lambda: any(hold.reason.code == "unavailable" for hold in folder.read().holds), 120)
    for account in accounts:
        account.status = None

    result = report("wait", env=env)
    assert endings(result) == dict.fromkeys(TASKS, "merged")
    assert all(git(repo, "show", f"{result['branch']}:file{n}") == str(n) for n in range(24))
    assert night.paid == {(task, turn): 1 for task in range(24) for turn in ("command", "answer")}
    for account in accounts:
        assert (account.renewals, account.reuses, account.logged_in) == (2, 0, True)
        assert account.limited_calls and not account.billed_calls
    assert json.loads(until((tmp_path / "notified").read_text))["status"] == "done"
