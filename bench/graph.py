"""24 writing tasks of 1 to 9 s, in 6 chains with joins between them, against their critical path."""

import json
import random
import subprocess
from pathlib import Path

from bench.measuring import FANFOLD, environment, measure, peer

CHAINS, LEVELS = 6, 4


def main(scratch: Path) -> None:
    chance, env, repo = random.Random(0), environment(scratch), scratch / "repo"
    graph, ends = {}, {}
    for level in range(LEVELS):
        for chain in range(CHAINS):
            above = {chain, (chain + 1) % CHAINS} if chance.random() < 0.25 else {chain}
            after, seconds = [f"t{level - 1}-{each}" for each in sorted(above) if level], chance.randint(1, 9)
            graph[name := f"t{level}-{chain}"] = {"after": after, "seconds": seconds}
            ends[name] = max(map(ends.get, after), default=0) + seconds
    tasks = [
        {"name": name, "after": node["after"], "prompt": f"sleep {node['seconds']}; touch {name}"}
        for name, node in graph.items()
    ]
    (scratch / "tasks.json").write_text(json.dumps(tasks))
    repo.mkdir()
    subprocess.run(
        "git init -qb main && git commit -q --allow-empty -m Start", shell=True, cwd=repo, env=env, check=True
    )
    sides = {
        "fanfold, with trees and a check": [
            *FANFOLD,
            "run",
            "../tasks.json",
            "--worker",
            "shell",
            "--check",
            "true",
        ],
        "LangGraph, only sleeping": [
            *peer("langgraph", "langgraph_graph"),
            json.dumps(graph),
        ],
    }
    print(f"  {'the critical path':32}{(critical := max(ends.values())):6.1f} s")
    for name, argv in sides.items():
        wall = measure(argv, repo, env).wall
        print(f"  {name:32}{wall:6.1f} s ({wall / critical:.2f} x)", flush=True)
