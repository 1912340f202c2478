from pathlib import Path

from fanfold.cli.output import say
from fanfold.cli.run_arguments import find_target, latest_live, not_going
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.runs.client import NotGoing, RunClient
from fanfold.store.runs import find_run


def command(*words: str) -> None:
    """
    Parameters
    ----------
    words
        [RUN] AGENT MESSAGE. The agent is a task's name or a nickname.
    """
    if len(words) not in (2, 3):
        raise UsageError(
            "bad_usage", 'Give an agent and a quoted message: fanfold send [RUN] AGENT "MESSAGE"'
        )
    *given_run, name, text = words
    latest = latest_live()
    folder = find_run(given_run[0] if given_run else latest, Path.cwd())
    if RunClient(folder).send_to_teammate(name.lower(), text):
        return say(f"Sent. It is read at the next turn{'' if folder.is_live() else ', after a resume'}.")
    target = find_target(words[0], name if given_run else None, latest)
    if not target.agent:
        raise UsageError("bad_usage", f"{words[0]} is a run. Name one of its agents too.")
    try:
        now = RunClient(target.folder).send(target.agent.id, text)
    except NotGoing as error:
        raise FanfoldError(error.code, not_going(target.folder)) from None
    if not now:
        return say(f"Sent. {target.agent.name} reads it when you run: fanfold resume {target.state.run}")
    return say(f"Sent. {target.agent.name} reads it at its next turn.")
