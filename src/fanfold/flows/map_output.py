"""`map --output`: one row for each item, as CSV or JSON Lines."""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.core.state import RunState
from fanfold.core.text import inert
from fanfold.core.values import Json
from fanfold.store.runs import RunFolder

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}
_FORMULA = re.compile(r"\s*[=+@-](?!\d+(?:\.\d+)?\Z)")


def vet_output(path: Path, items: Path | None) -> None:
    if path.suffix.lower() not in _DELIMITERS:
        raise UsageError(
            "bad_output", f"--output {path.name}: the name must end in {', '.join(_DELIMITERS)}."
        )
    if items and path.resolve() == items.resolve():
        raise UsageError("bad_output", f"--output {path.name} would replace the items. Choose another name.")
    vet_writable(path)


def vet_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError("bad_output", f"{path} cannot be written. Does its folder exist?")


def write_rows(path: Path, items: Sequence[Mapping[str, str]], state: RunState, store: RunFolder) -> None:
    """`items` are the values that went into each task's prompt."""
    delimiter = _DELIMITERS[path.suffix.lower()]
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        table = csv.writer(file, delimiter=delimiter or ",")
        for number, row in enumerate(_rows(items, state, store)):
            if not delimiter:
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
                continue
            if not number:
                table.writerow(map(_cell, row))
            table.writerow(map(_cell, row.values()))


def _rows(items: Sequence[Mapping[str, str]], state: RunState, store: RunFolder) -> Iterator[Json]:
    for item, agent in zip(items, state.given(), strict=False):  # Tasks that were added come last.
        receipt = agent.receipt()
        result = {
            "name": receipt.name,
            "ok": receipt.ok,
            "status": receipt.status,
            "answer": store.output(agent.id).read_text("utf-8").strip() if agent.answer else "",
            "reason": receipt.reason and receipt.reason.message,
            "merge": receipt.merge,
            "files": list(receipt.files),
            "cost_usd": agent.subtree.usage.cost_usd,
        }
        yield {f"item_{key}" if key in result else key: text for key, text in item.items()} | result


def _cell(value: object) -> str:
    """A CSV cell. Text that a spreadsheet would run as a formula gets a leading quote."""
    text = "" if value is None else "\n".join(value) if isinstance(value, list) else value
    text = inert(text) if isinstance(text, str) else json.dumps(text)
    return f"'{text}" if _FORMULA.match(text) else text
