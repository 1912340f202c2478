"""The program in an agent's tmux pane: it follows the log until the `attach` process exits."""

import codecs
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from fanfold.core.text import inert

_POLL_SECONDS = 0.2
_BACKLOG_BYTES = 2**14


def follow(parent_pid: int, path: Path, title: str) -> None:
    decoder, size = codecs.getincrementaldecoder("utf-8")("replace"), None
    offset = max(path.stat().st_size - _BACKLOG_BYTES, 0) if path.exists() else 0
    text = ""
    while True:
        os.kill(parent_pid, 0)  # Raises once that process has exited.
        data = b""
        with suppress(FileNotFoundError), path.open("rb") as log:
            log.seek(offset)
            data = log.read()
        offset += len(data)
        text = (text + decoder.decode(data))[-_BACKLOG_BYTES:]
        previous_size, size = size, os.get_terminal_size()
        if data or size != previous_size:
            # The title stays on the first line, and the log scrolls in the region below it.
            heading = (
                f"\x1b[r\x1b[H\x1b[J\x1b[7m {title[: size.columns - 2]} \x1b[m\x1b[2;{size.lines}r\x1b[2;1H"
            )
            lines = inert(text).splitlines()[-size.lines :]
            print(heading + "\n".join(lines), end="", flush=True)
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with suppress(ProcessLookupError, KeyboardInterrupt):
        follow(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
