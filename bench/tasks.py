"""10,000 tasks against 1,000, 8 at once: native readers of one call, then shell tasks that land an edit."""

import json
from pathlib import Path

from bench.measuring import FANFOLD, Measured, environment, measure
from bench.provider import Provider

SIZES, FILES = (1_000, 10_000), 1_000


def main(scratch: Path) -> None:
    for side in (readers, writers):
        costs = []
        for size in SIZES:
            (folder := scratch / f"{side.__name__}-{size}").mkdir()
            measured = side(folder, size)
            costs.append((measured.wall / size, measured.cpu / size))
            each = f"{costs[-1][0] * 1000:6.1f} ms wall{costs[-1][1] * 1000:7.1f} ms CPU a task"
            print(f"  {side.__name__}{size:8,}{each}{measured.megabytes:6.0f} MB", flush=True)
        wall, cpu = (large / small for small, large in zip(*costs, strict=True))
        print(f"  {side.__name__}: {wall:.2f} x the wall time and {cpu:.2f} x the CPU", flush=True)


def readers(folder: Path, size: int) -> Measured:
    run = _run(folder, [f"Task {number}" for number in range(size)])
    return Provider(1, 0).serve([*run, "--model", "openai-chat:scripted", "--read-only"], folder)


def writers(folder: Path, size: int) -> Measured:
    env, project = environment(folder), folder / "project"
    for number in range(FILES):
        (path := project / _path(number)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Start\n")
    measure(["sh", "-c", "git init -q && git add . && git commit -qm Start"], project, env)
    run = _run(folder, [f"echo {number} > {_path(number)}" for number in range(size)])
    return measure([*run, "--worker", "shell"], project, env)


def _path(number: int) -> str:
    return f"{number % FILES // 20}/{number % 20}.txt"


def _run(folder: Path, prompts: list[str]) -> list[str]:
    (file := folder / "tasks.json").write_text(json.dumps(prompts))
    return [*FANFOLD, "run", str(file), "--max-agents", str(len(prompts))]
