"""Real commits as tasks: how many need a second opinion, and how many checks the verdict adds.

    python -m bench.replay REPOSITORY CHECK RANGE [OPTION OF fanfold run]...

Each commit on the range's first-parent line is one shell task, in a run that starts from its parent.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from bench.measuring import FANFOLD, environment

# Not fanfold's own rules, which are what is measured. Files that also build do not count.
TEST = re.compile(r"(?i)test|\bspec|fixture|\.snap$")
SETTING = re.compile(r"conftest\.py$|pytest\.(?:ini|toml)$|(?:jest|vitest)\.config\.|\.mocharc")


@dataclass(frozen=True)
class Replayed:
    edits_tests: bool
    ending: str
    why: str
    checks: int
    """How often the check ran, but for once on the parent."""


def git(repo: Path, *args: str) -> str:
    return subprocess.check_output(["git", "-C", repo, *args], text=True, errors="replace").strip()


def replay(repo: Path, commit: str, check: str, options: list[str], env: dict[str, str]) -> Replayed:
    (shared := repo.parent / "shared").mkdir(exist_ok=True)
    patch, log = shared / "patch", shared / "checks"
    log.write_text("")
    git(repo, "checkout", "-qfB", "replay", f"{commit}^")
    git(repo, "diff-tree", "--binary", f"--output={patch}", f"{commit}^", commit)
    rows = git(repo, "diff-tree", "-r", "--name-status", f"{commit}^", commit).splitlines()
    edits_tests = any(SETTING.search(row) or (row[0] != "A" and TEST.search(row)) for row in rows)
    task = f"git apply --allow-empty --whitespace=nowarn {shlex.quote(str(patch))}"
    options = ["--check", f"echo >> {shlex.quote(str(log))}; {check}", "--allow-write", str(shared), *options]
    argv = [*FANFOLD, "run", "-t", task, "--worker", "shell", "--json", *options]
    done = subprocess.run(argv, cwd=repo, env=env, capture_output=True, text=True, check=False)
    report = json.loads(done.stdout or "{}")
    if not (tasks := report.get("tasks")):
        return Replayed(edits_tests, "not started", done.stderr[-400:], 0)
    reason = tasks[0]["reason"] or {}
    ending = tasks[0]["merge"] or reason.get("code") or tasks[0]["status"]
    if ending == "merged" and (differs := git(repo, "diff", "--name-only", commit, report["branch"])):
        ending, reason = "merged in part", {"message": differs}
    return Replayed(edits_tests, ending, reason.get("message", ""), log.read_text().count("\n") - 1)


def summarise(title: str, replayed: list[Replayed]) -> None:
    judged = [each for each in replayed if each.ending in ("merged", "needs_approval")]
    asked = sum(each.ending == "needs_approval" for each in judged)
    added = sum(each.checks - 1 for each in judged)
    others = Counter(each.ending for each in replayed if each not in judged)
    figures = (
        f"{len(judged):4} pass the check, {asked:3} need an opinion, {added:3} checks added to {len(judged)}"
    )
    print(f"{title:32}{figures}" + "".join(f", {count} {ending}" for ending, count in others.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repository", type=Path)
    parser.add_argument("check")
    parser.add_argument("range", help="such as HEAD~100..HEAD")
    parser.add_argument("options", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not (commits := git(args.repository, "rev-list", "--first-parent", "--reverse", args.range).split()):
        sys.exit(f"{args.range} has no commits.")
    replayed = []
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as scratch:
        repo, env = Path(scratch, "repo"), environment(Path(scratch))
        git(Path(scratch), "clone", "-q", "--no-checkout", str(args.repository.resolve()), str(repo))
        for commit in commits:
            replayed.append(last := replay(repo, commit, args.check, args.options, env))
            subject = git(repo, "log", "-1", "--format=%h %<(60,trunc)%s.", commit)[:-1]
            edits = "edits tests" if last.edits_tests else ""
            print(f"{subject} {edits:11} {last.checks} {last.ending} {last.why}".rstrip(), flush=True)
    summarise("All commits", replayed)
    summarise("Edit a test or runner setting", [each for each in replayed if each.edits_tests])
    summarise("Edit none", [each for each in replayed if not each.edits_tests])


if __name__ == "__main__":
    main()
