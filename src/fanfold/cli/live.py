"""Reaching a run that is going."""

from pathlib import Path

from fanfold.store.home import project_of
from fanfold.store.runs import RunFolder, find_run, list_runs


def latest_live() -> str | None:
    return next((folder.run for folder, _ in list_runs(project_of(Path.cwd())) if folder.is_live()), None)


def find_live(run: str | None) -> RunFolder:
    return find_run(run or latest_live(), Path.cwd())


def not_going(folder: RunFolder) -> str:
    return f"Run {folder.run} is not going: it is {folder.read().status}."


def going_on(folder: RunFolder) -> str:
    if folder.read().is_gateways:
        return "It is the gateway's, which tells those who asked and goes on at their next message."
    return f"To go on: fanfold resume {folder.run}"
