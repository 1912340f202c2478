"""How many checks it takes to land shell tasks. Every run of a check counts, the base's too."""

import json
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bench.measuring import FANFOLD, environment, make_repository, measure, released

COUNT = 'echo >> "$CHECKS"'


@dataclass(frozen=True)
class Work:
    title: str
    tasks: list[dict[str, str]]
    check: str | None = None
    bad: list[str] = field(default_factory=list)


def works() -> Iterator[Work]:
    chance = random.Random(1)
    slow = [{"name": f"t{n}", "prompt": f"sleep {chance.uniform(2, 5):.1f}; touch f{n}"} for n in range(16)]
    yield Work("16 tasks of 2 to 5 s, a check of 4 s", slow, f"{COUNT}; sleep 4")

    bad = [f"t{n}" for n in sorted(chance.sample(range(500), 5))]
    texts = {f"t{n}": "bad" if f"t{n}" in bad else "good" for n in range(500)}
    many = [{"name": name, "prompt": f"echo {text} > f{name}"} for name, text in texts.items()]
    yield Work("500 tasks, 5 bad, a check of 1 s", many, f"{COUNT}; sleep 1; ! grep -qs bad f*", bad)

    own = [{"name": f"t{n}", "prompt": f"touch f{n}", "check": f"{COUNT}; test -e f{n}"} for n in range(40)]
    yield Work("40 tasks with a check each", own)

    bad = [f"t{n}" for n in range(0, 16, 2)]
    often = [{"name": f"t{n}", "prompt": f"echo {'good' if n % 2 else 'bad'} > f{n}"} for n in range(16)]
    yield Work("16 tasks, 8 bad, a check of 1 s", often, f"{COUNT}; sleep 1; ! grep -qs bad f*", bad)


def main(scratch: Path) -> None:
    programs = {"now": FANFOLD, "the last release": released(scratch)}
    for work in works():
        print(f"  {work.title}")
        for name, program in programs.items():
            print(f"    {name:18}{figures(work, program, Path(tempfile.mkdtemp(dir=scratch)))}", flush=True)


def figures(work: Work, program: list[str], scratch: Path) -> str:
    (checks := scratch / "checks").touch()
    env = environment(scratch) | {"CHECKS": str(checks)}
    repo = make_repository(scratch / "repo", {"README.md": "Work\n"}, env)
    (file := scratch / "tasks.json").write_text(json.dumps({"tasks": work.tasks}))
    options = ["--worker", "shell", "--allow-write", str(checks), "--json"]
    options += ["--check", work.check] if work.check else []
    measured = measure([*program, "run", str(file), *options], repo, env, code=int(bool(work.bad)))
    away = [task["name"] for task in json.loads(measured.stdout)["tasks"] if task["merge"] != "merged"]
    which = "all but the bad land" if away == work.bad else f"WRONG: these did not land: {away}"
    return f"{len(checks.read_text()):4} checks {measured.wall:5.0f} s  {which}"
