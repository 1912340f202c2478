"""The CPU of `fanfold --help`, and of `fanfold ps` with 500 past runs, beside Python's own start."""

import json
import shutil
import statistics
import sys
from pathlib import Path

from bench.measuring import FANFOLD, environment, measure

RUNS, TIMES = 500, 15


def main(scratch: Path) -> None:
    env = environment(scratch)
    (project := scratch / "project").mkdir()
    measure([*FANFOLD, "run", "-t", "true", "--worker", "shell", "--read-only"], project, env)
    (run,) = (scratch / "state/runs").iterdir()
    for number in range(1, RUNS):
        copy = shutil.copytree(run, run.with_name(f"{run.name}-{number}")) / "summary.json"
        copy.write_text(json.dumps(json.loads(copy.read_text()) | {"run": copy.parent.name}))
    assert len(measure([*FANFOLD, "ps"], project, env).stdout.splitlines()) > RUNS
    sides = {
        'python -c "import asyncio"': [sys.executable, "-c", "import asyncio"],
        "fanfold --help": [*FANFOLD, "--help"],
        "fanfold ps": [*FANFOLD, "ps"],
    }
    rounds = [[measure(argv, project, env).cpu for argv in sides.values()] for _ in range(TIMES)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, cpu in zip(sides, medians, strict=True):
        print(f"  {name:28}{cpu * 1000:5.0f} ms CPU  {cpu / medians[0]:.1f} x")
