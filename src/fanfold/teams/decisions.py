"""A team's decisions, as text for its members and as entries in the project's decisions.md."""

import re
import shlex

from fanfold.core.events import Decided
from fanfold.core.team_board import Board
from fanfold.core.values import RECEIPTS_CHARS

FILE = "decisions.md"


def decisions_of(board: Board) -> str:
    text = "\n".join(map(_line, board.decisions.values()))
    return text and f"The team's decisions:\n{text[-RECEIPTS_CHARS:]}"


def append_command(board: Board) -> str:
    """A shell command that appends each decision that the file lacks."""
    quoted = ((shlex.quote(_pattern(each)), shlex.quote(_line(each))) for each in board.decisions.values())
    adding = (f"grep -qiE -e {pattern} {FILE} || printf '%s\\n' {line} >> {FILE}" for pattern, line in quoted)
    start = f"[ -s {FILE} ] || printf '# Decisions\\n\\n' > {FILE}"
    ended = f'[ -z "$(tail -c 1 {FILE})" ] || echo >> {FILE}'
    return "\n".join(["# Record the team's decisions", start, ended, *adding])


def _line(decision: Decided) -> str:
    return f"- {decision.what} ({decision.by}{f': {decision.why}' if decision.why else ''})"


def _pattern(decision: Decided) -> str:
    """A grep pattern for an entry with the same `decision_key`, by any author."""
    words = (re.sub(r"[.[\\()*+?{|^$]", r"\\\g<0>", word) for word in decision.what.rstrip(".! ").split())
    return rf"^ *[-*] +{' +'.join(words)}[.!]*( +\([a-z0-9-]+(: .*)?\))?[[:space:]]*$"
