"""The real Claude Code and Codex as hosts, set up by the lines in the docs."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fanfold.testing import Call, ScriptedModel, Shell
from tests.repos import git
from tests.running import report

pytestmark = pytest.mark.thorough
PAGE = Path(__file__).parents[2] / "docs/guides/mcp.md"


def documented(program):
    return shlex.split(re.search(rf"^{program} mcp add .*$", PAGE.read_text(), re.M)[0])


def run(argv, env):
    done = subprocess.run(argv, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_claude_spawns_claude_agents_and_reads_their_receipts(repo, agent_env):
    def script(request):
        if not request.prompt.startswith("You are the host"):
            return "I made it." if request.step else Shell(f"touch {request.prompt.split()[-1]}")
        if "mcp__fanfold__spawn" not in request.tools:  # Claude Code does not wait long for a server.
            return Shell("sleep 0.2")
        if not (request.results and request.results[-1].startswith("{")):
            return Call("mcp__fanfold__spawn", tasks=["Make one", "Make two"], check="test -f README.md")
        if (result := json.JSONDecoder().raw_decode(request.results[-1])[0])["status"] == "running":
            return Call("mcp__fanfold__wait", run=result["run"])
        return "; ".join(f"{task['name']} {task['merge']}: {task['summary']}" for task in result["tasks"])

    with ScriptedModel(script) as model:
        env = agent_env(model) | {"ENABLE_TOOL_SEARCH": "false"}
        run(documented("claude"), env)
        said = run(["claude", "-p", "You are the host.", "--allowedTools", "mcp__fanfold,Bash(sleep:*)"], env)
    assert said.strip() == "make-one merged: I made it.; make-two merged: I made it."
    assert git(repo, "diff", "--name-only", "main", report("show", env=env)["branch"]) == "one\ntwo"


def test_codex_passes_on_only_the_variables_that_it_is_told_to_and_its_exit_stops_no_run(
    repo, agent_env, outside
):
    go = outside / "go"

    def script(request):
        if request.step:
            return request.results[-1].split()[-1]
        wait = f"until [ -e {go} ]; do sleep 0.05; done"
        command = wait + "; echo ${OPENAI_API_KEY:+key} ${ANTHROPIC_BASE_URL:-no url} > seen"
        arguments = json.dumps({"tasks": [{"prompt": command, "worker": "shell"}]})
        return Call(
            "exec", input=f"text((await tools.mcp__fanfold__spawn({arguments})).structuredContent.run)"
        )

    with ScriptedModel(script) as model:
        env = agent_env(model)
        run(documented("codex"), env)
        with Path(env["HOME"], ".codex/config.toml").open("a") as config:
            print(re.search(r"^env_vars = .*$", PAGE.read_text(), re.M)[0], file=config)
            print('default_tools_approval_mode = "approve"\nrequired = true', file=config)
        try:
            said = run(["codex", "exec", "Delegate."], env)
        finally:
            go.touch()
    assert git(repo, "show", f"{report('wait', said.strip(), env=env)['branch']}:seen") == "key no url"
