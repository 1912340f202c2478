"""A conflict that its author could not repair goes to an agent that knows what both sides meant."""

from itertools import takewhile
from typing import TYPE_CHECKING

from fanfold.core.cancellation import in_thread
from fanfold.core.events import Ended, Snapshotted
from fanfold.core.refs import Refs
from fanfold.core.state import AgentState, RunState
from fanfold.fleet.aides import consult
from fanfold.fleet.briefing import prompt
from fanfold.fleet.spec import arbiter_for

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent

_MOST_RIVALS = 5
_INTENT_CHARS = 4_000


async def arbitrate(author: "Agent", end: Ended) -> Ended | None:
    """None if the author now has work that may land. Else how it ends, which is `end` unless paused."""
    run, own = author.run, author.state
    if not (run.trees and own.work and own.commit and arbiter_for(author.spec, run.settings, run.roles)):
        return end
    repo, refs, message = run.trees.repo, Refs(run.state.run), run.redact(author.spec.commit_message)
    graft = await in_thread(repo.graft, own.commit, str(run.state.tip), message)
    if not graft.conflicts:
        return None
    await in_thread(repo.pin, {refs.private(f"starts/{graft.commit[:12]}"): graft.commit})
    rivals = "\n\n".join(map(_intent, _rivals(run.state, own, set(graft.conflicts))))
    text = prompt("arbitrate", graft.conflicts[:100], landed=rivals, arriving=_intent(own), commit=own.commit)
    spec = arbiter_for(author.spec, run.settings, run.roles, prompt=text)
    assert spec
    arbiter = await consult(author, spec, graft.commit, "an arbiter")
    assert arbiter.end
    if arbiter.status == "paused":
        return Ended(own.id, "paused", arbiter.end.reason)
    if not (arbiter.end.ok and arbiter.commit):
        return end

    def settled() -> Snapshotted | None:
        tip = str(repo.resolve(f"{arbiter.start}^"))
        commit = repo.commit(repo.tree_of(str(arbiter.commit)), [tip], message)
        if not (files := repo.changes(tip, commit)) or repo.markers(commit, graft.conflicts):
            return None
        repo.pin({refs.private(f"arbitrated/{arbiter.id}"): commit, refs.task(own.name): commit})
        return Snapshotted(own.id, tip, commit, files, arbiter=arbiter.id)

    if not (work := await in_thread(settled)):
        return end
    run.emit(work)
    return None


def _rivals(state: RunState, own: AgentState, files: set[str]) -> list[AgentState]:
    """The latest tasks to have changed `files` since the author started."""
    start = own.work and own.work.start
    since = takewhile(lambda landing: landing.commit != start, reversed(state.landings))
    agents = (state.history[landing.agent] for landing in since)
    return [agent for agent in agents if any(file.path in files for file in agent.files)][:_MOST_RIVALS]


def _intent(agent: AgentState) -> str:
    return f"## {agent.name}\n{agent.task['prompt'][:_INTENT_CHARS]}"
