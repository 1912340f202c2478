"""32 shell tasks of 10 s, 8 at once, on 7,000 files, with `true` as the check. The ideal is 40 s."""

import json
import random
from pathlib import Path

from bench.measuring import FANFOLD, Measured, environment, measure

TASKS, SECONDS, JOBS, FILES = 32, 10, 8, 7_000


def main(scratch: Path) -> None:
    project = Project(scratch, FILES)
    project.fanfold("fanfold, first run")
    project.fanfold("fanfold, trees in the pool")
    script = Path(__file__).parent / "peers/worktrees.sh"
    plain = project.run("sh", str(script), str(project.tasks), str(JOBS), "true", str(scratch))
    project.show("git worktree and git merge", plain, "result")


class Project:
    """Files of about 4 kB, 20 to a folder."""

    def __init__(self, scratch: Path, files: int) -> None:
        self.env, self.repo, self.tasks = environment(scratch), scratch / "repo", scratch / "tasks.txt"
        chance = random.Random(0)
        paths = [f"package{n % 20}/module{n % (files // 20)}/file{n}.py" for n in range(files)]
        for path in (self.repo / path for path in paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"value_{line} = {chance.getrandbits(64)}\n" for line in range(125)))
        self.run("sh", "-c", "git init -qb main && git add -A && git commit -qm Start && git gc -q")
        self.tasks.write_text("".join(f"sleep {SECONDS}; echo changed >> {path}\n" for path in paths[:TASKS]))

    def run(self, *argv: str) -> Measured:
        return measure(list(argv), self.repo, self.env)

    def fanfold(self, name: str) -> Measured:
        options = ["--worker", "shell", "-j", str(JOBS), "--check", "true", "--json"]
        measured = self.run(*FANFOLD, "run", str(self.tasks), *options)
        self.show(name, measured, json.loads(measured.stdout)["branch"])
        return measured

    def show(self, name: str, measured: Measured, branch: str) -> None:
        landed = len(self.run("git", "diff", "--name-only", "main", branch).stdout.splitlines())
        wall = f"{measured.wall:6.1f} s wall ({measured.wall / (TASKS * SECONDS / JOBS):.2f} x ideal)"
        print(f"  {name:28}{wall}{measured.cpu:7.1f} s CPU  {landed} landed", flush=True)
