"""Whole runs in which agents delegate from other processes: over MCP, and by typing `fanfold`."""

import json

import pytest

from fanfold.testing import Call, ScriptedModel, Shell
from tests.repos import git
from tests.running import NATIVE, fanfold, report, run


def relay(request):
    """claude delegates to codex, which delegates to a native agent, which writes and tries to delegate."""
    if request.step:
        return "\n".join(request.results)
    return {
        "messages": Call("mcp__fanfold__Agent", description="middle", prompt="Pass it on.", worker="codex"),
        "responses": Call("Agent", description="bottom", prompt="Write it.", model=NATIVE),
        "chat": [Shell("echo deep > deep.txt"), Call("Agent", prompt="Be the fourth.")],
    }[request.api]


@pytest.mark.thorough
def test_claude_delegates_to_codex_to_native_under_one_limit_and_the_file_lands(repo, agent_env):
    with ScriptedModel(relay) as model:
        env = agent_env(model)
        # Each call is 120 tokens, so only the three together reach the limit.
        limits = ["-j", 1, "--max-depth", 5, "--max-agents", 3, "--max-tokens", 300, "--budget", 5]
        paused = report("run", "-t", "Delegate.", "--worker", "claude", *limits, env=env, code=3)
        assert [request.api for request in model.requests] == ["messages", "responses", "chat"]
        assert paused["reason"]["code"] == "budget" and paused["usage"]["input_tokens"] == 300
        result = report("resume", "--max-tokens", 5_000, env=env)
    top, middle, bottom = result["tasks"]
    assert (top["parent"], middle["parent"], bottom["parent"]) == (None, top["id"], middle["id"])
    assert "only 3 agents" in top["summary"]
    assert result["usage"]["input_tokens"] == 100 * len(model.requests)
    assert git(repo, "show", f"{result['branch']}:deep.txt") == "deep"


PLAN = dict.fromkeys(["whyParallel", "whyNotLocal", "independence", "expectedReceiptShape"], "because")


@pytest.mark.thorough
async def test_an_agent_that_runs_five_copies_of_itself_stays_finite(repo, scripted):
    plan = json.dumps(PLAN | {"maxInlineTokens": 500})
    copies = Shell(f"fanfold map 'Copy {{item}}' 1 2 3 4 5 -j 99 --plan '{plan}'")
    model = scripted(lambda request: "Done." if request.step else copies)
    result = await run({"first": "Copy yourself."}, model=NATIVE, jobs=2, max_agents=8)
    told = [request.results[0] for request in model.requests if request.step]
    assert len(result["tasks"]) == len(told) == 6
    assert all(text.strip().endswith("only 8 agents. Do the work yourself.") for text in told[:5])


async def test_a_shell_joins_without_the_variable_lifts_no_limit_and_loses_its_link_at_its_end(repo, marks):
    first = """
        echo "$FANFOLD_LINK" > "$MARKS/link"
        env -u FANFOLD_LINK fanfold run -t 'echo made > made.txt' --json > "$MARKS/report" || exit
        cp made.txt copy.txt
        fanfold resume --budget 100 2>&1; echo "exit $?"
    """
    second = 'FANFOLD_LINK=$(cat "$MARKS/link") fanfold ps 2>&1; echo "exit $?"'
    result = await run({"first": first, "second": {"prompt": second, "after": "first"}}, jobs=1)
    tasks = {task["name"]: task for task in result["tasks"]}
    (child,) = json.loads((marks / "report").read_text())["tasks"]
    assert child["parent"] == tasks["first"]["id"] and len(tasks) == 3
    assert git(repo, "show", f"{result['branch']}:copy.txt") == "made"
    assert (
        "refused in an agent's shell" in tasks["first"]["summary"] and "exit 2" in tasks["first"]["summary"]
    )
    assert "link is closed" in tasks["second"]["summary"] and "exit 2" in tasks["second"]["summary"]
    assert len(json.loads(fanfold("ps", "--json").stdout)["runs"]) == 1
