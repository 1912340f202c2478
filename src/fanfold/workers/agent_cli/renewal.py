"""The process that renews a login. It is the only one that may finish after fanfold has died.

It has no sandbox and no guardian, and is no descendant of fanfold, so nothing that ends a run can come
between spending the refresh token and saving the next one. It reads a pickled request, and writes a pickled
result.
"""

import fcntl
import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress

from fanfold.core.codes import Code
from fanfold.core.values import Json, Reason
from fanfold.workers.agent_cli.login import RENEWAL_SECONDS, Request, Token

LOCK = "fanfold-login.lock"
"""Beside the login, so that every run shares it. It says when the last renewal was, and what it left."""
_ROOM = 2**16


def is_needed(request: Request, saved: Token | None, last: Json, now: float) -> bool:
    """`last` is what the lock says. Another agent, run or session of the user's may have been first."""
    at = last.get("at", 0)
    if not saved:  # It cannot be read, as in a keyring.
        return not (request.refused_since or now) < at < now
    if saved != request.stale:
        return False
    if request.refused_since or last.get("left") != _digest(saved):
        return True
    # A token that was due from the start serves until it expires, or it would be renewed without end.
    return at < saved.expires_at < now or saved.expires_at - at > request.login.margin


def renew(request: Request) -> Reason | None:
    login = request.login
    with (login.folder() / LOCK).open("a+") as lock:
        signal.alarm(3 * RENEWAL_SECONDS)  # Any program that can read the lock can hold it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.alarm(0)
        lock.seek(0)
        saved, last = login.saved(), {}
        with suppress(ValueError):
            last = json.load(lock)
        if request.stale and not saved:
            return login.refused()
        if not is_needed(request, saved, last, time.time()):
            return None
        with tempfile.TemporaryFile(dir=login.folder()) as room:
            room.write(bytes(_ROOM))  # On a full disk, fail before the token is spent.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as no_project, chdir(no_project):
            failure = login.renew(saved)
        if not failure:
            lock.truncate(0)
            json.dump({"at": time.time(), "left": _digest(login.saved())}, lock)
        return failure


def _digest(token: Token | None) -> str | None:
    return hashlib.sha256(token.value.encode()).hexdigest() if token else None


def main() -> None:
    request: Request = pickle.load(sys.stdin.buffer)
    login = request.login
    if os.fork():
        os._exit(0)
    try:
        failure = renew(request)
    except subprocess.TimeoutExpired:
        failure = login.unreachable(f"no answer in {RENEWAL_SECONDS} s")
    except OSError as error:
        failure = Reason(Code.CREDENTIALS, f"{login.program}'s login is due, and cannot be saved: {error}")
    pickle.dump(failure, sys.stdout.buffer)


if __name__ == "__main__":
    main()
