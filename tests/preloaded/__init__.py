"""Starting `python -m fanfold` as a fork of a process that has done the imports: most of a short run's CPU.

A fork gets the command's arguments, environment, folder, umask and standard streams, and exits as usual.
It does not get its parent, signals, limits or entries in /proc, and it has the server's hash seed.
A test of those, or of what is imported, runs `FANFOLD` itself.
"""

import atexit
import os
import socket
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

FANFOLD = [sys.executable, "-m", "fanfold"]
_PROGRAMS = Path(__file__).parent
_OWN_ENV = dict(os.environ)
_starting = threading.Lock()


def run_fanfold(*args, **options):
    """`subprocess.run` of fanfold, with its output captured as text."""
    options = {"input": "", "capture_output": True, "text": True, **options}
    if not _can_fork(options):
        return subprocess.run([*FANFOLD, *map(str, args)], **options)
    with _starting:
        server = _server().fileno()
    client = [sys.executable, "-I", "-S", _PROGRAMS / "client.py", str(server)]
    return subprocess.run([*client, *map(str, args)], pass_fds=[server], **options)


def _can_fork(options):
    """Not with an option that stops at the client, or a variable that Python reads only as it starts."""
    return (
        sys.platform == "linux"
        and options.keys() <= {"input", "capture_output", "text", "cwd", "env", "timeout"}
        and not any(
            name.startswith(("PYTHON", "LANG", "LC_", "SSL_", "TZ"))
            and value not in (_OWN_ENV.get(name), "C.UTF-8")
            for name, value in options.get("env", os.environ).items()
        )
    )


@cache
def _server():
    """The socket to a server, which ends when that is closed."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAMS / "server.py"],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            cwd="/",
            env={"LANG": "C.UTF-8", "HOME": os.devnull, "PYTHONDONTWRITEBYTECODE": "1"},
            start_new_session=True,
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours
