from pathlib import Path

from fanfold.cli.output import say
from fanfold.cli.target import find_target, latest_live, not_going
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.secrets import Redactor
from fanfold.store.control import order
from fanfold.store.mailboxes import USER, Mailboxes, vet_message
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
    latest = latest_live()
    if _to_teammate(words[0] if len(words) == 3 else latest, words[-2].lower(), words[-1]):
        return
    target = find_target(words[0], words[1] if len(words) == 3 else None, latest)
    if not target.agent:
        raise UsageError("bad_usage", f"{words[0]} is a run. Name one of its agents too.")
    if not order(target.folder, {"command": "send", "agent": target.agent.id, "text": words[-1]}):
        raise FanfoldError("not_going", not_going(target.folder))
    say(f"Sent. {target.agent.name} reads it at its next turn.")


def _to_teammate(run: str | None, name: str, text: str) -> bool:
    """A teammate has a mailbox even between its turns, and while the run is paused."""
    folder = find_run(run, Path.cwd())
    state = folder.read()
    for team, board in reversed(state.teams.items()):
        if (name in board.members or name == "*") and state.status != "done":
            vet_message(text)
            boxes, redacted = Mailboxes(folder.mail(team), board.members), Redactor()(text)
            for reader in board.members if name == "*" else [name]:
                boxes.post(USER, reader, redacted)
            say(f"Sent. It is read at the next turn{'' if folder.is_live() else ', after a resume'}.")
            return True
    return False
