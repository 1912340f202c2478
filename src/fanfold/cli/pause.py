from fanfold.cli.output import say
from fanfold.cli.target import find_live, going_on, not_going
from fanfold.store.control import order


def command(run: str | None = None, /) -> None:
    """
    Parameters
    ----------
    run
        A run's id, or the start of it. Default: this project's latest run that is going.
    """
    folder = find_live(run)
    if order(folder, {"command": "pause"}):
        say(f"Run {folder.run} pauses as its agents finish their turns. {going_on(folder)}")
    else:
        say(not_going(folder))
