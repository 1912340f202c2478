"""Which checkout a run belongs to, wherever that checkout has been moved. It all blocks.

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
    """Of each folder that has been this checkout, earliest first. No copy has its original's stamp."""

    @property
    def is_there(self) -> bool:
        return _read_token(Path(self.path))[0] == self.token


@dataclass(frozen=True, slots=True)
class Owner:
    key: str
    """Empty if all that is known is that the run's checkout has left `root`."""
    root: str
    """The top of the checkout when the run started."""
    guessed: bool = False
    """Then a checkout that holds the run's refs may still take it."""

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
    """The record of the checkout that is now at `project`. Hold `changing`."""
    token, stamp = _read_token(project)
    records = (load(path.stem) for path in sorted((home() / "checkouts").glob("*.json")) if token)
    kin = [record for record in records if record and record.token == token]
    here = [record for record in kin if record.path == str(project)]
    stamped = [record for record in kin if stamp in record.stamps]
    found = (
        [record for record in stamped if record in here]
        or [record for record in stamped if _read_token(Path(record.path)) != (token, stamp)]  # Renamed.
        or here  # Restored from a backup.
        or [record for record in kin if not record.is_there]  # Moved between disks: copied, then deleted.
    )
    return found[0] if found else None


def update(record: Checkout, project: Path) -> Checkout:
    """Note that it is at `project`. Copies that stood in for it are forgotten. Hold `changing`."""
    stamp = _read_token(project)[1]
    earlier = takewhile(stamp.__ne__, record.stamps)
    now = replace(record, path=str(project), stamps=(*earlier, stamp))
    return record if now == record else _save(now)


def register(project: Path, key: str) -> Checkout | None:
    """Record the checkout at `project` as `key`. None if it cannot hold a token. Hold `changing`."""
    if not (folder := git_folder(project)):
        return None
    if not _read_token(project)[0]:
        with suppress(OSError):
            replace_file(folder / _TOKEN, f"{secrets.token_hex(16)}\n".encode())
    token, stamp = _read_token(project)
    return _save(Checkout(key, str(project), token, (stamp,))) if token else None


@contextmanager
def changing() -> Iterator[None]:
    with (make_private(home() / "checkouts") / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _save(record: Checkout) -> Checkout:
    replace_file(home() / "checkouts" / f"{record.key}.json", json.dumps(asdict(record)).encode())
    return record


def _read_token(project: Path) -> tuple[str, str]:
    """The token, and a stamp of inodes and time of change that a rename keeps. Or empty strings."""
    with suppress(OSError):
        if (folder := git_folder(project)) and (file := folder / _TOKEN).is_file():
            status = file.stat()
            stamp = f"{folder.stat().st_ino}-{status.st_ino}-{status.st_ctime_ns}"
            return file.read_text(errors="replace").strip(), stamp
    return "", ""
