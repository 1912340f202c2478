"""The title and body of a pull request. Whatever a task or an agent said stays inside a code block."""

from collections.abc import Iterator, Sequence

from fanfold.core.state import AgentState, RunState
from fanfold.core.text import fenced, inert, listing, one_line, plural

_BODY_CHARS = 60_000  # GitHub refuses more than 65,536.


def title(agents: Sequence[AgentState]) -> str:
    if len(agents) == 1:
        return one_line(agents[0].task["prompt"].strip().partition("\n")[0], 72)
    return one_line(f"{plural(len(agents), 'task')}: {listing([agent.name for agent in agents])}", 100)


def body(
    state: RunState,
    commit: str,
    checks: Sequence[str],
    agents: Sequence[AgentState],
    left_out: Sequence[AgentState] = (),
    note: str = "",
) -> str:
    """`checks` have passed on `commit`. Warnings come first, so that truncation cannot drop them."""
    passed = f"These checks passed on {commit}:\n\n{_block(checks)}" if checks else "**No check was run.**"
    parts = [f"Made by fanfold in run `{state.run}`, from {state.opened.base}. {note}".strip(), passed]
    if flags := [f"{agent.name} {flag.message}" for agent in agents for flag in agent.flags]:
        parts.append(f"### Look at these\n\n{_block(flags)}")
    if left_out:
        parts.append(f"### Not included\n\n{_block([f'{agent.name}: {_why(agent)}' for agent in left_out])}")
    parts.append("### Tasks")
    room = _BODY_CHARS - sum(len(part) + 2 for part in parts)
    for shown, agent in enumerate(agents):
        part = fenced(inert("\n".join(_facts(agent))))
        if (room := room - len(part) - 2) < 0:
            parts.append(f"And {len(agents) - shown:,} more: `fanfold show {state.run}`")
            break
        parts.append(part)
    return "\n\n".join(parts)


def _block(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - 50:,} more"] if lines[50:] else []
    return fenced("\n".join([*(one_line(line, 300) for line in lines[:50]), *more]))


def _why(agent: AgentState) -> str:
    return agent.end.reason.message.partition("\n")[0] if agent.end and agent.end.reason else agent.status


def _facts(agent: AgentState) -> Iterator[str]:
    usage, review = agent.subtree.usage, agent.review
    yield f"{agent.name}: {one_line(agent.task['prompt'], 300)}"
    yield f"  files    {listing([f'{file.path} +{file.added} -{file.removed}' for file in agent.files], 10)}"
    for check in agent.checks[-10:]:
        tree = (check.tree or "")[:12]
        yield f"  check    {one_line(check.command, 80)}: exit {check.exit_code} on tree {tree}"
    if review:
        yield f"  review   {'approved' if review.approved else 'refused'}, for the patch {review.sha256[:12]}"
    yield f"  risk     {agent.risk}"
    if usage.tokens:
        cost = f", ${usage.cost_usd:,.2f}" if usage.cost_usd else ""
        yield f"  usage    {usage.tokens:,} tokens{cost}" + (" (estimated)" if usage.estimated else "")
    if agent.answer and agent.answer.summary:
        yield f"  it says  {one_line(agent.answer.summary, 600)}"
