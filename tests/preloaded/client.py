"""`client.py SERVER [ARGUMENT]...` has the server run fanfold in its place, and ends as that did."""

import _signal  # These two take a tenth of the time that `signal` and `socket` take to import.
import _socket
import marshal
import os
import sys

ours, theirs = _socket.socketpair()
descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in (theirs.fileno(), 0, 1, 2))
server = _socket.socket(fileno=int(sys.argv[1]))
server.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
theirs.close()
ours.sendall(marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd(), os.umask(0))))  # noqa: PTH109
if (code := int(ours.recv(16))) < 0:
    if -code != _signal.SIGKILL:
        _signal.signal(-code, _signal.SIG_DFL)
    os.kill(os.getpid(), -code)
os._exit(code)
