import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.output import print_json, say
from fanfold.cli.view.units import spend
from fanfold.core.errors import UsageError
from fanfold.core.text import plural
from fanfold.core.values import Json, Usage
from fanfold.store.home import project_of
from fanfold.store.runs import RunFolder, list_runs, summarise, unreadable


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
            runs.append(_current(folder, summary))
        elif not json:
            elsewhere.append(_glance(folder, summary))
    if json:
        return print_json({"runs": runs})
    none = "No runs yet." if every else "No runs in this project. For every project: fanfold ps --all"
    needs = [f"  {run['run']}  {run['needs']}" for run in runs if run["needs"]]
    parts = [_table(runs, every) if runs else none, "\n".join(["Waiting for you:", *needs]) * bool(needs)]
    return say("\n\n".join(filter(None, [*parts, _note(elsewhere)])))


def _current(folder: RunFolder, summary: Json) -> Json:
    """Only a run that has not closed has more in its journal than its summary says."""
    if summary["status"] != "running":
        return summary
    try:
        now = summarise(folder.read(), Path(summary["project"]))
    except UsageError:
        return unreadable(folder, summary["project"], summary["opened_at"])
    resuming = now["status"] != "running" and folder.is_live() and folder.summary()["status"] == "running"
    return summary if resuming else now


def _glance(folder: RunFolder, summary: Json) -> Json:
    dead = summary["status"] == "running" and not folder.is_live()
    return {"status": "stopped", "needs": "its coordinator died"} if dead else _current(folder, summary)


def _note(elsewhere: list[Json]) -> str:
    counts = {
        "going": sum(run["status"] == "running" for run in elsewhere),
        "waiting for you": sum(bool(run["needs"]) for run in elsewhere),
    }
    said = ", ".join(f"{plural(count, 'run')} {what}" for what, count in counts.items() if count)
    return said and f"In other projects: {said}. To list them: fanfold ps --all"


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
