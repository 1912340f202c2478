"""Pairs of real features as two shell tasks, with no model and --edits-tests, beside plain `git merge`."""

# python -m bench.pairs REPOSITORY PATCHES [--check CMD] [--base REV]
#
# PATCHES holds, at any depth, a folder for each feature with its `feature.patch` and `tests.patch`. Those in
# one parent folder are paired. They apply to --base, or to the commit that a Dockerfile there checks out.

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

from bench.measuring import FANFOLD, environment, measure

PYTEST = f"{shlex.quote(sys.executable)} -m pytest -q -W ignore"
CHECK = f"PYTHONPATH=src PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {PYTEST} {{tests}}"


class Task:
    """Features on one base."""

    def __init__(self, repository: Path, folder: Path, base: str | None, check: str, scratch: Path) -> None:
        self.features = sorted(patch.parent for patch in folder.glob("*/feature.patch"))
        self.base = base or re.search(r"checkout (\w{7,})", (folder / "Dockerfile").read_text())[1]
        self.repository, self.folder, self.check, self.scratch = repository, folder, check, scratch

    def pair(self, features: tuple[Path, Path]) -> Counter[str]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as home:
            env, repo = environment(Path(home)), Path(home, "repo")

            def sh(command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
                return subprocess.run(
                    command, shell=True, cwd=repo, env=env, check=check, capture_output=True, text=True
                )

            repo.mkdir()
            sh(f"git clone -qn {shlex.quote(str(self.repository))} . && git checkout -qB work {self.base}")
            on_base, tests = set(sh("git ls-files").stdout.splitlines()), {}
            for feature in features:
                sh(f"git checkout -qb {feature.name} work && {applying(feature)}")
                sh("git add -A && git commit -qm Feature")
                listed = sh(f"git apply --numstat {shlex.quote(str(feature / 'tests.patch'))}").stdout
                tests[feature.name] = [row.split("\t")[2] for row in listed.splitlines()]
            sh("git checkout -q work")
            by_git = not sh(f"git merge-tree --write-tree {' '.join(tests)}", check=False).returncode
            files = sorted({path for paths in tests.values() for path in paths})
            # A file that a feature adds is run once it is there.
            named = " ".join(
                shlex.quote(f) if f in on_base else f"$(ls {shlex.quote(f)} 2>/dev/null)" for f in files
            )
            argv = [*FANFOLD, "run", *(word for each in features for word in ("-t", applying(each)))]
            argv += [
                "--worker",
                "shell",
                "--edits-tests",
                "--check",
                self.check.format(tests=named),
                "--json",
            ]
            argv += ["--allow-read", str(self.folder), "--allow-read", sys.prefix]
            report = json.loads(measure(argv, repo, env, code=None).stdout)
            if "error" in report:
                sys.exit(f"{features}: {report['error']['message']}")
            if report["status"] != "done":
                return Counter(pairs=1, by_git=by_git)
            wrong = False
            for name, paths in tests.items():
                sh(f"git checkout -qf --detach {report['branch']}")
                own = f"git checkout {name} -- {shlex.join(paths)}"
                wrong |= bool(
                    sh(f"{own} && {self.check.format(tests=shlex.join(paths))}", check=False).returncode
                )
            if wrong:
                print(f"  WRONG: {' and '.join(map(str, features))}", flush=True)
            return Counter(pairs=1, by_git=by_git, landed=1, wrong=wrong)


def applying(feature: Path) -> str:
    patches = (shlex.quote(str(feature / name)) for name in ("feature.patch", "tests.patch"))
    return " && ".join(f"git apply --ignore-whitespace {patch}" for patch in patches)


def compare(
    repository: Path, patches: Path, scratch: Path, check: str = CHECK, base: str | None = None
) -> None:
    def say(name: str, seen: Counter[str]) -> None:
        figures = f"git merges {seen['by_git']:3}, fanfold lands {seen['landed']:3}"
        print(
            f"  {name:12}{seen['pairs']:4} pairs: {figures}, of which {seen['wrong']} fail a side's tests",
            flush=True,
        )

    total = Counter[str]()
    for folder in sorted({patch.parent.parent for patch in patches.resolve().rglob("feature.patch")}):
        task = Task(repository.resolve(), folder, base, check, scratch)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            total += (seen := sum(threads.map(task.pair, combinations(task.features, 2)), Counter()))
        say(folder.name, seen)
    say("all", total)


def main(scratch: Path) -> None:
    if not (os.environ.get("REPOSITORY") and os.environ.get("PATCHES")):
        return print("  It needs outside data: make bench ONLY=pairs REPOSITORY=... PATCHES=...")
    return compare(Path(os.environ["REPOSITORY"]), Path(os.environ["PATCHES"]), scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("patches", type=Path)
    parser.add_argument("--check", default=CHECK, help="{tests} stands for the files of the pair's tests.")
    parser.add_argument("--base")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        compare(given.repository, given.patches, Path(folder), given.check, given.base)
