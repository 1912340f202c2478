"""A run as one HTML file: the page, with the responses that it would have fetched from a server."""

import json
import time
from collections.abc import Iterable

from fanfold.core.secrets import Redactor, redact_values
from fanfold.fold import patches
from fanfold.runs.repository import prepare_export
from fanfold.store.runs import RunFolder
from fanfold.trees.repository import Repository
from fanfold.web import diffs
from fanfold.web.page import page
from fanfold.web.run_view import RunView, StateText

MOST_AGENTS = 2_000
ALL_TEXT_BYTES = 16 * 2**20
_READ_AHEAD = 16
"""Patches are measured by reading them. This many times the limit bounds the memory that takes."""
_HIGHLIGHT_SECONDS = 10


def export(folder: RunFolder, state_text: StateText) -> bytes:
    prepare_export(folder)
    view, redact = RunView(folder, state_text), Redactor()
    whole = view.changes()
    assert whole
    whole["agents"] = whole["agents"][:MOST_AGENTS]
    agents = [row["id"] for row in whole["agents"]]
    most = _READ_AHEAD * ALL_TEXT_BYTES // (sum(row["change"][0] for row in whole["agents"]) or 1)
    answers = {}
    files: dict[str, tuple[Repository, patches.FileDiff]] = {}
    for agent in (None, *agents):
        change = view.change(agent)
        read = list(patches.read(*change, file_bytes=min(most, ALL_TEXT_BYTES))) if change else []
        answers[f"agents/{agent}/diff" if agent else "diff"] = (
            diffs.listing(read) if read else view.diff(agent)
        )
        files |= {diffs.key_of(file): (change[0], file) for file in read if change}
    sizes = [diffs.size_of(file) for _, file in files.values()]
    for agent in agents:
        details = view.details(agent, ALL_TEXT_BYTES)
        sizes += [len(details[text]) for text in ("prompt", "answer", "value", "reason")]
        sizes += [path.stat().st_size for path in (folder.log(agent), folder.output(agent)) if path.exists()]
    limit, deadline = fair_limit(sizes, ALL_TEXT_BYTES), time.monotonic() + _HIGHLIGHT_SECONDS
    for agent in agents:
        answers |= {
            f"agents/{agent}": view.details(agent, limit),
            f"agents/{agent}/log": view.log(agent, limit=limit),
            f"agents/{agent}/output": view.output(agent, limit),
        }
    # Prompts and diffs are stored unredacted, and this file is meant to be shared. JSON has no tuples,
    # which would be passed over.
    record = redact_values(json.loads(json.dumps({"changes": whole, "answers": answers})), redact)
    record["answers"]["grouped"] = view.grouped(redact)
    for key, (repo, file) in files.items():
        record["answers"][f"diff/{key}"] = diffs.lines(repo, file, slice(None), limit, deadline, redact)
    return page(record).encode(errors="replace")


def fair_limit(sizes: Iterable[int], room: int) -> int:
    """The highest limit for each text under which all fit in `room`. So only the longest are ever cut."""
    ordered, left = sorted(sizes), room
    for index, size in enumerate(ordered):
        if size > (share := left // (len(ordered) - index)):
            return share
        left -= size
    return room
