"""The real CLIs on subscription logins that expire, with their default settings."""

import asyncio

import pytest

from fanfold.testing import Shell
from tests.repos import git
from tests.running import endings, report, task_file

CLIS = ["claude", "codex"]


def writes_its_file(request):
    return "Done." if request.turn else Shell(f"env > {request.prompt}")


def tasks(folder, worker, count=1, **options):
    return task_file(folder, {f"t{n}": f"file{n}" for n in range(count)}, worker=worker, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("worker", CLIS)
def test_eight_agents_renew_once_at_the_start_and_once_in_mid_run(worker, subscribed, repo, tmp_path):
    asked = set()

    async def script(request):
        if not request.turn:
            asked.add(request.prompt)
            while len(asked) < 8:
                await asyncio.sleep(0.02)
            if account.renewals == 1:
                account.expire()
        return writes_its_file(request)

    service = subscribed(script)
    (account := service[worker]).log_in(expires_in=60)
    result = report("run", tasks(tmp_path, worker, 8, retries=0), env=service.environment)
    assert set(endings(result).values()) == {"merged"}
    assert (account.renewals, account.reuses, account.logged_in) == (2, 0, True)
    assert len(service.model.requests) == 16  # No turn was paid for twice.
    assert "sk-ant-oat" not in git(repo, "show", result["branch"])
