"""Reading and decoding key presses from the terminal."""

import codecs
import os
import re
import select
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_KEY = re.compile(r"\x1b\[200~(.*?)\x1b\[201~|\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|.", re.DOTALL)
_UNFINISHED = re.compile(r"\x1b\[200~(?!.*\x1b\[201~).*\Z|\x1b(?:\[[0-?]*|O)?\Z", re.DOTALL)
_SEQUENCES = {
    "up": ["\x1b[A", "\x1bOA"],
    "down": ["\x1b[B", "\x1bOB"],
    "home": ["\x1b[H", "\x1bOH", "\x1b[1~"],
    "end": ["\x1b[F", "\x1bOF", "\x1b[4~"],
    "page up": ["\x1b[5~"],
    "page down": ["\x1b[6~"],
    "escape": ["\x1b"],
    "enter": ["\r", "\n"],
    "backspace": ["\x7f", "\b"],
    "clear": ["\x15"],
}
_NAMES = {sequence: name for name, sequences in _SEQUENCES.items() for sequence in sequences}


class Pasted(str):
    """Text that was pasted. None of it is a command, and its line breaks send nothing."""


def keys_in(text: str) -> list[str]:
    """Printable characters as they are, other keys by name. Those with no name are dropped."""
    keys: list[str] = []
    for found in _KEY.finditer(text):
        if found[1] is not None:
            keys.append(Pasted("\n".join(found[1].splitlines())))
        elif key := _NAMES.get(found[0]) or (found[0].isprintable() and found[0]):
            keys.append(key)
    return keys


class Keyboard:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._incomplete = ""

    def read(self, seconds: float) -> list[str]:
        """Raises `EOFError` once the terminal has gone."""
        if not select.select([sys.stdin], [], [], seconds)[0]:
            if self._incomplete.startswith("\x1b[200~"):  # A paste may pause, as over a slow link.
                return []
            incomplete, self._incomplete = self._incomplete, ""
            return keys_in(incomplete) if incomplete == "\x1b" else []
        if not (data := os.read(sys.stdin.fileno(), 2**16)):
            raise EOFError
        text = self._incomplete + self._decoder.decode(data)
        rest = _UNFINISHED.search(text)
        self._incomplete = rest[0] if rest else ""
        return keys_in(text.removesuffix(self._incomplete))


@contextmanager
def keyboard() -> Iterator[Keyboard]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    print("\x1b[?2004h", end="", flush=True)  # Turn on bracketed paste.
    try:
        yield Keyboard()
    finally:
        with suppress(termios.error, OSError):
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
            print("\x1b[?2004l", end="", flush=True)
