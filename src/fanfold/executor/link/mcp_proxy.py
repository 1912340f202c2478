"""The MCP server that an agent CLI starts. It only joins its stdin and stdout to the agent's link.

Usage: `python -I -S mcp_proxy.py`, with FANFOLD_LINK set. One runs for every CLI agent: it imports little.
"""

import os
import signal
import socket
import sys
import threading

CHUNK = 2**16


def forward_stdin(connection: socket.socket) -> None:
    try:
        while data := os.read(0, CHUNK):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    except OSError:
        return  # The run has closed the socket, which the main thread sees too.


def main() -> None:
    # An attempt is ended by signalling all its processes. If this one exited first, the CLI would see its
    # call fail, and pay for another turn. So it exits only when the CLI does.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    address, _, token = os.environ.get("FANFOLD_LINK", "").rpartition("#")
    try:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        connection.sendall(f"{token} mcp\n".encode())
        threading.Thread(target=forward_stdin, args=[connection], daemon=True).start()
        while data := connection.recv(CHUNK):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except OSError as error:
        sys.exit(f"fanfold: cannot reach the run through FANFOLD_LINK: {error}")


if __name__ == "__main__":
    main()
