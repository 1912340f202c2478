"""Imports fanfold, then forks a `python -m fanfold` for each client that writes to its stdin, a socket."""

import atexit
import gc
import marshal
import os
import re
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from importlib import import_module
from pkgutil import walk_packages

_USED = re.compile(
    r"fanfold\.(cli|runs|fleet|executor|flows|models|workers|tools)\b(?!.*(acp|mcp|spans|hook))"
)


def preload():
    import fanfold
    from fanfold.models import prices

    for module in walk_packages(fanfold.__path__, "fanfold."):
        if _USED.match(module.name):
            import_module(module.name)
    import_module("openai.resources.chat")
    prices.load()
    assert "opentelemetry.trace" not in sys.modules, "Its presence turns tracing on."


def accept():
    """Returns in a fork for each client, with the client's socket and standard streams."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as clients:
        while descriptors := socket.recv_fds(clients, 1, 4)[1]:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for each in descriptors:
                os.close(each)
    os._exit(0)


def supervise(pid, client):
    """Tell the client how the command ended. If the client is killed first, so is the command."""
    try:
        if client in select.select([os.pidfd_open(pid), client], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
        os.write(client, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def become_command(client, *streams):
    with open(client, "rb", closefd=False) as request:
        args, env, folder, umask = marshal.load(request)
    if pid := os.fork():
        supervise(pid, client)
    os.close(client)
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Python's own were made for other kinds of file, and have noted whether those can seek.
    sys.stdin = sys.__stdin__ = open(0, errors=sys.stdin.errors, closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    os.umask(umask)
    tempfile.tempdir = None
    sys.dont_write_bytecode = bool(env.get("PYTHONDONTWRITEBYTECODE"))
    sys.argv[1:] = args
    sys.path.insert(0, folder)


gc.disable()
preload()
gc.freeze()
gc.enable()
become_command(*accept())
try:
    runpy.run_module("fanfold", run_name="__main__", alter_sys=True)
except SystemExit as ending:
    if not isinstance(ending.code, int):
        raise
    # All of Python's exit but taking the modules apart, which would copy each page that is shared.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(ending.code)
