"""Tasks that wait 30 s, on 10 nodes of 8; and what a cluster adds to one task. All on this machine."""

import json
import os
import subprocess
from pathlib import Path

from bench.measuring import FANFOLD, environment, measure

NODES, JOBS, SECONDS, WAVES, SINGLE = 10, 8, 30, 5, 20
ROOM = NODES * JOBS
CHECK = ("--check", "true")
TEMPORAL = Path(__file__).parents[1] / ".tools/temporal/bin"


def main(scratch: Path) -> None:
    env = environment(scratch)
    env["PATH"] = f"{TEMPORAL}{os.pathsep}{env['PATH']}"
    (project := scratch / "project").mkdir()
    for number in range(200):
        (project / f"{number}.txt").write_text(f"File {number}\n" * 100)
    measure(["sh", "-c", "git init -q && git add . && git commit -qm Start"], project, env)

    def run(tasks: int, seconds: int, jobs: int, *flags: str) -> float:
        prompts = [f"sleep {seconds}; echo {scratch.name} > new-{number}" for number in range(tasks)]
        (file := scratch / "tasks.json").write_text(json.dumps(prompts))
        options = ["--worker", "shell", "-j", str(jobs), *flags]
        return measure([*FANFOLD, "run", str(file), *options], project, env).wall

    argv = [*FANFOLD, "cluster", "--port", "0", "--nodes", str(NODES), "-j", str(JOBS)]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            assert cluster.stdout
            flags = next(line for line in cluster.stdout if "--exchange" in line).split()[-4:]
            # On a cluster, -j is above the room, so that a place is not idle while its last task lands.
            for name, jobs, where in (("cluster", 2 * ROOM, flags), ("local", ROOM, [])):
                run(ROOM, 3, ROOM, *where, *CHECK)  # Fills the caches and the pools of trees.
                for kind, check in (("unchecked", ()), ("checked", CHECK)):
                    wall = run(WAVES * ROOM, SECONDS, jobs, *where, *check)
                    share = f"{WAVES * SECONDS / wall:.0%} of the ideal speed-up"
                    print(f"  {name:8}{WAVES * ROOM} {kind} tasks in {wall:.1f} s: {share}", flush=True)
                first, all_of_them = (run(tasks, 0, 1, *where, *CHECK) for tasks in (1, SINGLE + 1))
                each = f"{(all_of_them - first) / SINGLE:.2f} s for each further task"
                print(f"  {name:8}one at a time: {first:.1f} s for the first, {each}", flush=True)
        finally:
            cluster.terminate()
