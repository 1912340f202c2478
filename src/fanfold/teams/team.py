"""Running a team. Each turn is an agent like any other, which goes on in its member's memory."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from fanfold.core.errors import UsageError
from fanfold.core.events import Formed, Listed, TurnBegan, TurnEnded, TurnKind
from fanfold.core.graph import named, prerequisites_first
from fanfold.core.names import Namer
from fanfold.core.task import Task
from fanfold.core.team_board import LEAD, Item
from fanfold.core.text import listing, one_line
from fanfold.core.values import RECEIPTS_CHARS, Json, Reason
from fanfold.fleet import briefing, mail
from fanfold.fleet.agent import Agent
from fanfold.fleet.fleet import current, run_of, spawn_recorder
from fanfold.fleet.identity import digest_of
from fanfold.fleet.orders import users_stop
from fanfold.fleet.preflight import no_repository
from fanfold.fleet.run import Run
from fanfold.fleet.spec import Seat, Spec
from fanfold.formats.prompts import Prompts
from fanfold.teams.decisions import decisions_of, recording
from fanfold.teams.mail import TeamMail
from fanfold.teams.members import Keys, members_of, turn_spec
from fanfold.teams.tools import TeamTools, tasks_of

_prompt = Prompts(__file__)
_MAIL_SECONDS = 0.5
_TASK_KEYS = ("prompt", "name", "after", "check")
_AWAITS = {"planned": " (the lead did not answer its plan)", "waiting": " (it got no reply)"}


async def team(
    goal: str,
    /,
    *,
    teammates: Mapping[str, Keys] | Iterable[str] = ("one", "two", "three"),
    lead: Keys | None = MappingProxyType({}),
    tasks: Iterable[Task | str] = (),
    plan_approval: bool = False,
    nested: bool = False,
) -> Json:
    """Have a lead and `teammates` work on `goal` until none has anything left to do.

    A member is given as a task's keys, such as `{"worker": "codex"}`. With `lead=None` there is no lead.
    """
    fleet, goal = current(), Task.parse({"prompt": goal}).prompt
    run, members = run_of(fleet), await members_of(fleet, lead, teammates)
    if not (run.trees or run.settings.read_only):
        raise no_repository(run.folder, "A team")
    if plan_approval and (LEAD not in members or any(spec.is_program for spec in members.values())):
        raise UsageError("bad_team", "Plan approval needs a lead, and teammates with a model.")
    given = named([Task.parse({"prompt": task}) if isinstance(task, str) else task for task in tasks])
    for task in given:
        if unknown := set(task.given()).difference(_TASK_KEYS):
            raise UsageError("bad_team", f"A team's task cannot have {min(unknown)!r}, as {task.name} does.")
    in_order = [given[index] for index in prerequisites_first(given)]
    working = Team(run, goal, members, plan_approval=plan_approval, nested=nested)
    await working.work(in_order)
    board = working.board
    ok = not (board.open or working.held_back)
    if board.decisions and ok and run.trees and not run.settings.read_only:
        ok = (await spawn_recorder(fleet, recording(board)).wait()).ok
    if left := [name + _AWAITS.get(i.status, "") for name, i in board.items.items() if not i.closed]:
        run.failure = Reason("team_unfinished", f"the team did not finish {listing(left, 10)}")
    elif board.aside(LEAD):
        run.failure = Reason("team_unfinished", "the team's lead kept failing, or was stopped")
    return {
        "ok": ok and not (left or board.aside(LEAD)),
        "summary": board.conclusion,
        "tasks": [{"name": name, "status": i.status, "owner": i.owner} for name, i in board.items.items()],
        "decisions": [{"by": d.by, "what": d.what, "why": d.why} for d in board.decisions.values()],
    }


class Team:
    def __init__(
        self, run: Run, goal: str, members: dict[str, Spec], *, plan_approval: bool, nested: bool
    ) -> None:
        self._run = run
        self._goal = goal
        self._members = members
        self._plan_approval = plan_approval
        self._nested = nested
        self._id = digest_of(run.state.run, goal)
        if self._id in run.formed:
            raise UsageError("bad_team", "This run has had a team with that goal already.")
        run.formed.add(self._id)
        run.emit(Formed(self._id, tuple(members)))
        self.board = run.state.teams[self._id]
        self._takers = [name for name, spec in members.items() if name != LEAD and not spec.role.read_only]
        self._takers = self._takers or [name for name in members if name != LEAD]
        self._programs = [name for name, spec in members.items() if spec.is_program]
        run.writes |= any(members[name].role.edits and not members[name].read_only for name in self._takers)
        self.held_back = False
        """A pause or a stop kept a member from a turn that it was due."""
        self._post = TeamMail(run, self._id, self.board)
        self._namer = Namer(agent.name for agent in run.state.history.values())
        self._going: dict[str, Agent] = {}
        self._woken = asyncio.Event()

    async def work(self, tasks: Sequence[Task]) -> None:
        run = self._run
        for task in tasks:
            known = self.board.items.get(str(task.name))
            if not known or (known.listed.prompt != task.prompt and known.status == "pending"):
                run.emit(Listed(self._id, str(task.name), task.prompt, task.after, check=task.check))
        await self._restore()
        while True:
            self._woken.clear()
            await self._post.collect()
            for member, agent in list(self._going.items()):
                if agent.state.end:
                    self._settle(self._going.pop(member))
                elif agent.listening and not agent.state.inbox and self._post.waiting[member]:
                    mail.post(run, agent.state, self._post.take(member))
            for member in sorted(self._members, key=lambda name: name == LEAD):
                if not (due := self._due(member)):
                    continue
                if run.stopped or run.spending.paused:
                    self.held_back = run.cut_short = True
                else:
                    self._begin(member, *due)
            if not (self._going or self._woken.is_set()):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAIL_SECONDS):
                    await self._woken.wait()

    async def _restore(self) -> None:
        """After a resume: open turns go on, and work that a rebuild took back lands again, in order."""
        run, board = self._run, self.board
        for turn in [turn for turn in board.turns.values() if turn.member in self._members]:
            state = run.state.history[turn.turn]
            if board.open.get(turn.member) is turn:
                continue
            end = state.end or state.earlier_end
            if (
                turn.task
                and state.commit
                and state.id not in run.state.landed
                and any(each and each.merge == "merged" for each in (state.end, state.earlier_end))
            ):
                await asyncio.wait([self._start(turn).task])
                if state.end and state.status in ("done", "failed") and not state.end.ok:
                    run.emit(TurnEnded(self._id, turn.turn, False, "its work no longer merges"))
            elif end:
                run.enrol(turn.turn, self._spec(turn))
                run.emit(replace(end, reused=True))
        for member, turn in board.open.items():
            self._going[member] = self._start(turn)

    def _due(self, member: str) -> tuple[TurnKind, Item | None] | None:
        board, spec, letters = self.board, self._members[member], self._post.waiting[member]
        if board.aside(member) or member in board.open:
            return None
        if item := board.next_for(member, self._takers, self._programs, has_mail=bool(letters)):
            plans = self._plan_approval and item.cleared != member and not spec.read_only
            return "plan" if plans else "work", item
        if (
            member == LEAD
            and (
                board.plans_await or (board.news[LEAD] and not self._going) or LEAD not in self._have_begun()
            )
        ) or (letters and not spec.is_program):
            return "talk", None
        return None

    def _have_begun(self) -> set[str]:
        return {turn.member for turn in self.board.turns.values()}

    def _begin(self, member: str, kind: TurnKind, item: Item | None) -> None:
        board = self.board
        news = "\n\n".join(board.news[member])
        parts = [
            news if len(news) <= RECEIPTS_CHARS else f"[earlier news is cut] …{news[-RECEIPTS_CHARS:]}",
            "" if member in self._have_begun() else decisions_of(board),
            "" if self._members[member].is_program else self._post.take(member),
            tasks_of(board) if member == LEAD else "",
            self._asked(member, kind, item),
        ]
        opening = "\n\n".join(filter(None, parts))
        turn_id = digest_of(self._id, len(board.turns))
        self._run.emit(
            turn := TurnBegan(self._id, turn_id, member, kind, item.listed.task if item else None, opening)
        )
        self._going[member] = self._start(turn)

    def _asked(self, member: str, kind: TurnKind, item: Item | None) -> str:
        if not item:
            return _prompt("team_lead_turn" if member == LEAD else "team_talk")
        upstream = [
            f"{name}: {one_line(self.board.items[name].note, 1_000)}" for name in item.listed.after[:10]
        ]
        earlier = f"Said of it so far: {one_line(item.note, 4_000)}" if item.note else ""
        parts = [_prompt(f"team_{kind}", name=item.listed.task, task=item.listed.prompt), earlier]
        return "\n\n".join(filter(None, [*parts, briefing.prompt("upstream", upstream) if upstream else ""]))

    def _spec(self, turn: TurnBegan) -> Spec:
        run, member, spec = self._run, turn.member, self._members[turn.member]
        others = [
            f"{name}: a shell. Name it as a task's owner, with a command as the description."
            if each.is_program
            else f"{name} ({each.role.name}): {one_line(each.role.description)}"
            for name, each in self._members.items()
        ]
        creates = member == LEAD or not spec.role.rights.limited
        known = run.state.history.get(turn.turn)
        last = next(
            (t for t in reversed(self.board.turns.values()) if t.member == member and t is not turn), None
        )
        before = run.state.history[last.turn].attempt if last else None
        seat = Seat(
            member=member,
            memory=run.recorder.memory(digest_of(self._id, member)),
            standing=_prompt(
                "team_lead" if member == LEAD else "team_mate", others, name=member, goal=self._goal
            ),
            opening=turn.opening,
            folder=Path(before.folder) if before else None,
            desk=TeamTools(run, turn, self._post, self._woken.set, creates=creates),
            delegates=self._nested or member == LEAD,
        )
        label = f"{turn.task}-plan" if turn.kind == "plan" else turn.task or "turn"
        name = known.name if known else self._namer.unique(f"{member}-{label}")
        return turn_spec(spec, turn, self.board, seat, name, self._goal)

    def _start(self, turn: TurnBegan) -> Agent:
        spec = self._spec(turn)
        agent = Agent(self._run, spec, self._run.enrol(turn.turn, spec), [])
        agent.task.add_done_callback(lambda _: self._woken.set())
        return agent

    def _settle(self, agent: Agent) -> None:
        """A turn that the run cut short, or that lacks only a review, keeps its lease for a resume."""
        state, end = agent.state, agent.state.end
        assert end
        if end.status in ("paused", "blocked") or (end.status == "stopped" and self._run.stopped):
            return
        if end.reason and end.reason.code == "review_failed":
            return
        words = state.answer.summary if end.ok and state.answer else end.reason.message if end.reason else ""
        if state.commit and not end.ok:
            words += f" (The work so far is the commit {state.commit}.)"
        unread = tuple(message.text for message in state.inbox.values())
        idle = end.ok and not (state.commit or agent.spec.read_only)
        dismissed = bool(users_stop(state))
        self._run.emit(TurnEnded(self._id, state.id, end.ok, words, unread, idle, dismissed))
