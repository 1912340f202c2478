"""What `--gate` asks of a task, given its risk."""

from collections.abc import Iterable

from fanfold.core.errors import UsageError
from fanfold.core.events import Ended, Noticed, Rated
from fanfold.core.risk import Risk, is_document, rate
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import listing
from fanfold.core.values import Reason
from fanfold.fleet.run import Run
from fanfold.fleet.spec import Spec, reviewer_for


def before_work(run: Run, spec: Spec, agent: AgentState) -> Ended | None:
    """How the agent ends, if the gate holds it. A child was let through when it was asked for."""
    if not (run.settings.gate and spec.risk) or agent.parent:
        return None
    if spec.risk.level == "blocked" and not agent.approved:
        why = f"{spec.risk.why}. It waits for your approval"
        return Ended(agent.id, "blocked", Reason("needs_approval", why))
    return None if spec.read_only else _lacking(run, spec, agent, spec.risk)


def before_landing(run: Run, spec: Spec, agent: AgentState) -> Ended | None:
    """Its files may show that it is deeper than its prompt said."""
    paths = [change.path for change in agent.files]
    risk = rate("", files=paths)
    if risk.level == "deep" and not is_deep(agent):
        run.emit(Rated(agent.id, risk.level))
    if not run.settings.gate:
        return None
    if agent.risk == "normal" and not _checked(run, spec) and not all(map(is_document, paths)):
        run.emit(Noticed(f"{agent.name} changes code, and has no check.", agent.id))
    return _lacking(run, spec, agent, risk)


def is_deep(agent: AgentState) -> bool:
    return agent.risk in ("deep", "blocked")


def vet_request(run: Run, asker: AgentState, risk: Risk | None) -> None:
    """Of what one agent asks of another: a child's task, or a letter."""
    approved = any(above.approved for above in run.state.ancestry(asker))
    if run.settings.gate and risk and risk.level == "blocked" and not approved:
        raise UsageError(
            "spawn_refused", f"That task needs a person's approval ({risk.why}). Leave it undone."
        )


def blocked_among(state: RunState, names: Iterable[str]) -> list[str]:
    """The ids of `names`. An id follows a task's content, so an edited task needs approving again."""
    blocked = {
        agent.name: agent.id
        for agent in state.agents.values()
        if agent.approved or (agent.end and agent.end.reason and agent.end.reason.code == "needs_approval")
    }
    if unknown := [name for name in names if name not in blocked]:
        waiting = f"These do: {listing(list(blocked), 10)}." if blocked else "No task does."
        raise UsageError("bad_option", f"{unknown[0]!r} does not wait for approval. {waiting}")
    return [blocked[name] for name in names]


def _checked(run: Run, spec: Spec) -> bool:
    return bool(run.settings.check or spec.task.check)


def _lacking(run: Run, spec: Spec, agent: AgentState, risk: Risk) -> Ended | None:
    if risk.level not in ("deep", "blocked"):
        return None
    if not _checked(run, spec):
        why = f"it is deep ({risk.why}), so it needs a check. Resume with --check CMD"
        return Ended(agent.id, "blocked", Reason("needs_check", why))
    try:
        reviewer_for(spec, run.settings, run.roles)
    except UsageError as error:
        return Ended(agent.id, "blocked", Reason("needs_review", f"it is deep ({risk.why}). {error.message}"))
    return None
