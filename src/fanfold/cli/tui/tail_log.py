"""What runs in an agent's pane: its log as it grows, made inert, for as long as the view is open."""

import codecs
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from fanfold.core.text import inert

_POLL_SECONDS = 0.2
_BACKLOG_BYTES = 2**14


def follow(view: int, path: Path, title: str) -> None:
    decoder, size = codecs.getincrementaldecoder("utf-8")("replace"), None
    offset = max(path.stat().st_size - _BACKLOG_BYTES, 0) if path.exists() else 0
    text = ""
    while True:
        os.kill(view, 0)
        news = b""
        with suppress(FileNotFoundError), path.open("rb") as log:
            log.seek(offset)
            news = log.read()
        offset += len(news)
        text = (text + decoder.decode(news))[-_BACKLOG_BYTES:]
        if size != (size := os.get_terminal_size()) or news:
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
