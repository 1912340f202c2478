"""A run as one file: the page, with the answers that it would have asked a server for."""

from fanfold.core.secrets import Redactor, throughout
from fanfold.runs.repository import prepare_export
from fanfold.store.runs import RunFolder
from fanfold.web.excerpts import TEXT_BYTES
from fanfold.web.page import page
from fanfold.web.run_view import RunView, StateText

MOST_AGENTS = 2_000
ALL_TEXT_BYTES = 16 * 2**20
_TEXTS_AN_AGENT = 7  # Its prompt, answer, value, reason, transcript, output and diff.


def export(folder: RunFolder, words: StateText) -> bytes:
    prepare_export(folder)
    view = RunView(folder, words)
    whole = view.changes()
    assert whole
    whole["agents"] = whole["agents"][:MOST_AGENTS]
    share = min(TEXT_BYTES, ALL_TEXT_BYTES // (_TEXTS_AN_AGENT * len(whole["agents"]) or 1))
    answers = {"diff": view.diff(None)}
    for agent in (row["id"] for row in whole["agents"]):
        answers |= {
            f"agents/{agent}": view.details(agent, share),
            f"agents/{agent}/log": view.log(agent, limit=share),
            f"agents/{agent}/output": view.output(agent, share),
            f"agents/{agent}/diff": view.diff(agent, share),
        }
    # Prompts and diffs are stored as they were written, and this file is made to be passed on.
    return page(throughout({"changes": whole, "answers": answers}, Redactor())).encode(errors="replace")
