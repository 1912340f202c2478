"""A team's decisions, as its members are told them and as the project keeps them."""

import re
import shlex

from fanfold.core.events import Decided
from fanfold.core.team_board import Board
from fanfold.core.values import RECEIPTS_CHARS

FILE = "decisions.md"


def decisions_of(board: Board) -> str:
    text = "\n".join(map(_line, board.decisions.values()))
    return text and f"The team's decisions:\n{text[-RECEIPTS_CHARS:]}"


def recording(board: Board) -> str:
    """A command that adds to the file each decision that it lacks."""
    quoted = ((shlex.quote(_pattern(each)), shlex.quote(_line(each))) for each in board.decisions.values())
    adding = (f"grep -qiE -e {pattern} {FILE} || printf '%s\\n' {line} >> {FILE}" for pattern, line in quoted)
    start = f"[ -s {FILE} ] || printf '# Decisions\\n\\n' > {FILE}"
    ended = f'[ -z "$(tail -c 1 {FILE})" ] || echo >> {FILE}'
    return "\n".join(["# Record the team's decisions", start, ended, *adding])


def _line(decision: Decided) -> str:
    return f"- {decision.what} ({decision.by}{f': {decision.why}' if decision.why else ''})"


def _pattern(decision: Decided) -> str:
    """For grep: an entry that `decision_key` takes for the same one, whoever made it."""
    words = (re.sub(r"[.[\\()*+?{|^$]", r"\\\g<0>", word) for word in decision.what.rstrip(".! ").split())
    return rf"^ *[-*] +{' +'.join(words)}[.!]*( +\([a-z0-9-]+(: .*)?\))?[[:space:]]*$"
