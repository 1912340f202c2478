"""The journal's format: a run's events, and what each agent remembers, in SQLite."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from fanfold.core import events
from fanfold.core.errors import UsageError
from fanfold.core.state import RunState
from fanfold.store.database import connect, version

# Add steps; never edit one.
MIGRATIONS = [
    """
    CREATE TABLE events (seq INTEGER PRIMARY KEY, kind TEXT NOT NULL, body TEXT NOT NULL);
    CREATE TABLE memory (seq INTEGER PRIMARY KEY, agent TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX memory_by_agent ON memory (agent, seq);
    """,
]


def open_for_writing(path: Path) -> sqlite3.Connection:
    return connect(path, MIGRATIONS)


def add_event(database: sqlite3.Connection, event: events.Event) -> None:
    kind = type(event).__name__
    body = json.dumps(_adapter(kind).dump_python(event))
    database.execute("INSERT INTO events (kind, body) VALUES (?, ?)", (kind, body))


def append(path: Path, *news: events.Event) -> None:
    """For one who holds the run's lock while it has no coordinator."""
    with closing(open_for_writing(path)) as database, database:
        for event in news:
            add_event(database, event)


class Follower:
    """Keeps up with a journal that another process may be writing. It holds nothing open between reads."""

    def __init__(self, path: Path) -> None:
        self.state = RunState()
        self._path = path
        self._seen = 0

    def read(self) -> list[events.Event]:
        """Apply to `state` the events written since the last read, and return them. It blocks."""
        return list(self.step())

    def step(self) -> Iterator[events.Event]:
        """As `read`, but an event at a time: `state` is as the event just yielded leaves it."""
        query = "SELECT seq, kind, body FROM events WHERE seq > ? ORDER BY seq"
        with reading(self._path) as database:
            for seq, kind, body in database.execute(query, (self._seen,)):
                event = _adapter(kind).validate_python(json.loads(body))
                self.state.apply(event)
                self._seen = seq
                yield event


def read_state(path: Path) -> RunState:
    follower = Follower(path)
    for _ in follower.step():
        pass
    return follower.state


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as database:
            version(database, path, MIGRATIONS)
            yield database
    except sqlite3.DatabaseError as error:
        raise UsageError(
            "bad_journal",
            f"{path} cannot be read ({error}). The run's work is still on refs/fanfold/{path.parent.name}/.",
        ) from None


@cache
def _adapter(kind: str) -> TypeAdapter[events.Event]:
    return TypeAdapter(getattr(events, kind))
