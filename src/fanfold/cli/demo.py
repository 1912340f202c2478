import asyncio
import os
import sys
import tempfile
from pathlib import Path

from fanfold.cli import INTERRUPTED
from fanfold.cli.demo_script import FILES, TASKS, Script
from fanfold.cli.output import say
from fanfold.cli.view.progress import Progress
from fanfold.cli.view.summary import print_summary
from fanfold.core.errors import FanfoldError
from fanfold.core.events import Emit, Ended, Event
from fanfold.core.state import RunState
from fanfold.core.task import Task
from fanfold.fleet import Fleet, state_of
from fanfold.runs.runner import run_fleet
from fanfold.testing import ScriptedModel
from fanfold.trees.git import Git

OPENING = """\
Five agents work at once on a small sample project. The model is scripted, so
this costs nothing. The agents, their tools, git and the checks are real.
"""
CLOSING = """
  document-install  merged cleanly, as did enable-coupons.
  rename-total      had to change a test to pass, so it needed a second opinion.
                    A reviewer agreed that its task calls for that.
  enable-wishlist   changed the same line as enable-coupons. fanfold merged the
                    two lists with no model, and the check accepted that.
  print-receipts    passed its tests alone, but calls a function that another
                    agent renamed. It was allowed no repair, so the combined
                    check turned it away.

The sample project is deleted. In a repository of your own:
  fanfold run tasks.md --check "pytest -q"\
"""


def command() -> int:
    say(OPENING)
    script = Script()
    with tempfile.TemporaryDirectory(prefix="fanfold-demo-") as scratch, ScriptedModel(script) as model:
        os.environ.update(model.env, FANFOLD_HOME=f"{scratch}/state", PYTHON=sys.executable)
        project = _make_project(Path(scratch) / "shop")
        state, interrupted = asyncio.run(
            run_fleet(lambda on_event: _fleet(project, script, on_event), Progress)
        )
    if interrupted or not state:
        return INTERRUPTED
    print_summary(state, closing=True, advise=False)
    _confirm(state)
    say(CLOSING)
    return 0


def _make_project(folder: Path) -> Path:
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    git = Git(folder).with_config({"user.name": "fanfold", "user.email": "fanfold@localhost"})
    git.run("init", "--initial-branch=main")
    git.run("add", "--force", ".")
    git.run("commit", "--message=Open the shop")
    return folder


def _fleet(project: Path, script: Script, on_event: Emit) -> Fleet:
    def note(event: Event) -> None:
        on_event(event)
        if isinstance(event, Ended) and (name := state_of(fleet).agents[event.agent].name) in TASKS:
            script.ended[name].set()

    fleet = Fleet(
        tasks=[Task(name=name, prompt=task.prompt, repairs=0) for name, task in TASKS.items()],
        folder=project,
        on_event=note,
        model="openai-chat:scripted",
        check='"$PYTHON" -m unittest',
    )
    return fleet


def _confirm(state: RunState) -> None:
    """Raise unless the run went as `CLOSING` says."""
    for agent in (each for each in state.agents.values() if each.name in TASKS):
        task, receipt = TASKS[agent.name], agent.receipt()
        if receipt.merge != task.expected or bool(receipt.resolved) != task.conflicts:
            why = receipt.reason.message if receipt.reason else receipt.status
            raise FanfoldError(
                "demo_failed", f"{agent.name} did not go as scripted ({why}). Try: fanfold doctor"
            )
