"""Printing. Text that came from agents, files or git is made inert on its way to a terminal."""

import json
import os
import sys
from contextlib import suppress

from fanfold.core.errors import FanfoldError
from fanfold.core.text import inert


def say(text: str) -> None:
    print(inert(text), flush=True)


def warn(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def terminal() -> int | None:
    """The descriptor of stderr or else stdout, if that is a terminal."""
    return next(filter(os.isatty, (2, 1)), None)


def ring_bell() -> None:
    if descriptor := terminal():
        with suppress(OSError):  # The terminal has gone.
            os.write(descriptor, b"\a")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None), flush=True)


def print_value(value: object) -> None:
    """Print a run's value in readable form."""
    if value is not None:
        say(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False))


def print_error(error: FanfoldError, *, as_json: bool) -> None:
    warn(f"fanfold: {error.message}")
    if as_json:
        print_json({"error": {"code": error.code, "message": error.message}})


def print_exactly(data: bytes) -> None:
    """Unchanged into a file or pipe, so that patches and checksums hold. Made inert for a terminal."""
    sys.stdout.buffer.write(inert(data.decode(errors="replace")).encode() if sys.stdout.isatty() else data)
    sys.stdout.buffer.flush()


def log_to_stderr() -> None:
    """Log to stderr, redacted. Call it before anything takes secrets out of the environment."""
    import logging

    from fanfold.core.secrets import Redactor

    redact = Redactor()

    class RedactingFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return inert(redact(super().format(record)))

    (handler := logging.StreamHandler()).setFormatter(RedactingFormatter())
    logging.getLogger("fanfold").addHandler(handler)
