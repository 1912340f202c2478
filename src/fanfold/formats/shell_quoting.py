"""Putting a value into a shell command as one word of text, whatever quotes surround it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fanfold.core.errors import UsageError

# Stands for a placeholder while the command is scanned. No prompt holds it.
_HOLE = "\0"

_CLOSED = (
    r"\\[^\0\n]|\$\$"
    r"""|\$\{[^\0'"`\\{}()\n]*+\}|\$\(\((?>[\w\s$+*/%-]|\([\w\s$+*/%-]*+\))*+\)\)|`[^\0'"`\\\n#(<]*+`"""
)
_OPENS = r"\\[\0\n]|`|\$\(\(|\$[({\[]"
_IN_DOUBLE = re.compile(rf"{_CLOSED}|{_OPENS}|.", re.DOTALL)
_UNQUOTED = re.compile(rf"{_CLOSED}|{_OPENS}|\$'(?>[^\0'\\]|\\[^\0'])*+'|\$'|\(\(|<<<|<<|\w+|.", re.DOTALL)
_IN_SINGLE = re.compile(".", re.DOTALL)
_PATTERNS = {"": _UNQUOTED, '"': _IN_DOUBLE, "'": _IN_SINGLE}

# Where these end differs between shells, or takes a full parser to tell, so nothing after them is trusted.
_UNSURE = {
    "`": "in or after backticks",
    "${": "in or after ${...}",
    "$((": "in or after arithmetic",
    "$[": "in or after arithmetic",
    "((": "in or after arithmetic",
    "$'": "in or after $'...'",
    "\\\0": "right after a backslash",
    "\\\n": "after a word that is split over lines",
}
# The start of a command whose last word is read as code a second time.
_READ_AGAIN = re.compile(
    r"(?:^\s*(?:(?:then|do|else|[{!])\s+)*(?:eval|trap)\s.*|\b(?:ba|da|k|z)?sh\s+(?:-\S+\s+)*-\w*c\w*\s+|>&\s*)\Z",
    re.DOTALL,
)


def quoted(value: str, inside: str) -> str:
    """`value` for a place that is `inside` a double quote, a single quote, or neither."""
    # Even a plain word gets quotes: bare, `2` joins a `>`, `a=b` assigns, and `x` extends a `$name`.
    escaped = value.replace("'", "'\\''")
    return escaped if inside == "'" else f"{inside}'{escaped}'{inside}"


@dataclass(slots=True)
class _Level:
    """The whole command line, or one `$(...)`. `command` and `word` are where the current ones start."""

    command: int
    word: int
    quote: str = ""
    parentheses: int = 0


def surrounding_quotes(pieces: Sequence[str], names: Sequence[str]) -> list[str]:
    """The quote that is open at each placeholder, `names`, between the `pieces` of a command."""
    quotes: list[str] = []
    for quote, danger in _holes(_HOLE.join(pieces)):
        if danger:
            name = names[len(quotes)]
            raise UsageError(
                "bad_prompt",
                f"{name} cannot be quoted safely {danger}. "
                f'Start the command with `export value={name};` and write "$value" there.',
            )
        quotes.append(quote)
    return quotes


def _holes(text: str) -> Iterator[tuple[str, str]]:
    """For each placeholder: the open quote, and why the place is unsafe if it is."""
    levels = [_Level(0, 0)]
    at, here_document, unsure = 0, False, ""
    while at < len(text) and not unsure:
        level = levels[-1]
        match = _PATTERNS[level.quote].match(text, at)
        assert match
        token, starts_word, at = match[0], at == level.word, match.end()
        if token == _HOLE:
            yield level.quote, _danger(text, at, level)
        elif token == "\\\n" and text[at - 3 : at - 2] in (" ", "\t"):
            level.word = at if starts_word else level.word
        elif token in _UNSURE and level.quote != "'":
            unsure = _UNSURE[token]
        elif token == "\n" and here_document:
            unsure = "in or after a here-document"
        elif token == "$(":
            levels.append(_Level(at, at))
        elif level.quote or token in ("'", '"'):
            level.quote = "" if token == level.quote else level.quote or token
        elif token == "#" and starts_word:
            end = text.find("\n", at) % (len(text) + 1)
            unsure, at = ("in a comment", at) if _HOLE in text[at:end] else ("", end)
        elif token == "case" and starts_word and len(levels) > 1:
            unsure = "after `case` inside $(...)"
        elif token == ")" and not level.parentheses and len(levels) > 1:
            levels.pop()
        elif token in (" ", "\t", "<", ">", "<<", "<<<"):
            here_document |= token == "<<"
            level.word = at
        elif token in ("\n", ";", "&", "|", "(", ")"):
            level.parentheses += (token == "(") - (token == ")")
            level.word = at
            level.command = level.command if text.endswith(">&", 0, at) else at
    if unsure and _HOLE in text[at - 1 :]:
        yield "", unsure


def _danger(text: str, at: int, level: _Level) -> str:
    before, word = text[level.command : level.word], text[level.word : at]
    if re.search(r"<<-?\s*\Z", before) and not before.rstrip().endswith("<<<"):
        return "as the end mark of a here-document"
    if re.match(r"\w+\[[^\]]*\Z", word):
        return "in an array index"
    if _READ_AGAIN.search(before):
        return "in text that a shell reads twice (eval, trap, sh -c, >&)"
    return ""
