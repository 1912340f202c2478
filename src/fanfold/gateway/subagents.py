"""A conversation's sub-agents, and its tools for them."""

import time
import uuid
from collections.abc import Sequence

from pydantic import BaseModel, Field

from fanfold.core.errors import UsageError
from fanfold.core.model import ToolSpec
from fanfold.core.names import Namer, slug
from fanfold.core.options import Text
from fanfold.core.text import listing
from fanfold.core.values import Json
from fanfold.fleet.delegation import checked_call, kinds_for
from fanfold.fleet.identity import digest_of
from fanfold.fleet.run import Run
from fanfold.gateway.records import Message, Session
from fanfold.gateway.replies import prompt
from fanfold.gateway.routing import key_of
from fanfold.gateway.sessions import Sessions
from fanfold.gateway.turns import Services
from fanfold.tools.tool import spec_of


class Subagents:
    def __init__(self, services: Services, sessions: Sessions) -> None:
        self._agent_config = services.agent_config
        self._sessions = sessions

    def of(self, parent: str | None) -> list[Session]:
        return [session for session in self._sessions.subagents.values() if session.parent == parent]

    def find(self, parent: str, name: str) -> Session | None:
        return next((each for each in self.of(parent) if name.lower() in (each.name, each.key)), None)

    def new(self, role: str | None, label: str, cause: str, parent: Session | None = None) -> Session:
        """One `cause` always gives the same key. Nothing is stored yet."""
        role = self._agent_config.roles.find(role).name
        siblings = self.of(parent.key) if parent else []
        if (
            sum(map(self._sessions.busy, siblings)) >= (most := self._agent_config.settings.max_delegated)
            and parent
        ):
            raise UsageError("spawn_refused", f"{most} sub-agents of this conversation are at work already.")
        return Session(
            key=key_of(role, "subagent", str(uuid.uuid5(uuid.NAMESPACE_OID, ascii(cause)))),
            agent=role,
            name=Namer(str(each.name) for each in siblings).unique(slug(label, words=5)),
            parent=parent.key if parent else None,
            starter=parent.agent if parent else None,
            idle_since=time.time(),
        )

    def roll(self, parent: str) -> str:
        lines = []
        for each in self.of(parent):
            status = "running" if each.turn else "queued" if self._sessions.busy(each) else each.status
            lines.append(f"{each.name} ({each.agent}): {status}{f', in run {each.run}' if each.run else ''}")
        return "\n".join(lines) or "There are no sub-agents here."


class Agent(BaseModel):
    description: str = Field("", description="Three to five words, which become its name.")
    prompt: Text
    subagent_type: Text | None = None
    run_in_background: bool = Field(True, description="It always does.")
    delete_after_run: bool = Field(False, description="No follow-up will be needed.")


class FollowUp(BaseModel):
    agent: str = Field(description="Its name.")
    message: Text


class Interrupt(BaseModel):
    agent: str


class ListAgents(BaseModel):
    pass


_TOOLS: dict[type[BaseModel], str] = {
    Agent: prompt("agent_tool"),
    FollowUp: "Tell a sub-agent more, even one that has ended. It remembers its work, and keeps its branch.",
    Interrupt: "Stop a sub-agent now. Its work is kept, and a FollowUp lets it go on.",
    ListAgents: "List this conversation's sub-agents and how they stand.",
}


class SubagentTools:
    """One turn's tools. A call that is made again, as after a stop, does nothing more."""

    def __init__(
        self,
        services: Services,
        sessions: Sessions,
        session: Session,
        asked: Message,
        run: Run,
        *,
        delete_after_run: bool,
    ) -> None:
        self._services = services
        self._sessions = sessions
        self._subagents = Subagents(services, sessions)
        self._session = session
        self._asked = asked
        self._delete_after_run = delete_after_run
        self._sent: set[str] = set()
        kinds = "".join(
            f"\n- {line}" for line in kinds_for(run, services.agent_config.roles.find(session.agent).rights)
        )
        self.specs: Sequence[ToolSpec] = [
            spec_of(kind.__name__, text + kinds * (kind is Agent), kind) for kind, text in _TOOLS.items()
        ]

    async def call(self, tool: str, arguments: Json) -> str:
        call = checked_call(tool, next(kind for kind in _TOOLS if kind.__name__ == tool), arguments)
        key = f"call:{digest_of(self._asked.key, tool, call.model_dump())}"
        if await self._services.store.find(key) or key in self._sent:
            return f"You have done that already.\n{self._subagents.roll(self._session.key)}"
        said = self._do(call, key)
        await self._services.store.flush()
        return said

    def _do(self, call: BaseModel, key: str) -> str:
        match call:
            case Agent():
                child = self._subagents.new(
                    call.subagent_type, call.description or call.prompt, key, self._session
                )
                child.delete_after_run = call.delete_after_run or self._delete_after_run
                self._services.agent_config.spec(
                    child, call.prompt, "-"
                )  # It may be a role that is not allowed.
                self._send(child, call.prompt, key)
                self._services.store.tell("spawned", child.parent, subagent=child.key, name=child.name)
                return f"{child.name} works in the background, as {child.key}. {prompt('spawned')}"
            case FollowUp():
                self._send(self._child(call.agent), call.message, key)
                return prompt("spawned")
            case Interrupt():
                return "Stopped." if self._sessions.stop(self._child(call.agent)) else "It was not at work."
        return self._subagents.roll(self._session.key)

    def _send(self, child: Session, text: str, key: str) -> None:
        message = Message(
            key=key,
            id=key,
            session=child.key,
            agent=child.agent,
            thread=self._asked.thread,
            text=self._services.redact(text),
            mode="steer",
        )
        self._sessions.submit(child, message)
        self._sent.add(key)

    def _child(self, name: str) -> Session:
        if child := self._subagents.find(self._session.key, name):
            return child
        known = listing([str(each.name) for each in self._subagents.of(self._session.key)], 40) or "none"
        raise UsageError(
            "no_agent", f"No sub-agent is named {name[:80]!r}, or it is archived. There are: {known}."
        )
