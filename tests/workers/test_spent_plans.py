"""The real Claude Code and Codex on subscriptions that run out, or whose services are down."""

import asyncio
import json
import time

import pytest

from fanfold.core.events import Held
from fanfold.scheduling import holds
from fanfold.testing import Shell
from fanfold.workers.agent_cli import events as cli_events
from tests.agent_clis import agent_env as agent_env
from tests.repos import git
from tests.running import run
from tests.subscription import subscribed as subscribed
from tests.workers.cli_attempts import enter

pytestmark = [pytest.mark.thorough, pytest.mark.parametrize("name", ["claude", "codex"])]


async def test_a_limit_and_then_billing_past_the_plan_are_waited_out_and_no_step_is_repeated(
    name, repo, subscribed, monkeypatch
):
    steps, held, real = [], [], time.time

    async def script(request):
        step = sum(f"did-{number}" in json.dumps(request.body) for number in range(3))
        if step == 2 and account.resets_at:
            await asyncio.sleep(60)  # A call that the CLI had sent before it could be stopped.
        steps.append(step)
        if step == 0:
            account.resets_at = time.time() + 3_000
        return Shell(f"printf 'did-%s\\n' {step} | tee -a log") if step < 3 else "Done."

    def on_event(event):
        if isinstance(event, Held):
            held.append(event.resets_at == int(account.resets_at) + 1)
        elif getattr(event, "text", "").startswith("Waiting for"):
            ahead = 3_001 * len(held)
            monkeypatch.setattr(time, "time", lambda: real() + ahead)
            account.overage, account.resets_at = True, time.time() + 3_000 if len(held) == 1 else None

    service = subscribed(script)
    account = service[name]
    enter(monkeypatch, service.environment)
    result = await run({"a": "Work"}, worker=name, retries=0, on_event=on_event)
    assert git(repo, "show", f"{result['branch']}:log").split() == ["did-0", "did-1", "did-2"], result
    assert (steps, held, account.limited_calls) == ([0, 1, 2, 3], [True, True], 1)
    assert account.billed_calls <= 2


async def test_an_outage_costs_no_retry(name, repo, subscribed, monkeypatch):
    def on_event(event):
        if isinstance(event, Held):
            service[name].status = None

    monkeypatch.setattr(holds, "FIRST_PROBE_SECONDS", 0.01)
    monkeypatch.setitem(cli_events._TRIES, "unavailable", 1)
    service = subscribed(lambda request: "Done.")
    service[name].status = 502
    enter(monkeypatch, service.environment)
    result = await run({"a": "Work"}, worker=name, read_only=True, retries=0, on_event=on_event)
    assert result["status"] == "done" and any("to answer again" in notice for notice in result["notices"])
