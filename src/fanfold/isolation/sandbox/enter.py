"""Runs one command inside the namespaces of a place that bubblewrap has set up.

Usage: `python -I -S enter.py PID MOUNTS KEEP FOLDER PROGRAM [ARGUMENT]...`. PID is the first process of the
place, MOUNTS the inode of its mount namespace, KEEP the mask of capabilities that root keeps, and FOLDER
where the command starts.

A bubblewrap for each command would give each its own processes and loopback, and end both with it.
This runs for every command: it imports little.
"""

import _signal as signal  # type: ignore[import-not-found]
import ctypes
import os
import sys

NS_GET_USERNS = 0xB701
PR_SET_DUMPABLE, PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 4, 24, 36, 38
CAPABILITY_VERSION_3 = 0x20080522
LANDLOCK_CREATE_RULESET, LANDLOCK_RESTRICT_SELF, LANDLOCK_SCOPE_ABSTRACT_SOCKETS = 444, 446, 1

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def join(pid: str, mounts: int, folder: str) -> None:
    kinds = ("ipc", "net", "pid", "mnt", "user")
    theirs = {kind: os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds}
    if os.fstat(theirs["mnt"]).st_ino != mounts:
        raise OSError("it has ended")
    inside = {os.stat(f"/proc/self/ns/{kind}").st_ino for kind in kinds}  # noqa: PTH116
    # For an ordinary user, bubblewrap mounts in one user namespace and runs in a second one below it.
    for namespace in (checked(libc.ioctl(theirs["mnt"], NS_GET_USERNS)), *theirs.values()):
        if (inode := os.fstat(namespace).st_ino) not in inside:
            checked(libc.setns(namespace, 0))
            inside.add(inode)
        os.close(namespace)
    os.chdir(folder)


def drop_capabilities(keep: int) -> None:
    for number in range(64):
        if not keep >> number & 1:
            libc.prctl(PR_CAPBSET_DROP, number, 0, 0, 0)
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    checked(libc.capset(header, (ctypes.c_uint32 * 6)(keep, keep)))
    checked(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    # Otherwise /proc would lead through this process to the interpreter's files, on their writable mount.
    checked(libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))


def close_abstract_sockets() -> None:
    """They belong to the network namespace, and X11 and D-Bus listen on them. It needs Linux 6.12."""
    wanted = (ctypes.c_uint64 * 3)(0, 0, LANDLOCK_SCOPE_ABSTRACT_SOCKETS)
    if (ruleset := libc.syscall(LANDLOCK_CREATE_RULESET, wanted, ctypes.c_size_t(24), 0)) >= 0:
        checked(libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0))
        os.close(ruleset)


def supervise(argv: list[str], status_pipe: int) -> None:
    """Start the command as a subreaper, so that its orphans stay descendants of the guardian."""
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        command = os.posix_spawnp(
            argv[0], argv, os.environ, setpgroup=0, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
    except OSError as error:
        os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
        os.write(status_pipe, b"127")
        return
    try:
        while True:
            pid, status = os.wait()
            if pid == command:
                libc.dprintf(
                    status_pipe, b"%d", os.waitstatus_to_exitcode(status)
                )  # Nobody may be listening.
    except ChildProcessError:
        return


def main(pid: str, mounts: str, keep: str, folder: str, *argv: str) -> int:
    try:
        join(pid, int(mounts), folder)
        drop_capabilities(int(keep))
        close_abstract_sockets()
        read_end, status_pipe = os.pipe()
        child = os.fork()  # Only a child is in the new PID namespace.
    except OSError as error:
        os.write(2, f"fanfold: could not enter the sandbox: {error}\n".encode())
        return 127
    if child == 0:
        supervise(list(argv), status_pipe)
        return 0
    os.close(status_pipe)
    code = int(os.read(read_end, 16) or -signal.SIGKILL)
    if code < 0:
        libc.signal(-code, None)
        os.kill(os.getpid(), -code)
    return code


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
