from fanfold.cli.flags import RunFlags
from fanfold.cli.launch import launch


def command(prompt: str | None = None, /, *, flags: RunFlags | None = None) -> int:
    """
    Parameters
    ----------
    prompt
        More to tell each agent. With --worker shell it is the command that mends: it gets the files of a
        task's failures as "$@", and the failures as JSON lines on standard input.
    """
    return launch(None, [prompt] if prompt else [], None, flags or RunFlags(), fix=True)
