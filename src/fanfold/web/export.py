"""A run as one HTML file: the page, with the responses that it would have fetched from a server."""

from fanfold.core.secrets import Redactor, redact_values
from fanfold.runs.repository import prepare_export
from fanfold.store.runs import RunFolder
from fanfold.web.excerpts import TEXT_BYTES
from fanfold.web.page import page
from fanfold.web.run_view import RunView, StateText

MOST_AGENTS = 2_000
ALL_TEXT_BYTES = 16 * 2**20
_TEXTS_AN_AGENT = 7  # Its prompt, answer, value, reason, transcript, output and diff.


def export(folder: RunFolder, state_text: StateText) -> bytes:
    prepare_export(folder)
    view = RunView(folder, state_text)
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
    # Prompts and diffs are stored unredacted, and this file is meant to be shared.
    return page(redact_values({"changes": whole, "answers": answers}, Redactor())).encode(errors="replace")
