"""A few seeds of the soak. `make soak` plays as many as you like."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

APART = Path(__file__).with_name("apart")
SEEDS = {
    14: "a stash was dropped when the disk was full",
    17: "work that could not be rescued was taken for no change",
    24: "a journal that could not be made gave a traceback",
    48: "as 17, in the sandbox",
    93: "a stash was dropped when the disk had no inodes",
    406: "an agent began before the warning of no sandbox was printed",
    561: "a sandbox that was let go as it started lived on",
}


@pytest.mark.thorough
def test_the_promises_hold_under_chaos(tmp_path):
    if sys.platform != "linux" or subprocess.run([APART, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There are no namespaces here.")
    done = subprocess.run(
        [APART, sys.executable, "-m", "tests.chaos.soak", *map(str, SEEDS)],
        cwd=APART.parents[2],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith(f"{len(SEEDS)} seeds, 0 failed\n"), done.stdout + done.stderr
