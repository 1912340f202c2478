"""A conversation's sub-agents, and its tools for them."""

import time
import uuid

from pydantic import BaseModel, Field

from fanfold.core.errors import UsageError
from fanfold.core.names import Namer, slug
from fanfold.core.text import listing
from fanfold.fleet import AgentCall, DelegationTools, FollowUpCall, digest_of, role_lines
from fanfold.gateway.records import Message, Session
from fanfold.gateway.replies import prompt
from fanfold.gateway.routing import key_of
from fanfold.gateway.sessions import Sessions
from fanfold.gateway.turns import Services


class Subagents:
    def __init__(self, services: Services, sessions: Sessions) -> None:
        self._agent_config = services.agent_config
        self._sessions = sessions

    def of(self, parent: str | None) -> list[Session]:
        return [session for session in self._sessions.subagents.values() if session.parent == parent]

    def find(self, parent: str, name: str) -> Session | None:
        return next((each for each in self.of(parent) if name.lower() in (each.name, each.key)), None)

    def new(self, role: str | None, label: str, cause: str, parent: Session | None = None) -> Session:
        """An unsaved sub-agent. Its key derives from `cause`, so a repeated request gives the same one."""
        role = self._agent_config.roles.find(role).name
        siblings = self.of(parent.key) if parent else []
        most = self._agent_config.settings.max_delegated
        if parent and sum(map(self._sessions.busy, siblings)) >= most:
            raise UsageError("spawn_refused", f"{most} sub-agents of this conversation are at work already.")
        return Session(
            key=key_of(role, "subagent", str(uuid.uuid5(uuid.NAMESPACE_OID, ascii(cause)))),
            agent=role,
            name=Namer(str(each.name) for each in siblings).unique(slug(label, words=5)),
            parent=parent.key if parent else None,
            starter=parent.agent if parent else None,
            idle_since=time.time(),
        )

    def listing(self, parent: str) -> str:
        lines = []
        for each in self.of(parent):
            status = "running" if each.turn else "queued" if self._sessions.busy(each) else each.status
            lines.append(f"{each.name} ({each.agent}): {status}{f', in run {each.run}' if each.run else ''}")
        return "\n".join(lines) or "There are no sub-agents here."


class Agent(AgentCall):
    run_in_background: bool = Field(True, description="It always does.")
    delete_after_run: bool = Field(False, description="No follow-up will be needed.")


class FollowUp(FollowUpCall):
    pass


class SubagentTools(DelegationTools):
    """One turn's delegation tools. They are idempotent, since a resumed turn may repeat a call."""

    def __init__(self, services: Services, sessions: Sessions, session: Session, asked: Message) -> None:
        self._services = services
        self._sessions = sessions
        self._subagents = Subagents(services, sessions)
        self._session = session
        self._asked = asked
        self._sent: set[str] = set()
        roles = services.agent_config.roles
        kinds = "".join(f"\n- {line}" for line in role_lines(roles, roles.find(session.agent).rights))
        super().__init__(Agent, prompt("agent_tool") + kinds, FollowUp, {})

    async def run(self, call: BaseModel) -> str:
        key = self._key(call)
        if await self._services.store.find(key) or key in self._sent:
            return f"You have done that already.\n{self.list_agents()}"
        result = await super().run(call)
        await self._services.store.flush()
        return result

    async def spawn(self, call: Agent) -> str:
        key = self._key(call)
        child = self._subagents.new(call.subagent_type, call.description or call.prompt, key, self._session)
        child.delete_after_run = call.delete_after_run or self._services.config.delete_after_run
        self._services.agent_config.spec(child, call.prompt, "-")  # Raises if the role is not allowed.
        self._send(child, call.prompt, key)
        self._services.store.add_event("spawned", child.parent, subagent=child.key, name=child.name)
        return f"{child.name} works in the background, as {child.key}. {prompt('spawned')}"

    async def follow_up(self, call: FollowUp) -> str:
        self._send(self._child(call.agent), call.message, self._key(call))
        return prompt("spawned")

    async def interrupt(self, name: str) -> str:
        return "Stopped." if self._sessions.stop(self._child(name)) else "It was not at work."

    def list_agents(self) -> str:
        return self._subagents.listing(self._session.key)

    def _key(self, call: BaseModel) -> str:
        return f"call:{digest_of(self._asked.key, type(call).__name__, call.model_dump())}"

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
