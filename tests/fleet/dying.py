"""`python dying.py POINT ARGUMENT...` runs fanfold, and kills it at a named point."""

import os
import signal
import sys

from fanfold.cli import main
from fanfold.fleet.judge import Judge
from fanfold.fold.batch import Batch
from fanfold.fold.queue import MergeQueue
from fanfold.fold.rewrite import Rewrite
from fanfold.trees.repository import Repository
from fanfold.trees.tree import Tree

# The method, whether to die after it rather than before, and how many calls to let pass first.
POINTS = {
    "before-snapshot": (Tree, "snapshot", False, 1),
    "after-snapshot": (Tree, "snapshot", True, 1),
    "before-check": (Judge, "verdict", False, 1),
    "before-landing": (MergeQueue, "land", False, 1),
    "during-combined-check": (Batch, "check", False, 1),
    "before-recording-landing": (MergeQueue, "_advance", False, 1),
    "before-moving-branch": (Repository, "publish", False, 1),
    "after-moving-branch": (Repository, "publish", True, 1),
}
IN_REVISIONS = {
    "first-check": (Batch, "check", False, 0),
    "before-swap": (Rewrite, "_swap", False, 0),
    "first-move": (Repository, "publish", False, 0),
}

if __name__ == "__main__":
    owner, name, after, spared = (POINTS | IN_REVISIONS)[sys.argv.pop(1)]
    real, calls = getattr(owner, name), []

    def deadly(*args, **kwargs):
        calls.append(None)
        if len(calls) <= spared:
            return real(*args, **kwargs)
        if after:
            real(*args, **kwargs)
        return os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, deadly)
    main()
