"""500 files migrated through `map`, with a check of 1 s. 5 changes pass alone and break the whole."""

import json
import subprocess
import sys
from pathlib import Path

from bench.measuring import FANFOLD, environment, measure

FILES = 500
PLANTED = range(50, FILES, 100)
# The same program, with batches of one change.
SINGLY = [
    sys.executable,
    "-c",
    "import fanfold.cli, fanfold.fold.queue as queue; queue.MOST_IN_A_BATCH = 1; fanfold.cli.main()",
]
# A planted change calls the old form of the next file, which that file's own task removes. To be the later
# of the two in the queue, it waits until two checks have seen that removal: its own, and a combined one.
MIGRATE = """\
echo new > "$1"
next=$(printf 'src/%03d' $(expr "${1#src/}" + 1))
case " $PLANTED " in *" $1 "*)
    echo "$next" > "calls-${1#src/}"
    until [ "$(grep -c "$next" "$CHECKS")" -ge 2 ]; do sleep 0.2; done
esac
"""
CHECK = """\
echo $(grep -l new $CALLED) >> "$CHECKS"
sleep 1
for file in $(cat calls-* 2>/dev/null); do grep -q old "$file" || exit 1; done
"""


def main(scratch: Path) -> None:
    for name, program in (("in batches", FANFOLD), ("each landing singly", SINGLY)):
        (folder := scratch / name.replace(" ", "-")).mkdir()
        _side(name, program, folder)


def _side(name: str, program: list[str], scratch: Path) -> None:
    repo, checks = scratch / "repo", scratch / "checks"
    items = [f"src/{number:03}" for number in range(FILES)]
    planted, called = ([items[number + offset] for number in PLANTED] for offset in (0, 1))
    env = environment(scratch)
    env |= {"CHECKS": str(checks), "PLANTED": " ".join(planted), "CALLED": " ".join(called)}
    (repo / "src").mkdir(parents=True)
    for path, text in {"migrate.sh": MIGRATE, "check.sh": CHECK, **dict.fromkeys(items, "old\n")}.items():
        (repo / path).write_text(text)
    checks.touch()
    subprocess.run(
        "git init -qb main && git add -A && git commit -qm Start", shell=True, cwd=repo, env=env, check=True
    )
    options = ["--worker", "shell", "--check", "sh check.sh", "--allow-write", str(checks), "--json"]
    measured = measure([*program, "map", "sh migrate.sh {item}", *items, *options], repo, env, code=1)
    tasks = json.loads(measured.stdout)["tasks"]
    away = [item for item, task in zip(items, tasks, strict=True) if task["merge"] == "rejected"]
    landed = sum(task["merge"] == "merged" for task in tasks)
    combined = checks.read_text().count("\n") - FILES - 1  # The rest are each change's own, and the base's.
    which = "exactly those planted" if away == planted else f"NOT those planted: {away}"
    figures = f"{measured.wall:6.0f} s {combined:4} combined checks"
    print(f"  {name:20}{figures}  {landed} landed, {len(away)} turned away, {which}", flush=True)
