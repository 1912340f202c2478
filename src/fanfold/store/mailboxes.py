"""Mailboxes: a folder for each reader, and a JSON file for each message. Any number of processes may post."""

import json
import os
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.core.text import listing, size
from fanfold.store.home import make_private, replace_file

MESSAGE_BYTES = 2**20
USER = "(user)"
"""The sender of the user's own messages. No member can have that name."""


@dataclass(frozen=True, slots=True)
class StoredMessage:
    number: int
    sender: str
    text: str


class Mailboxes:
    """Messages are numbered from 1 with no gap, and each appears whole or not at all. Every method blocks."""

    def __init__(self, folder: Path, readers: Collection[str]) -> None:
        self._folder = folder
        self._readers = readers
        self._last: dict[str, int] = {}

    def vet(self, reader: str) -> None:
        if reader not in self._readers:
            known = listing(list(self._readers), 40)
            raise UsageError("no_recipient", f"The team has nobody named {reader[:80]!r}. It has: {known}.")

    def post(self, sender: str, reader: str, text: str) -> None:
        self.vet(reader)
        box = make_private(self._folder / reader)
        message = {"from": sender, "text": text, "timestamp": datetime.now(UTC).isoformat(), "read": False}
        with tempfile.NamedTemporaryFile(dir=box, prefix=".") as draft:
            draft.write(_encoded(message))
            draft.flush()
            for number in count(self._last.get(reader, 0) + 1):
                try:
                    os.link(draft.name, self._path(reader, number))  # Unlike a rename, it replaces nothing.
                except FileExistsError:
                    continue
                self._last[reader] = number
                return

    def after(self, reader: str, last: int) -> Iterator[StoredMessage]:
        for number in count(last + 1):
            try:
                message = json.loads(self._path(reader, number).read_bytes())
                yield StoredMessage(number, str(message["from"]), str(message["text"]))
            except FileNotFoundError:
                return
            except (ValueError, LookupError, TypeError):
                raise UsageError(
                    "bad_letter", f"{self._path(reader, number)} is not a letter. Mend it."
                ) from None

    def mark_read(self, reader: str, number: int) -> None:
        """Only for people who read the files. The journal decides what has been delivered."""
        path = self._path(reader, number)
        replace_file(path, _encoded(json.loads(path.read_bytes()) | {"read": True}))

    def _path(self, reader: str, number: int) -> Path:
        return self._folder / reader / f"{number:06}.json"


def vet_message(text: str, most: int = MESSAGE_BYTES) -> None:
    if not text.strip() or size(text) > most:
        raise UsageError("bad_message", f"A message must hold 1 to {most:,} bytes, not {size(text):,}.")


def _encoded(message: dict[str, object]) -> bytes:
    return (json.dumps(message, indent=2, ensure_ascii=False) + "\n").encode(errors="replace")
