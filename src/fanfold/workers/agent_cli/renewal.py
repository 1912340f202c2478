"""The process that renews a login. It is the only one that may finish after fanfold has died.

It has no sandbox and no guardian, and is no descendant of fanfold, so nothing that ends a run can come
between spending the refresh token and saving the next one. It reads a pickled request, and writes a pickled
result.
"""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir

from fanfold.core.codes import Code
from fanfold.core.values import Reason
from fanfold.workers.agent_cli.login import RENEWAL_SECONDS, Login, Token

LOCK = "fanfold-login.lock"
"""Beside the login, so that every run shares it. It holds the time of the last renewal."""
_ROOM = 2**16


def renew(login: Login, stale: Token | None, since: float) -> Reason | None:
    """Renew `stale`, unless someone has replaced it, or renewed the login after `since`."""
    with (login.folder() / LOCK).open("a+") as lock:
        signal.alarm(3 * RENEWAL_SECONDS)  # Any program that can read the lock can hold it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.alarm(0)
        lock.seek(0)
        last, saved = float(lock.read() or 0), login.saved()
        if (saved and saved != stale) or (not saved and since < last < time.time()):
            return None
        if stale and not saved:
            return login.refused()
        with tempfile.TemporaryFile(dir=login.folder()) as room:
            room.write(bytes(_ROOM))  # On a full disk, fail before the token is spent.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as no_project, chdir(no_project):
            failure = login.renew(saved)
        if not failure:
            lock.truncate(0)
            lock.write(str(time.time()))
        return failure


def main() -> None:
    login, stale, since = pickle.load(sys.stdin.buffer)
    if os.fork():
        os._exit(0)
    try:
        failure = renew(login, stale, since)
    except subprocess.TimeoutExpired:
        failure = login.unreachable(f"no answer in {RENEWAL_SECONDS} s")
    except OSError as error:
        failure = Reason(Code.CREDENTIALS, f"{login.program}'s login is due, and cannot be saved: {error}")
    pickle.dump(failure, sys.stdout.buffer)


if __name__ == "__main__":
    main()
