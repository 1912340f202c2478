"""A team's mail: writing it to mailbox files, and delivering it to members' turns."""

import asyncio
from itertools import islice

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.events import Handed
from fanfold.core.team_board import Board
from fanfold.core.values import RECEIPTS_CHARS
from fanfold.fleet import MOST_UNREAD, RunContext, attributed, inbox_full
from fanfold.store.mailboxes import USER, Mailboxes, StoredMessage

EVERYONE = "*"
_MESSAGES_A_TASK = 8


class TeamMail:
    def __init__(self, run: RunContext, team: str, board: Board) -> None:
        self._run = run
        self._team = team
        self._board = board
        self._boxes = Mailboxes(run.recorder.folder.mail(team), board.members)
        self.waiting: dict[str, list[StoredMessage]] = {member: [] for member in board.members}
        self._delivered: list[tuple[str, int]] = []
        self._sending = asyncio.Lock()  # Calls in one reply run at once, and their order must hold.
        # Each message costs its reader a model call, and two agents can thank each other for ever.
        self._messages_left = (
            _MESSAGES_A_TASK * max(run.settings.max_delegated, len(board.members)) - board.read.total()
        )

    async def send(self, sender: str, to: str, text: str) -> list[str]:
        """Once this returns, the message survives any stop."""
        to = to.strip().lower()
        readers = [member for member in self._board.members if member != sender] if to == EVERYONE else [to]
        for reader in readers:
            self._boxes.vet(reader)
            if len(self.waiting[reader]) >= MOST_UNREAD:
                raise inbox_full(reader)
        if self._messages_left < len(readers):
            self._run.notify_once("The team has sent all the mail that it may. For more: --max-delegated N")
            raise UsageError("too_many", "The team has sent all the mail that it may. Finish without it.")
        self._messages_left -= len(readers)
        async with self._sending:
            for reader in readers:
                await in_thread(self._boxes.post, sender, reader, self._run.redact(text))
        return readers

    async def collect(self) -> None:
        """Read new messages from the mailboxes, which `fanfold send` also writes to."""
        delivered, self._delivered = self._delivered, []
        last = {name: box[-1].number if box else self._board.read[name] for name, box in self.waiting.items()}

        def read() -> dict[str, list[StoredMessage]]:
            for reader, number in delivered:
                self._boxes.mark_read(reader, number)
            room = {name: MOST_UNREAD - len(self.waiting[name]) for name in last}
            return {name: list(islice(self._boxes.after(name, last[name]), room[name])) for name in last}

        for name, messages in (await in_thread(read)).items():
            self.waiting[name] += messages

    def take(self, member: str) -> str:
        """Take one turn's worth of mail. Record it before any `await`, so that it is delivered once."""
        box, texts, room = self.waiting[member], list[str](), RECEIPTS_CHARS
        while box and (not texts or len(box[0].text) <= room):
            message = box.pop(0)
            room -= len(message.text)
            texts.append(attributed(message.text, None if message.sender == USER else message.sender))
            self._delivered.append((member, message.number))
        if texts:
            self._run.emit(Handed(self._team, member, self._delivered[-1][1]))
        return self._run.redact("\n\n".join(texts))
