"""Reads what the programs in probes/ record: one file of JSON lines for each run of a test runner.

The first line is a header, and the last is "end". Each line between is one result: its file, title, status,
kind, name, message and frames. The kind `stop` is a failure that kept the rest of the run from being seen.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from fanfold.core.results import Result, Results
from fanfold.results.locations import Locations

_STATUSES: dict[str, Literal["passed", "failed", "skipped"]] = {
    "passed": "passed",
    "failed": "failed",
    "skipped": "skipped",
}
_MESSAGE_LINES = 8


@dataclass(frozen=True, slots=True)
class RunnerRun:
    results: Results
    runner: str = ""
    what: object = None
    """Equal for two runs of the same command with the same variables."""
    retry: bool = False
    """It runs again what failed before."""


def read(data: bytes, locations: Locations) -> RunnerRun | None:
    """None for a run in a temp folder, which a test of another runner has started."""
    found: dict[str, Result] = {}
    try:
        header, *rows = json.loads(b"[%s]" % data[: data.rfind(b"\n")].replace(b"\n", b","))
        runner, label = str(header["runner"]), f" [{header['label']}]" if header.get("label") else ""
        for row in rows:
            if row != "end" and not locations.is_temporary(row[0]):
                result = _result(row, runner, label, locations)
                # Two JavaScript tests may have one title. In Python, the later line is the later word.
                if runner in ("pytest", "unittest"):
                    found[result.id] = result
                else:
                    add_apart(found, result)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return RunnerRun(Results(found, complete=False))
    if not found and rows[:1] not in ([], ["end"]):
        return None
    return RunnerRun(Results(found, rows[-1:] == ["end"]), runner, header.get("what"), header.get("retry"))


def add_apart(found: dict[str, Result], result: Result) -> None:
    """Add `result`, numbered if its id is taken."""
    if result.id in found:
        low, high = 1, len(found) + 1  # The numbers in use are consecutive.
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if f"{result.id} ({middle})" in found else (low, middle)
        result = replace(result, id=f"{result.id} ({high})")
    found[result.id] = result


def _result(row: Any, runner: str, label: str, locations: Locations) -> Result:
    path, title, status, kind, name, message, frames = row
    file = locations.relative(path)
    where = file or path.rpartition("-packages/")[2]
    if runner == "unittest":
        named = title
    else:
        named = f"{where}{'::' if runner == 'pytest' else ' > '}{title}" if title else where
    return Result(
        (named or runner) + label,
        _STATUSES[status],
        "test" if kind == "test" else "suite",
        "" if kind == "stop" else where or title,
        name + "",
        file,
        "\n".join(message.strip().splitlines()[:_MESSAGE_LINES]) if message else "",
        locations.origin(frames, file) if frames else None,
    )
