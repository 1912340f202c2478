from pathlib import Path

from fanfold.cli.output import say, warn
from fanfold.runs.apply import apply_run, refuse_from_copy
from fanfold.store.runs import find_run


def command(run: str | None = None, /) -> None:
    """
    Parameters
    ----------
    run
        A run's id, or the start of it. Default: this project's latest run.
    """
    folder = find_run(run, Path.cwd())
    refuse_from_copy(folder, Path.cwd())
    say(apply_run(folder, warn))
