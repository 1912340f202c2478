"""A run in a few lines: what landed, what did not and why, and the next command."""

import shlex
import time
from contextlib import suppress

from rich.text import Text

from fanfold.cli.output import print_json, print_value
from fanfold.cli.view.rows import Terminal, change, table
from fanfold.cli.view.units import clock, spend
from fanfold.core.accounts import awaited
from fanfold.core.codes import Code
from fanfold.core.report import report
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import inert, listing, one_line, plural
from fanfold.core.waiting_for_user import next_steps, still_failing, why_not_ok

EXIT_CODES = {"done": 0, "paused": 3}
_MOST_ROWS = 20
_MOST_BLOCKED = 5


def print_summary(
    state: RunState, *, stderr: bool = False, closing: bool = False, advise: bool = True, missed: bool = False
) -> None:
    """With `closing`, a long list is shortened, and notices are left out as already shown.

    `missed` brings the notices back, for a reader who did not see the run.
    """
    console, agents, now = Terminal(stderr=stderr), state.ordered(), time.time()
    tasks = [agent for agent in agents if not agent.parent]
    shown = _worth_showing(agents) if closing else agents
    columns = [[change(agent) for agent in shown], [spend(agent.subtree.usage) for agent in shown]]
    rows = table(shown, columns, now, told=state.reason)
    if len(shown) < len(agents):
        rows.append(Text(f"    and {len(agents) - len(shown):,} more", style="dim"))
    words = [Text(f"  ! {one_line(text, 600)}", style="yellow") for text in _warnings(state, closing, missed)]
    words += [Text(f"  ? {line}", style="yellow") for line in _blocked(tasks)]
    words += [Text(f"  {line}") for line in _verdict(state, tasks, now)]
    commands = _next_commands(state, tasks, len(shown) < len(agents)) if advise else []
    width = max((len(command) for command, _ in commands), default=0)
    words += [Text.assemble(f"    {command:{width}}  ", (what, "dim")) for command, what in commands]
    with suppress(OSError):  # The terminal has gone.
        console.line()
        for row in rows:
            console.print_row(row)
        console.line()
        console.print(Text("\n").join(words), soft_wrap=True)


def print_result(state: RunState, *, as_json: bool, missed: bool = False) -> None:
    """Standard output gets the report or the run's value if there is one, and else the summary."""
    print_summary(state, stderr=as_json or state.value is not None, closing=True, missed=missed)
    if as_json:
        print_json(report(state))
    else:
        print_value(state.value)


def exit_code(state: RunState) -> int:
    return EXIT_CODES.get(state.status, 1)


def _warnings(state: RunState, closing: bool, missed: bool) -> list[str]:
    """A closing summary omits notices already shown, except one of a flaky check."""
    notices = [each.text for each in state.notices if missed or not closing or each.about == "flaky_check"]
    flags = [
        f"{agent.name} {flag.message}."
        for agent in state.agents.values()
        for flag in agent.flags
        if agent.id in state.landed
    ]
    if closing and flags[_MOST_ROWS:]:
        flags[_MOST_ROWS:] = [f"And {len(flags) - _MOST_ROWS:,} more such changes: fanfold show"]
    return notices + flags


def _blocked(tasks: list[AgentState]) -> list[str]:
    """A row is cut to the terminal's width, and a person needs the whole question or reason."""
    blocked = [a for a in tasks if a.status == "blocked" and a.holds_run and (a.withheld or a.needs_opinion)]
    lines = [one_line(f"{agent.name}, {why_not_ok(agent)}", 600) for agent in blocked[:_MOST_BLOCKED]]
    if more := len(blocked) - len(lines):
        lines.append(f"And {more:,} more: fanfold show")
    return lines


def _worth_showing(agents: list[AgentState]) -> list[AgentState]:
    def rank(agent: AgentState) -> int:
        return 2 if agent.end and agent.end.ok else 0 if _failed(agent) or agent.status == "blocked" else 1

    if len(agents) <= _MOST_ROWS:
        return agents
    agents = [agent for agent in agents if not agent.parent]
    failures = sum(rank(agent) == 0 for agent in agents)
    chosen = {agent.id for agent in sorted(agents, key=rank)[: min(max(failures, 5), _MOST_ROWS)]}
    return [agent for agent in agents if agent.id in chosen]


def _failed(agent: AgentState) -> bool:
    return bool(agent.end and not agent.end.ok and agent.status in ("failed", "done"))


