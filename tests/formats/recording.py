"""Records what real runs and a gateway store. When a stored format gains a version, add a folder:

    scripts/offline .venv/bin/python -m tests.formats.recording tests/formats/NAME

Never record an old folder again: it stands for what users have on disk.
"""

import asyncio
import json
import os
import sys
import tempfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

from fanfold.testing import Call, Hang, Refuse, ScriptedModel, Shell
from tests.formats.keeping import keep
from tests.gateway.talking import inbound, talking
from tests.repos import commit, make_repo
from tests.running import NATIVE, eventually, fanfold, report

PLAN = dict.fromkeys(["whyParallel", "whyNotLocal", "independence", "expectedReceiptShape"], "Because")
SCHEDULES = [{"name": "weekly", "cron": "@weekly", "prompt": "touch weekly"}]
# A built-in role's text is part of a task's identity, and may change.
FILES = {
    "page.txt": "A page.\n",
    "test_old.py": "def test_old():\n    assert True\n",
    ".claude/agents/own.md": "---\nname: own\ndisallowedTools: Bash(make:*)\n---\nDo as you are told.\n",
    ".claude/agents/free.md": "---\nname: free\n---\n",
    ".claude/agents/judge.md": "---\nname: judge\ntools: Read\n---\nJudge.\n",
    "team.py": """\
from fanfold import phase, team

async def main(args):
    phase("Build")
    result = await team("Build", teammates=["mate"], plan_approval=True)
    return {"ok": result["ok"]}
""",
}


def tasks(edited):
    listed = [
        {"name": "edited", "prompt": edited, "check": "test -e one"},
        {"name": "lead", "prompt": "Delegate"},
        {"name": "weakening", "prompt": "rm test_old.py; mkdir m''igrations; touch m''igrations/1.s''ql"},
        {"name": "risky", "prompt": "true drop the database"},
        {"name": "typed", "prompt": "Count", "read_only": True, "schema": {"type": "object"}},
        {"name": "failing", "prompt": "exit 3", "worker": "shell", "role": "free", "retries": 0},
        {"name": "skipped", "prompt": "touch never", "after": ["failing"]},
        {
            "name": "cut",
            "prompt": "echo once >> log",
            "after": ["edited", "lead", "weakening", "risky", "typed"],
        },
    ]
    options = {"model": NATIVE, "role": "own", "review": "judge", "gate": True, "check": "test -e page.txt"}
    return {"tasks.json": json.dumps({**options, "allow_fetch": ["127.0.0.1"], "tasks": listed}, indent=1)}


def script(page, request):
    prompt, last = request.prompt, request.last
    if prompt.startswith("Review another"):
        return '{"approved": true}'
    if prompt == "Count":
        return '{"count": 2}'
    if prompt == "Delegate":
        child = Call(
            "Agent",
            description="child",
            prompt="sleep 1; touch child",
            subagent_type="own",
            run_in_background=True,
            plan=PLAN | {"maxInlineTokens": 50},
        )
        calls = [
            Shell("make"),
            Call("WebFetch", url=page),
            child,
            Call("SendMessage", to="child", message="true"),
            Call("Wait"),
        ]
        return [*calls, "Done."][min(request.turn, len(calls))]
    if request.step:
        return Refuse(401) if prompt == "echo once >> log" else "Done."
    if prompt.startswith("You lead"):
        if "needs your ApprovePlan" in last:
            return Call("ApprovePlan", task="make", approve=True)
        opening = [
            Call("TaskCreate", subject="make", description="touch made"),
            Call("TaskCreate", subject="spare", description="Nothing", blockedBy=["make"]),
            Call("TaskCancel", task="spare", why="Not needed"),
            Call("Decide", what="Use touch", why="It is short"),
        ]
        return "Done." if request.turn else opening
    if prompt.startswith("You are mate"):
        if "Change nothing yet" in last:
            return "My plan."
        return [Shell("touch made"), Call("SendMessage", to="lead", message="Is that all?")]
    if "You can read it" not in request.system:
        return Shell(last)
    if "Start a job" in last:
        return Call("Agent", description="job", prompt="touch job")
    return Hang() if "unanswered" in last else "Noted."


async def converse(model):
    async with talking(schedules=SCHEDULES) as talk:
        await talk.ask("My name is Ada.", id="first")
        await talk.ask("Start a job.")
        await talk.events("result", 1)
        await talk.answer(await talk.gateway.intake.accept(inbound("Hello.", "channel:c"), chat=True))
        await talk.send("This is unanswered.", "direct:u2", id="cut")
        await eventually(lambda: "unanswered" in model.requests[-1].last)


def record(root, folder):
    (root / ".gitconfig").write_text("[user]\nname = Tester\nemail = tester@example.com\n")
    os.environ.clear()
    os.environ.update(
        HOME=str(root), FANFOLD_HOME=str(root / "state"), PATH="/usr/bin:/bin", GIT_CONFIG_NOSYSTEM="1"
    )
    os.chdir(project := make_repo(root / "project", FILES | tasks("touch one")))
    site = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with ScriptedModel(partial(script, f"http://127.0.0.1:{site.server_port}/page.txt")) as model:
        os.environ.update(model.env)
        team = report("run", "team.py", "--model", NATIVE)["run"]
        fanfold("apply")
        fanfold("trust", "--yes")
        listed = report("run", "tasks.json", code=3)["run"]
        commit(project, tasks("touch one two"))
        fanfold("resume", "--approve", "risky", code=3)
        asyncio.run(converse(model))
    keep(project, folder)
    reports = {"team": report("show", team), "tasks": report("show", listed)}
    (folder / "reports.json").write_text(json.dumps(reports, indent=1).replace(str(root), "{root}") + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch).resolve(), Path(sys.argv[1]).resolve())
