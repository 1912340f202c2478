import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.output import print_json, say
from fanfold.cli.view.units import spend
from fanfold.core.text import plural
from fanfold.core.values import Json, Usage
from fanfold.store.home import project_of
from fanfold.store.runs import RunFolder, list_runs


def command(*, every: Annotated[bool, Parameter(name=["--all", "-a"])] = False, json: bool = False) -> None:
    """
    Parameters
    ----------
    every
        List the runs of every project, not only this one's.
    json
        Print the list as JSON.
    """
    project, runs, elsewhere = str(project_of(Path.cwd())), [], []
    for folder, summary in list_runs(seen_from=Path.cwd()):
        if every or summary["project"] == project:
            runs.append(folder.up_to_date(summary))
        elif not json:
            elsewhere.append(_of_other_project(folder, summary))
    if json:
        return print_json({"runs": runs})
    none = "No runs yet." if every else "No runs in this project. For every project: fanfold ps --all"
    needs = [f"  {run['run']}  {run['needs']}" for run in runs if run["needs"]]
    parts = [_table(runs, every) if runs else none]
    if waits := [f"  {run['run']}  {wait['text']}" for run in runs for wait in run["waits"]]:
        parts.append("\n".join(["Going on by itself:", *waits]))
    if needs:
        parts.append("\n".join(["Waiting for you:", *needs]))
    return say("\n\n".join(filter(None, [*parts, _note(elsewhere)])))


def _of_other_project(folder: RunFolder, summary: Json) -> Json:
    """Enough to count the run, without reading a dead one's journal."""
    if summary["status"] == "running" and folder.liveness(lambda: summary["status"]) == "died":
        return {"status": "stopped", "needs": "its coordinator died"}
    return folder.up_to_date(summary)


def _note(elsewhere: list[Json]) -> str:
    counts = {
        "going": sum(run["status"] == "running" for run in elsewhere),
        "waiting for you": sum(bool(run["needs"]) for run in elsewhere),
    }
    said = ", ".join(f"{plural(count, 'run')} {what}" for what, count in counts.items() if count)
    return f"In other projects: {said}. To list them: fanfold ps --all" if said else ""


def _table(runs: list[Json], every: bool) -> str:
    rows = [["RUN", "STATUS", "OK", "SPEND", "STARTED", "PROJECT" if every else "BRANCH"]]
    rows += [[*_cells(run), run["project"] if every else run["branch"] or "-"] for run in runs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells(run: Json) -> list[str]:
    started = time.strftime("%b %d %H:%M", time.localtime(run["opened_at"]))
    return [
        run["run"],
        run["status"],
        f"{run['ok']}/{run['tasks']}",
        spend(Usage(**run["usage"])) or "-",
        started,
    ]
