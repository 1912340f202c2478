"""Standard output and error whose reader may go away, as `head` does."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

CLOSED_PIPE = 141  # What a shell reports for SIGPIPE.


class _Output(io.FileIO):
    """Discards output once the reader has gone. Raising from an arbitrary `print` would abort the run."""

    closed_by_reader = False

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _discard(self.fileno())  # Or Python fails again as it exits, with code 120.
            if not isinstance(error, ConnectionError):
                raise
            self.closed_by_reader = True
            return super().write(data)


def reader_left(stream: TextIO) -> bool:
    raw = getattr(getattr(stream, "buffer", None), "raw", None)
    return isinstance(raw, _Output) and raw.closed_by_reader


@contextmanager
def tolerating_closed_pipes() -> Iterator[None]:
    """Wraps code that calls `sys.exit`. If stdout was closed early, exit code 0 becomes `CLOSED_PIPE`."""
    streams = sys.stdout, sys.stderr = _reopen(sys.stdout, 1), _reopen(sys.stderr, 2)
    try:
        yield
    except SystemExit as ending:
        try:
            for stream in streams:
                if not stream.closed:
                    stream.flush()
        except OSError:
            sys.exit(ending.code or 1)
        if not ending.code and reader_left(streams[0]):
            sys.exit(CLOSED_PIPE)
        raise


def _reopen(stream: TextIO | None, descriptor: int) -> TextIO:
    if stream is None:  # Closed by `>&-`.
        _discard(descriptor)
    raw = _Output(descriptor, "w", closefd=False)
    by_line = descriptor == 2 or raw.isatty() or getattr(stream, "write_through", False)
    encoding = stream.encoding if stream else None
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "replace", line_buffering=by_line)


def _discard(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
