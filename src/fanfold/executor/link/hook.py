"""The command that an agent CLI runs as a hook. It passes stdin to the worker, and prints the answer.

Usage: `python -I -S hook.py`, with FANFOLD_LINK set. If no answer comes it exits 2, which stops the call.
"""

import os
import socket
import sys


def main() -> int:
    address, _, token = os.environ.get("FANFOLD_LINK", "").rpartition("#")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            event = sys.stdin.buffer.read().replace(b"\n", b" ")
            connection.sendall(f"{token} hook\n".encode() + event + b"\n")
            answer = connection.makefile("rb").readline()
    except OSError:
        answer = b""
    if not answer.endswith(b"\n"):
        print("fanfold could not be asked whether this call is allowed.", file=sys.stderr)
        return 2
    sys.stdout.buffer.write(answer)
    return 0


if __name__ == "__main__":
    sys.exit(main())