def _verdict(state: RunState, agents: list[AgentState], now: float) -> list[str]:
    merged = sum(agent.id in state.landed for agent in agents)
    ok = sum(bool(agent.end and agent.end.ok) for agent in agents)
    branch, total = state.published.branch, f"{len(agents):,}"
    red = still_failing(state)
    if merged:  # Read-only tasks and candidates have nothing to merge, so they do not count.
        meant = (a for a in agents if a.task.get("land", True) and not (a.duty or a.task.get("read_only")))
        total = f"{sum(not (a.status == 'done' and not a.commit) for a in meant):,}"
    share = plural(merged, "change") if state.teams else f"{merged:,} of {total}"  # Turns are not tasks.
    if branch and state.published.commit == state.tip:
        checked = ", where the check passes" if state.verified else "" if red else ", unchecked"
        lines = [f"{share} merged into {branch}{checked}."]
    elif merged:
        lines = [f"{share} staged on refs/fanfold/{state.run}/_/tip."]
    else:
        wrote = any(agent.commit or agent.status == "unchanged" for agent in agents)
        lines = ["Nothing has landed." if wrote else f"{ok:,} of {total} done."]
    if idle := sum(agent.status == "unchanged" for agent in agents):
        lines[0] += f" {idle:,} changed nothing."
    if resolved := [each.path for agent in agents for each in agent.resolved]:
        paths = one_line(listing(list(dict.fromkeys(resolved))), 200)
        lines.append(f"{plural(len(resolved), 'conflict')} settled with no model, in {paths}.")
    if red:
        lines.append(red)
    if items := [item for board in state.teams.values() for item in board.items.values()]:
        left = [f"{item.listed.task} ({item.status})" for item in items if not item.closed]
        done = sum(item.status == "done" for item in items)
        lines += [f"The team has done {done:,} of {plural(done + len(left), 'task')}."]
        if left:
            lines.append(one_line(f"Left: {listing(left, 10)}.", 500))
    usage = state.total.usage
    tokens = f"{usage.tokens:,} tokens{' (estimated)' if usage.estimated else ''}" if usage.tokens else ""
    cost = spend(usage) if usage.cost_usd is not None else "cost unknown" if usage.tokens else ""
    took = clock((state.closed_at or now) - state.opened.at)
    lines.append(" · ".join(filter(None, [f"Run {state.run}: {state.status}", took, tokens, cost])))
    lines += [one_line(f"Waiting for {awaited(hold)}.") for hold in state.holds]
    if urls := [proposal.url for proposal in state.proposals.values()]:
        lines.append(f"{plural(len(urls), 'pull request')}: {listing(urls)}")
    if state.reason and state.reason.code != Code.INTERRUPTED:
        lines += inert(state.reason.message).splitlines()[:12]
    return lines


def _next_commands(state: RunState, agents: list[AgentState], cut: bool) -> list[tuple[str, str]]:
    commands = []
    if state.status != "done" and (failed := next(filter(_failed, agents), None)):
        commands.append((f"fanfold show {shlex.quote(one_line(failed.name))}", "why it did not succeed"))
    elif state.value is None and (
        answered := next(
            (agent for agent in agents if agent.answer and not (agent.commit or agent.failure)), None
        )
    ):
        commands.append((f"fanfold show {shlex.quote(one_line(answered.name))}", "its answer"))
    if cut:
        commands.append(("fanfold show", "every task"))
    if state.status == "running":
        return [*commands, (f"fanfold stop {state.run}", "stop it and keep its work")]
    for agent in [agent for agent in agents if agent.status == "blocked" and agent.holds_run][:_MOST_BLOCKED]:
        commands += next_steps(state, agent)
    run_failed = state.reason and state.reason.code != Code.NOTHING_LANDED
    resumable = state.status != "done" and not state.is_gateways
    if resumable and (run_failed or not all(agent.end and agent.end.ok for agent in agents)):
        at_limit = state.reason and state.reason.code == Code.BUDGET
        go_on = "go on, if you add a higher limit" if at_limit else "go on; nothing finished runs again"
        commands.append((f"fanfold resume {state.run}", go_on))
    if state.published.branch and state.applied != state.published.commit:
        commands.append((f"fanfold diff {state.run}", "read the result"))
        commands.append((f"fanfold apply {state.run}", "bring it into your checkout"))
    return commands
