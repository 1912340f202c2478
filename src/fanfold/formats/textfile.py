"""A file that a person wrote, as text, and the limits and errors that every reader shares."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from fanfold.core.errors import UsageError
from fanfold.core.task import MAX_TASKS
from fanfold.core.text import one_line

MAX_BYTES = 32 * 2**20
MAX_NESTING = 50
# A value of two bytes takes a hundred in memory.
MAX_VALUES = 3_000_000
# Shared context and the prompt of a map are repeated in every task, so a small file can multiply.
MAX_CHARS = 256 * 2**20

TOO_MANY = f"More than {MAX_TASKS:,} tasks. Split them over several runs."
TOO_FULL = f"More than {MAX_VALUES:,} values. Leave out those that no task needs."
TOO_DEEP = f"Nested more than {MAX_NESTING} levels deep. Flatten it."
TOO_LONG = f"The tasks come to more than {MAX_CHARS // 2**20} MiB of text. Shorten the text that they share."

# Each further legacy encoding would be mistaken for one of these in short files.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp949", "cp1252"]
_MOST_CHAOS = 0.75  # Lists full of markup score below this; binary data and mojibake mostly above.
_OFFICE = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PASTED = {
    "^```": "This line is a Markdown code fence: delete it.",
    "\xa0": "This line has a no-break space: type a plain one.",
    "[\u201c\u201d]": "This line has curly quotes: type straight ones.",
}


class FileError(UsageError):
    """A fault on one line of a file."""

    line: int


def fault(name: str, line: int, message: str) -> FileError:
    error = FileError("bad_file", one_line(f"{name}:{line}: {message}", 2000))
    error.line = line
    return error


@dataclass(frozen=True, slots=True)
class TextFile:
    """Lines of `text` end in a line feed, whatever they ended in on disk."""

    name: str
    text: str

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    def fault(self, line: int, message: str) -> FileError:
        return fault(self.name, line, message)

    def syntax_fault(self, line: int, message: str) -> FileError:
        """A parser's complaint, with the cause if the line holds one that pasting leaves behind."""
        text = next(islice(self.lines(), line - 1, None), "")
        causes = [cause for pattern, cause in _PASTED.items() if re.search(pattern, text)]
        return self.fault(line, " ".join([message, *causes]))

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def lines(self) -> Iterator[str]:
        """One at a time, with their ends. `splitlines` would also split at form feeds and the like."""
        start = 0
        while start < len(self.text):
            end = self.text.find("\n", start) + 1 or len(self.text)
            yield self.text[start:end]
            start = end


def read_text(path: str, most: int = MAX_BYTES, samples: int = 5) -> TextFile:
    """The file at `path`, or standard input for `-`. Nearly all the time goes to `samples` of its text."""
    name = "<stdin>" if path == "-" else path
    data = _read_bytes(path, name, most)
    if data.startswith(_OFFICE):
        raise fault(name, 1, "This is an Excel, Word or zip file. Save it as CSV or plain text.")
    readings = from_bytes(
        data, steps=samples, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # Readings come best first, but by how much they look like prose: "1 →" in UTF-8 ranks below its mojibake,
    # and a short file of any encoding below the few ideographs that its bytes spell in UTF-16.
    best = max(
        readings, key=lambda one: (_is_certain(one), "\n" in str(one) or "\r" in str(one)), default=None
    )
    if best is None or (best.chaos > _MOST_CHAOS and not _is_certain(best)):
        raise fault(name, 1, "This is binary data, or text in an unknown encoding. Save it as UTF-8 text.")
    file = TextFile(name, str(best).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    if (nul := file.text.find("\0")) >= 0:
        raise file.fault(file.line_at(nul), "This is binary data: it has a NUL byte. Save it as UTF-8 text.")
    return file


def _is_certain(reading: CharsetMatch) -> bool:
    return reading.bom or ("utf_8" in reading.could_be_from_charset and "\0" not in str(reading))


def _read_bytes(path: str, name: str, most: int) -> bytes:
    if path == "-" and sys.stdin is None:
        raise fault(name, 1, "Standard input is closed. Pipe the text in, or name a file.")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as stream:
            data = stream.read(most + 1)
    except IsADirectoryError:
        raise fault(name, 1, "This is a folder. Name a file in it.") from None
    except FileNotFoundError:
        raise UsageError(
            "bad_file", one_line(f"There is no file {name}. {_instead(Path(path))}", 2000)
        ) from None
    except OSError as error:
        raise fault(name, 1, f"{error.strerror}. Check the path and its permissions.") from None
    if len(data) > most:
        raise fault(name, 1, f"Larger than {most // 2**20} MiB. Split it into several files.")
    return data


def _instead(missing: Path) -> str:
    if close := get_close_matches(missing.name, [path.name for path in missing.parent.glob("*")], 1, 0.8):
        return f"Did you mean {missing.with_name(close[0])}?"
    return "If those words are a task, put -t before them." if " " in str(missing) else "Check the path."
