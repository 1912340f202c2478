from fanfold.cli.flags import RunFlags
from fanfold.cli.launch import launch


def command(*refs: str, flags: RunFlags | None = None) -> int:
    """
    Parameters
    ----------
    refs
        Branches or commits, or a quoted pattern such as "agent/*".
        A worker is needed only to repair or review.
    """
    return launch(None, list(refs), None, flags or RunFlags(), merge=True)
