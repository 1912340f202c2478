"""What a project requests, and the record of what the user has trusted."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from fanfold.core.errors import UsageError
from fanfold.core.text import one_line
from fanfold.store.home import home, make_private, project_of, replace_file
from fanfold.store.runs import RunFolder

T = TypeVar("T")
UNTRUSTED = "untrusted"
UNCONFINED = "runs outside the sandbox"
_MOST_NAMED = 10
_OF_RUN = "trusted.json"


@dataclass(frozen=True, slots=True)
class Request:
    """One thing that one file asks for beyond the user's own settings."""

    file: str
    key: str
    value: str
    effect: str
    """What it does, as the rest of a sentence."""
    content: str = ""
    """A digest of what it depends on besides `value`, such as a script's code."""
    amount: float | None = None
    """For a value on a scale, where more is wider. Trusting one amount covers all below it."""
    implied_by: tuple[str, ...] = ()
    """Wider values that cover this one, such as the folders above a path."""
    from_any_file: bool = False
    """Trusting it also covers the project's other files that ask for the same."""
    needed: bool = True
    """False if it widens only under another isolation, as a command that the sandbox confines does."""
    private: bool = False
    """Its value may hold a token, so a refusal, which can reach a host or a chat, leaves it out."""

    def digest(self, value: str | None = None) -> str:
        file = "" if self.from_any_file else self.file
        return digest_of([file, self.key, value or (self.value if self.amount is None else ""), self.content])

    def place(self, project: Path) -> str:
        """Its file's path, relative to the top of the project."""
        return shown(self.file.removeprefix(f"{project}/"))


def digest_of(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value).encode()).hexdigest()


def shown(value: object) -> str:
    """On one line, with nothing that a terminal would hide."""
    if isinstance(value, str) and value.isprintable():
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


class Trust:
    """The record for the project around `folder`. A resumed `run` also keeps what was trusted before."""

    def __init__(self, folder: Path, run: str | None = None) -> None:
        # Keyed by path alone, so that a copy of the repository elsewhere is not trusted.
        self.project = project_of(folder)
        self._path = home() / "trust" / f"{digest_of(os.fsencode(self.project))}.json"
        self._refusal = self._path.with_suffix(".refused")
        self._amounts = _read(self._path, dict[str, float]) or {}
        if run:
            self._add((_read(RunFolder.of(run).path / _OF_RUN, dict[str, float]) or {}).items())

    def covers(self, request: Request) -> bool:
        found = (self._amounts.get(request.digest(value)) for value in (None, *request.implied_by))
        return any(amount is not None and amount >= (request.amount or 0) for amount in found)

    def lacking(self, requests: Iterable[Request]) -> list[Request]:
        return [each for each in dict.fromkeys(requests) if each.needed and not self.covers(each)]

    def require(self, requests: Iterable[Request]) -> None:
        """Raise `UsageError` unless all are trusted."""
        if not (lacking := self.lacking(requests)):
            return
        # `fanfold trust` cannot know this command's options or task file, on which a request can depend.
        with suppress(OSError):
            _write(self._refusal, [(_stamp(each.file), asdict(each)) for each in lacking])
        lines = [self._line(each) for each in lacking[:_MOST_NAMED]]
        if len(lacking) > _MOST_NAMED:
            lines.append(f"  and {len(lacking) - _MOST_NAMED:,} more")
        raise UsageError(
            UNTRUSTED,
            "\n".join(
                [
                    f"{shown(str(self.project))} asks for more than your own settings allow:",
                    *lines,
                    "To review and allow it, run `fanfold trust` there, in your own terminal.",
                ]
            ),
        )

    def last_refused(self) -> list[Request]:
        """What the last refusal named, in the files that have not changed since."""
        stamped = _read(self._refusal, list[tuple[int, Request]]) or []
        return [each for stamp, each in stamped if stamp == _stamp(each.file)]

    def grant(self, requests: Iterable[Request]) -> None:
        self._add((each.digest(), each.amount or 0) for each in requests)
        _write(self._path, self._amounts)

    def revoke(self) -> None:
        self._amounts = {}
        self._path.unlink(missing_ok=True)
        self._refusal.unlink(missing_ok=True)

    def keep_with(self, run: RunFolder) -> None:
        if self._amounts:
            _write(run.path / _OF_RUN, self._amounts)

    def _line(self, request: Request) -> str:
        value = "" if request.private else f" = {one_line(request.value, 120)}"
        return f"  {request.place(self.project)}: {shown(request.key)}{value} ({request.effect})"

    def _add(self, amounts: Iterable[tuple[str, float]]) -> None:
        for digest, amount in amounts:
            self._amounts[digest] = max(amount, self._amounts.get(digest, amount))


def _stamp(file: str) -> int:
    try:
        return Path(file).stat().st_ctime_ns
    except OSError:
        return 0


def _read(path: Path, kind: type[T]) -> T | None:
    """A record that is missing or damaged trusts nothing."""
    try:
        stored = json.loads(path.read_bytes())
        return TypeAdapter(kind).validate_python(stored)
    except (OSError, ValueError):
        return None


def _write(path: Path, value: object) -> None:
    make_private(path.parent)
    replace_file(path, json.dumps(value).encode())
