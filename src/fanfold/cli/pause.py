from fanfold.cli.output import say
from fanfold.cli.run_arguments import find_live, not_going, resume_hint
from fanfold.runs.client import NotGoing, RunClient


def command(run: str | None = None, /) -> None:
    """
    Parameters
    ----------
    run
        A run's id, or the start of it. Default: this project's latest run that is going.
    """
    folder = find_live(run)
    try:
        RunClient(folder).pause()
    except NotGoing:
        return say(not_going(folder))
    return say(f"Run {folder.run} pauses as its agents finish their turns. {resume_hint(folder)}")
