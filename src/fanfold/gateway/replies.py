"""What a turn is told, and what people are told of its end. A status comes from evidence alone."""

from collections.abc import Sequence

from fanfold.core.refs import Refs
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import one_line, plural
from fanfold.core.values import SUMMARY_CHARS, Reason
from fanfold.formats.prompts import Prompts
from fanfold.gateway.records import Answer, Message, Session

prompt = Prompts(__file__)


def opening(messages: Sequence[Message], notes: Sequence[str] = ()) -> str:
    said = [f"{each.speaker}: {each.text}" if each.speaker else each.text for each in messages]
    return "\n\n".join([*notes, *said])


def failure(reason: Reason) -> Answer:
    return Answer(f"✗ failed: {reason.message}", "failed", reason)


def answer_of(state: RunState, agent: AgentState, said: str, *, own_run: bool) -> Answer:
    """The agent's words follow the runtime's. A conversation's that went well stand alone."""
    end = agent.end
    assert end
    reason = None if end.ok else end.reason or Reason(end.status, end.status)
    if own_run and not reason and agent.commit and state.status != "done":
        reason = state.reason  # Such as the final check, or the pull request.
    status = "failed" if reason and end.status in ("done", "unchanged") else end.status
    branch = state.published.branch if own_run else None
    facts = [f"✗ {status}: {reason.message[:SUMMARY_CHARS]}" if reason else f"✓ {status}"]
    if agent.commit and agent.id in state.landed and branch:
        facts += [f"{plural(len(agent.files), 'file')} changed. {_result(state)}"]
    elif agent.commit:
        facts += [f"Nothing of this has landed. It is kept on {Refs(state.run).task(agent.name)}."]
    facts += [f"! It {flag.message}." for flag in agent.flags]
    text = "\n".join([*facts, *quoted(said)]) if reason or own_run else said or "(No answer.)"
    return Answer(text, status, reason, state.run, branch, state.verified if branch else None)


def run_answer(state: RunState) -> Answer:
    """Of a task file or a workflow."""
    tasks = [agent for agent in state.agents.values() if agent.decides]
    failed = [agent for agent in tasks if not (agent.end and agent.end.ok)]
    mark = "✓" if state.status == "done" else "✗"
    facts = [
        f"{mark} {state.status}: {len(tasks) - len(failed):,} of {plural(len(tasks), 'task')} succeeded."
    ]
    facts += [state.reason.message[:SUMMARY_CHARS]] if state.reason else []
    facts += [one_line(f"{a.name}: {a.end.reason.message}") for a in failed[:10] if a.end and a.end.reason]
    facts += [_result(state) if state.published.branch else f"To read it: `fanfold show {state.run}`"]
    reason = None if state.status == "done" else state.reason or Reason(state.status, state.status)
    text = "\n".join([*facts, *quoted("" if state.value is None else str(state.value))])
    return Answer(text, state.status, reason, state.run, state.published.branch, state.verified)


def announcement(session: Session, answer: Answer) -> str:
    return answer.text if session.bound else f"Sub-agent {session.name}: {answer.text}"


def note(session: Session, answer: Answer) -> str:
    text = announcement(session, answer)
    cut = " [cut]" if len(text) > 2 * SUMMARY_CHARS else ""
    return f"{prompt('note')}\n{text[: 2 * SUMMARY_CHARS]}{cut}"


def quoted(said: str) -> list[str]:
    """So that an agent's words cannot pass for the runtime's."""
    return [f"> {line}".rstrip() for line in said.strip().splitlines()]


def _result(state: RunState) -> str:
    checked = "where the check passes" if state.verified else "unchecked"
    urls = "".join(f" {proposal.url}" for proposal in state.proposals.values())
    return f"On `{state.published.branch}`, {checked}. To take it: `fanfold apply {state.run}`{urls}"
