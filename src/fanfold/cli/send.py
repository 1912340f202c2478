from pathlib import Path

from fanfold.cli.flags import ResumeFlags
from fanfold.cli.launch import revise
from fanfold.cli.output import say
from fanfold.cli.run_arguments import announced, find_target, latest_live
from fanfold.core.errors import UsageError
from fanfold.core.revision import Message, Revision
from fanfold.runs.client import RunClient
from fanfold.store.runs import find_run


def command(*words: str, flags: ResumeFlags | None = None) -> int:
    """
    Parameters
    ----------
    words
        [RUN] AGENT MESSAGE. The agent is a task's name or a nickname.
        If the run has ended it goes on, as with `resume` and with its options.
    """
    if len(words) not in (2, 3):
        raise UsageError(
            "bad_usage", 'Give an agent and a quoted message: fanfold send [RUN] AGENT "MESSAGE"'
        )
    *given_run, name, text = words
    latest = latest_live()
    folder = find_run(given_run[0] if given_run else latest, Path.cwd())
    if RunClient(folder).send_to_teammate(name.lower(), text):
        say(f"Sent. It is read at the next turn{'' if folder.is_live() else ', after a resume'}.")
        return 0
    target = find_target(words[0], name if given_run else None, latest)
    if not target.agent:
        raise UsageError("bad_usage", f"{words[0]} is a run. Name one of its agents too.")
    (agent,) = announced(target.state, "send", [target.agent.id])
    return revise(target.folder, Revision(messages=(Message(agent.id, text),)), flags or ResumeFlags())
