"""Identifying a checkout after it has been moved or copied. Every function blocks.

A checkout is known by a random token in its git folder. A copy has the same token, so the state folder also
records where each checkout was last seen. Each run names its checkout in a file beside its journal.
"""

import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from pathlib import Path

from fanfold.store.home import git_folder, home, make_private, replace_file

_TOKEN = "fanfold-id"
_OWNER = "checkout.json"


@dataclass(frozen=True, slots=True)
class Checkout:
    key: str
    """The name of its folder of shared state."""
    path: str
    token: str
    stamps: tuple[str, ...]
    """One for each folder that has been this checkout, earliest first. A copy gets a different stamp."""

    @property
    def still_at_path(self) -> bool:
        return _read_token(Path(self.path))[0] == self.token


@dataclass(frozen=True, slots=True)
class Owner:
    key: str
    """Empty if all that is known is that the run's checkout has left `root`."""
    root: str
    """The top of the checkout when the run started."""
    guessed: bool = False
    """If true, a checkout that holds the run's refs may still claim the run."""

    @classmethod
    def of(cls, run: Path) -> "Owner | None":
        try:
            found = json.loads((run / _OWNER).read_bytes())
            return cls(str(found["key"]), str(found["root"]), bool(found["guessed"]))
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def write(self, run: Path) -> None:
        with suppress(FileNotFoundError):  # The run has just been cleaned.
            replace_file(run / _OWNER, json.dumps(asdict(self)).encode())


def path_key(project: Path | str) -> str:
    return hashlib.sha256(os.fsencode(project)).hexdigest()[:12]


def shared_folder(key: str) -> Path:
    return home() / "projects" / key


def load(key: str) -> Checkout | None:
    try:
        found = json.loads((home() / "checkouts" / f"{key}.json").read_bytes())
        return Checkout(key, str(found["path"]), str(found["token"]), tuple(found["stamps"]))
    except (OSError, ValueError, LookupError, TypeError):
        return None


def find(project: Path) -> Checkout | None:
    """The record of the checkout that is now at `project`. The caller holds `registry_lock`."""
    token, stamp = _read_token(project)
    records = (load(path.stem) for path in sorted((home() / "checkouts").glob("*.json")) if token)
    same_token = [record for record in records if record and record.token == token]
    here = [record for record in same_token if record.path == str(project)]
    stamped = [record for record in same_token if stamp in record.stamps]
    found = (
        [record for record in stamped if record in here]
        or [record for record in stamped if _read_token(Path(record.path)) != (token, stamp)]  # Renamed.
        or here  # Restored from a backup.
        or [
            record for record in same_token if not record.still_at_path
        ]  # Moved between disks: copied, then deleted.
    )
    return found[0] if found else None


def update(record: Checkout, project: Path) -> Checkout:
    """Record its new path, and forget copies that were mistaken for it. The caller holds `registry_lock`."""
    stamp = _read_token(project)[1]
    earlier = takewhile(stamp.__ne__, record.stamps)
    now = replace(record, path=str(project), stamps=(*earlier, stamp))
    return record if now == record else _save(now)


def register(project: Path, key: str) -> Checkout | None:
    """Register it as `key`. None if no token can be written to it. The caller holds `registry_lock`."""
    if not (folder := git_folder(project)):
        return None
    if not _read_token(project)[0]:
        with suppress(OSError):
            replace_file(folder / _TOKEN, f"{secrets.token_hex(16)}\n".encode())
    token, stamp = _read_token(project)
    return _save(Checkout(key, str(project), token, (stamp,))) if token else None


@contextmanager
def registry_lock() -> Iterator[None]:
    with (make_private(home() / "checkouts") / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _save(record: Checkout) -> Checkout:
    replace_file(home() / "checkouts" / f"{record.key}.json", json.dumps(asdict(record)).encode())
    return record


def _read_token(project: Path) -> tuple[str, str]:
    """The token, and a stamp of inodes and ctime that survives a rename but not a copy. Empty if none."""
    with suppress(OSError):
        if (folder := git_folder(project)) and (file := folder / _TOKEN).is_file():
            status = file.stat()
            stamp = f"{folder.stat().st_ino}-{status.st_ino}-{status.st_ctime_ns}"
            return file.read_text(errors="replace").strip(), stamp
    return "", ""
