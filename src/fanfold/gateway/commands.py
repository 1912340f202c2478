"""What people can tell the gateway itself. No model is asked, and no turn is waited for."""

import re
import time
from typing import get_args

from fanfold.core.errors import UsageError
from fanfold.gateway.records import Message, QueueMode, Session
from fanfold.gateway.sessions import Sessions
from fanfold.gateway.subagents import Subagents
from fanfold.gateway.turns import Services

# Slack keeps a message that starts with a slash for itself.
_COMMAND = re.compile(r"[/!](help|agents|stop|new|queue|bind|unbind)(?:[ \t]+(\S{1,200}))?", re.IGNORECASE)
_HELP = """\
`!agents` lists this conversation's sub-agents.
`!stop` ends the turn under way; `!stop NAME` or `!stop all` ends sub-agents. Their work is kept.
`!new` forgets the conversation.
`!queue MODE` says what a message does while a turn is under way: followup, steer, collect or interrupt.
`!bind NAME` gives this thread to a sub-agent, or to a new agent in that role. `!unbind` takes it back."""


def command_in(text: str) -> tuple[str, str] | None:
    """A sentence that only starts like one is for the agent."""
    found = _COMMAND.fullmatch(text.strip())
    if not found or (found[2] and found[1].lower() not in ("stop", "queue", "bind")):
        return None
    return found[1].lower(), found[2] or ""


class Commands:
    def __init__(self, services: Services, sessions: Sessions) -> None:
        self._services = services
        self._sessions = sessions
        self._subagents = Subagents(services, sessions)

    def obey(self, command: str, argument: str, message: Message, home: Session, here: Session) -> str:
        """`home` is the thread's conversation, and `here` that or the agent that the thread is bound to."""
        match command, argument.lower():
            case "agents", _:
                return self._subagents.listing(home.key)
            case "stop", "":
                return (
                    "Stopping."
                    if self._sessions.stop(here)
                    else "No turn is under way. `!agents` lists others."
                )
            case "stop", name:
                named = (
                    [self._subagents.find(home.key, name)] if name != "all" else self._subagents.of(home.key)
                )
                stopped = [str(each.name) for each in named if each and self._sessions.stop(each)]
                return f"Stopping {', '.join(stopped)}." if stopped else "No such sub-agent is at work."
            case "new", _:
                return self._forget(here)
            case "queue", mode:
                return self._choose(here, mode)
            case "bind", name if name:
                return self._bind(argument, message, home, here)
            case "unbind", _:
                return self._unbind(here) if here.bound else "This thread is not bound."
        return _HELP

    def _forget(self, session: Session) -> str:
        if self._sessions.busy(session):
            raise UsageError("busy", "A turn is under way. Wait for it, or `!stop` it.")
        self._sessions.forget(session)
        return "The conversation starts afresh."

    def _choose(self, session: Session, mode: str) -> str:
        modes: tuple[QueueMode, ...] = get_args(QueueMode)
        if not (chosen := next((each for each in modes if each == mode), None)):
            raise UsageError("bad_option", f"Choose from: {', '.join(modes)}.")
        session.mode = chosen
        self._sessions.save(session)
        return f"The queue mode here is {chosen}."

    def _bind(self, name: str, message: Message, home: Session, here: Session) -> str:
        if here.bound:
            raise UsageError("bound", f"This thread is bound to {here.name}. First `!unbind` it.")
        if not (session := self._subagents.find(home.key, name)):
            session = self._subagents.new(name, name, message.key, home)
            # The role that the thread is routed to needs no leave from itself.
            same = session.agent == self._services.agent_config.roles.find(home.agent).name
            session.starter = None if same else session.starter
            self._services.agent_config.spec(session, "-", "-")
        elif session.bound:
            raise UsageError("bound", f"{session.name} is bound to another thread.")
        session.bound = message.thread
        self._sessions.save(home)
        self._sessions.save(session)
        return f"This thread now talks to {session.name}, as {session.key}."

    def _unbind(self, session: Session) -> str:
        session.bound, session.idle_since = None, time.time()
        self._sessions.save(session)
        self._sessions.wake(session)
        return f"This thread no longer talks to {session.name}."
