"""32 shell tasks of 10 s, 8 at once, on 7,000 files, with `true` as the check. The ideal is 40 s."""

import json
import random
import subprocess
from pathlib import Path

from bench.measuring import FANFOLD, Measured, environment, measure

TASKS, SECONDS, JOBS, FILES = 32, 10, 8, 7_000


def main(scratch: Path) -> None:
    env, repo = environment(scratch), scratch / "repo"

    def git(*args: str) -> str:
        return subprocess.run(
            ["git", *args], cwd=repo, env=env, check=True, capture_output=True, text=True
        ).stdout

    def show(name: str, measured: Measured, branch: str) -> None:
        landed = len(git("diff", "--name-only", "main", branch).splitlines())
        ratio = measured.wall / (TASKS * SECONDS / JOBS)
        wall = f"{measured.wall:6.1f} s wall ({ratio:.2f} x ideal)"
        print(f"  {name:28}{wall}{measured.cpu:7.1f} s CPU  {landed} landed", flush=True)

    _fill(repo)
    git("init", "-qb", "main")
    git("add", "-A")
    git("commit", "-qm", "Start")
    git("gc", "-q")
    tasks = scratch / "tasks.txt"
    tasks.write_text(
        "".join(f"sleep {SECONDS}; echo changed >> {_path(number)}\n" for number in range(TASKS))
    )
    run = [*FANFOLD, "run", str(tasks), "--worker", "shell", "-j", str(JOBS), "--check", "true", "--json"]
    for name in ("fanfold, first run", "fanfold, trees in the pool"):
        measured = measure(run, repo, env)
        show(name, measured, json.loads(measured.stdout)["branch"])
    plain = [
        "sh",
        str(Path(__file__).parent / "peers/worktrees.sh"),
        str(tasks),
        str(JOBS),
        "true",
        str(scratch),
    ]
    show("git worktree and git merge", measure(plain, repo, env), "result")


def _path(number: int) -> str:
    return f"package{number % 20}/module{number % 350}/file{number}.py"


def _fill(repo: Path) -> None:
    """Files of about 4 kB, 20 to a folder."""
    chance = random.Random(0)
    for number in range(FILES):
        path = repo / _path(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"value_{line} = {chance.getrandbits(64)}\n" for line in range(125)))
