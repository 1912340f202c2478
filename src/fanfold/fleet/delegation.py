"""The delegation tools. Native agents, CLIs over MCP, and `fanfold` in an agent's shell all end up here."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import accumulate
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.model import ToolSpec
from fanfold.core.names import slug
from fanfold.core.options import Amount, Positive, Text
from fanfold.core.report import receipt_json, report
from fanfold.core.rights import AGENT, Rights
from fanfold.core.role import Role
from fanfold.core.state import AgentState, RunState
from fanfold.core.task import Task
from fanfold.core.text import listing, one_line
from fanfold.core.values import RECEIPTS_CHARS, Json, Reason
from fanfold.fleet.briefing import prompt
from fanfold.fleet.family import DISMISSED, Family
from fanfold.fleet.receipts import receipts, roll
from fanfold.fleet.run import Run
from fanfold.roles.inheritance import may_start
from fanfold.tools.tool import ToolError, checked, spec_of

_CHARS_A_TOKEN = 4
_ROLES_CHARS = 6_000

Who = Annotated[str, Field(description="A nickname, or agent://ID.")]


class Plan(BaseModel):
    whyParallel: Text
    whyNotLocal: Text
    independence: Text
    expectedReceiptShape: Text
    maxInlineTokens: Positive


class Agent(BaseModel):
    description: str = Field("", description="Three to five words.")
    prompt: Text
    subagent_type: Text | None = None
    run_in_background: bool = False
    fork: bool = Field(False, description="Give it a copy of your conversation, and pay for that.")
    worker: Text | None = Field(None, description="An agent CLI, or native. Default: yours.")
    model: Text | None = Field(None, description="fast, standard, deep, or an id.")
    budget: Amount | None = Field(None, description="Dollars, for it and the agents below it.")
    max_tokens: Positive | None = None
    plan: Plan | None = Field(None, description="Needed once, before your fifth child.")


class Wait(BaseModel):
    agents: list[str] = Field([], description="Default: all that you have yet to hear from.")
    timeout: float | None = Field(None, ge=0, allow_inf_nan=False, description="Seconds.")


class SendMessage(BaseModel):
    to: str = Field(description="A child's or sibling's nickname, or `parent`.")
    message: str


class FollowUp(BaseModel):
    agent: Who
    message: str
    run_in_background: bool = False


class Interrupt(BaseModel):
    agent: Who


class ListAgents(BaseModel):
    pass


class FindRoles(BaseModel):
    query: Text


class ReadOutput(BaseModel):
    agent: Who
    offset: int = Field(0, ge=0, description="In characters.")
    limit: Positive = 8_000
    patch: bool = Field(False, description="Read its change instead of its answer.")


_TOOLS: dict[type[BaseModel], str] = {
    Agent: "",
    Wait: "Wait for children, get their receipts, and apply their changes. A timeout stops nobody.",
    SendMessage: "Send a message to an agent that is at work. It reads it at its next turn.",
    FollowUp: "Give a child more to do, even one that has ended. It remembers its earlier work.",
    Interrupt: "Stop a child now. Its work is kept, and a FollowUp lets it go on.",
    ListAgents: "List your children and how they stand.",
    ReadOutput: "Read a range of an agent's whole answer.",
    FindRoles: "Search the kinds of agent that the Agent tool has no room to list, by keywords.",
}


def specs(run: Run, rights: Rights) -> list[ToolSpec]:
    """The tools for an agent with `rights`, naming only the roles that it may start."""
    if run.settings.max_depth == 1 or not rights.offers(AGENT):
        return []
    if rights not in run.lent:
        roles, lines = _startable(run, rights), kinds_for(run, rights)
        run.lent[rights] = [
            spec_of(kind.__name__, text or prompt("agent_tool", lines), kind)
            for kind, text in _TOOLS.items()
            if kind is not FindRoles or len(lines) < len(roles)
        ]
    return run.lent[rights]


def kinds_for(run: Run, rights: Rights) -> list[str]:
    """A line for each role that it may start, while there is room. The built-in ones come first."""
    return _listed(sorted(_startable(run, rights), key=lambda role: not _is_built_in(role)))


def _is_built_in(role: Role) -> bool:
    return not role.path or Path(role.path).is_relative_to(Path(__file__).parents[1])


def _startable(run: Run, rights: Rights) -> list[Role]:
    return [role for role in run.roles.roles if may_start(rights, role.name)]


def _listed(roles: Sequence[Role]) -> list[str]:
    lines = [one_line(f"{role.name}: {role.description}", 300) for role in roles[:200]]
    return [
        line for line, size in zip(lines, accumulate(map(len, lines)), strict=True) if size <= _ROLES_CHARS
    ]


def _found(roles: Sequence[Role], query: str) -> str:
    words = set(query.lower().split()[:20])
    scored = [
        (sum(3 * (word in role.name.lower()) + (word in role.description.lower()) for word in words), role)
        for role in roles
    ]
    best = [role for score, role in sorted(scored, key=lambda pair: -pair[0]) if score]
    return "\n".join(_listed(best[:15])) or "No kind of agent matches."


class Delegation:
    """`waiting` wraps each wait, for the attempt's clock."""

    def __init__(
        self, family: Family, waiting: Callable[[Sequence[AgentState]], AbstractAsyncContextManager[None]]
    ) -> None:
        self._family = family
        self._run = family.run
        self._me = family.parent
        self._waiting = waiting

    async def call(self, tool: str, arguments: Json) -> str:
        kind = next((kind for kind in _TOOLS if kind.__name__ == tool), None)
        if not kind:
            raise UsageError("no_tool", f"There is no tool {tool!r}.")
        match checked_call(tool, kind, arguments):
            case Agent() as call:
                return await self._spawn(call)
            case Wait(agents=names, timeout=seconds):
                children = [self._child(name) for name in dict.fromkeys(names)] or self._unheard()
                return await self._hear(children, seconds) if children else roll(self._family.children)
            case SendMessage(to=name, message=text):
                return self._send(name, text)
            case FollowUp(agent=name, message=text, run_in_background=background):
                child = self._child(name)
                if not (child.end or self._run.agents[child.id].listening):
                    await self._await_end(child)  # It has answered, and is only being checked.
                await self._family.follow_up(child, text)
                return f"{child.nickname} goes on." if background else await self._hear([child])
            case Interrupt(agent=name):
                if not (child := self._child(name)).end:
                    self._run.agents[child.id].stop(Reason(DISMISSED, "interrupted by its parent"))
                    await self._await_end(child)
                    self._family.heard([child])
                return roll([child])
            case FindRoles(query=query):
                return _found(_startable(self._run, self._family.role.rights), query)
            case ReadOutput() as call:
                return await self._read(call)
            case _:
                return roll(self._family.children)

    async def run_tasks(self, tasks: list[Json], plan: Json | None) -> Json:
        stated = None if plan is None else checked_call("--plan", Plan, plan).model_dump()
        spawns = await self._family.spawn([Task.parse(task) for task in tasks], plan=stated)
        children = [spawn.child for spawn in spawns]
        text = await self._hear(list({child.id: child for child in children}.values()))
        results = [receipt_json(child.receipt()) for child in children]
        status = "done" if all(result["ok"] for result in results) else "failed"
        whole = report(RunState(opened=self._run.state.opened, total=self._me.subtree))
        return whole | {"status": status, "verified": None, "tasks": results, "text": text}

    async def _spawn(self, call: Agent) -> str:
        keys = call.model_dump(include={"prompt", "worker", "model", "budget", "max_tokens"})
        name = slug(call.description or call.prompt, words=5)
        task = Task.parse({**keys, "name": name, "role": call.subagent_type})
        plan = call.plan.model_dump() if call.plan else None
        (spawn,) = await self._family.spawn([task], fork=call.fork, plan=plan)
        child = spawn.child
        joined = (
            "You asked for this before, so this is the same agent. For a fresh look, send it a FollowUp.\n"
            if spawn.joined
            else ""
        )
        if (call.run_in_background or self._run.roles.find(call.subagent_type).background) and not child.end:
            who = f"{child.nickname} (agent://{child.id})"
            return f"{joined}{who} works in the background. Wait for it before you finish."
        return joined + await self._hear([child])

    async def _hear(self, children: Sequence[AgentState], seconds: float | None = None) -> str:
        ids = Counter[str | None](child.id for child in children)
        self._family.hearing += ids
        try:
            async with self._waiting(children):
                await self._family.wait(children, seconds)
            ended = [child for child in children if child.end]
            await self._family.collect(ended)
            conflicting = [child for child in ended if child.end and child.end.merge == "conflict"]
            patches = {child.id: await self._patch(child) for child in conflicting}
        finally:
            self._family.hearing -= ids
        self._family.heard(ended)  # Last, so that it is recorded together with the tool's result.
        stated = self._me.plan["maxInlineTokens"] * _CHARS_A_TOKEN if self._me.plan else RECEIPTS_CHARS
        return receipts(children, patches, stated)

    async def _await_end(self, child: AgentState) -> None:
        """Of a child that needs no slot to get there."""
        async with self._waiting([]):
            await asyncio.wait([self._run.agents[child.id].task])

    def _unheard(self) -> list[AgentState]:
        announced = {message.about for message in self._me.inbox.values()}
        return [
            child
            for child in self._family.children
            if not child.end
            or child.id in announced
            or (child.end.ok and child.commit and not child.end.merge)
        ]

    def _send(self, name: str, text: str) -> str:
        history = self._run.state.history
        parent = history[self._me.parent] if self._me.parent else None
        siblings = [history[other] for other in parent.children if other != self._me.id] if parent else []
        known = [*self._family.children, *siblings, *filter(None, [parent])]
        to = parent if parent and name.lower() == "parent" else _find(name, known)
        if to.end:
            raise UsageError("agent_ended", f"{to.nickname} has ended. A child can be sent a FollowUp.")
        self._run.agents[to.id].send(text, self._me)
        return f"Sent to {to.nickname}."

    async def _read(self, call: ReadOutput) -> str:
        agent = self._run.state.history.get(call.agent.removeprefix("agent://")) or self._child(call.agent)
        if not agent.answer:
            raise UsageError("no_output", f"{agent.nickname} has not answered yet.")
        text = await self._patch(agent) if call.patch else await self._run.recorder.read_output(agent.id)
        end = min(call.offset + min(call.limit, RECEIPTS_CHARS - 100), len(text))
        return (
            f"[characters {min(call.offset, end):,} to {end:,} of {len(text):,}]\n{text[call.offset : end]}"
        )

    async def _patch(self, agent: AgentState) -> str:
        work, trees = agent.work, self._run.trees
        if not (trees and work and work.start and work.commit):
            return ""
        return (await in_thread(trees.repo.diff, work.start, work.commit)).decode(errors="replace")

    def _child(self, name: str) -> AgentState:
        return _find(name, self._family.children)


def checked_call(name: str, kind: type[BaseModel], arguments: Json) -> BaseModel:
    try:
        return checked(name, kind, arguments)
    except ToolError as error:
        raise UsageError("bad_arguments", str(error)) from None


def _find(name: str, agents: Sequence[AgentState]) -> AgentState:
    wanted = name.removeprefix("agent://").lower()
    for agent in agents:
        if wanted in (
            agent.id,
            agent.nickname.lower(),
            agent.name.lower(),
            agent.name.rpartition("/")[2].lower(),
        ):
            return agent
    known = listing([agent.nickname for agent in agents], 40) or "none"
    raise UsageError("no_agent", f"You can reach no agent named {name[:80]!r}. You can reach: {known}.")
