import shlex

from fanfold.cli import INTERRUPTED
from fanfold.cli.flags import ResumeFlags
from fanfold.cli.launch import resume
from fanfold.cli.output import print_json, say, warn
from fanfold.cli.run_arguments import announced, find_targets
from fanfold.core.errors import UsageError
from fanfold.core.revision import Revision, displaced
from fanfold.core.waiting_for_user import put_back
from fanfold.runs.client import NotGoing, RunClient


def command(*words: str, json: bool = False) -> int:
    """
    Parameters
    ----------
    words
        [RUN] TASK... The tasks that come after them go too. The work of all stays on refs.
    json
        Print the report as JSON on stdout.
    """
    target, names = find_targets(words) if words else (None, words)
    if not (target and names):
        raise UsageError("bad_usage", "Name the tasks: fanfold drop [RUN] TASK...")
    before, client = target.state, RunClient(target.folder)
    agents = announced(before, "drop", names)
    revision, tell = Revision(drop=tuple(agent.id for agent in agents)), warn if json else say
    try:
        client.revise_live(revision)
    except NotGoing:
        if resume(target.folder, revision, ResumeFlags(json=json), reread=False) == INTERRUPTED:
            return INTERRUPTED
        json = False  # The report has been printed.
    tell(client.await_drop(before, agents))
    if agent := next((each for each in agents if each.commit and each.writes and not each.member), None):
        tell(f"To put {shlex.quote(agent.name)} back: {put_back(before.run, agent.name)}")
    if json:
        print_json(client.report())
    after = target.folder.read()
    return int(bool(displaced(before, after) or (after.failure and after.failure != before.failure)))
