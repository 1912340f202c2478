"""`fanfold fix` on a real Python project, with 30 planted bugs and then with 300 planted lint findings.

    python -m bench.fix REPOSITORY PACKAGE [SEED]

The project's tests must pass under this Python's pytest. PACKAGE is the folder of its source.
"""

import argparse
import json
import random
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bench.measuring import FANFOLD, environment, measure
from fanfold.testing import Reply, Request, ScriptedModel, Shell

BUGS, FINDINGS = 30, 300
WRONG_EVERY = 4
PYTEST = f"{shlex.quote(sys.executable)} -B -m pytest -q -p no:cacheprovider"
RUFF = f"{shlex.quote(sys.executable)} -m ruff check --no-cache --isolated --select F401,F541,E703"
MUTATIONS = {
    " == ": " != ",
    " + ": " - ",
    " < ": " >= ",
    " is not ": " is ",
    "if not ": "if ",
    "len(": "lne(",
}


@dataclass(frozen=True)
class Bug:
    patch: str
    breaks: frozenset[str]

    def command(self, option: str = "") -> str:
        return f"printf %s {shlex.quote(self.patch)} | git apply --unidiff-zero {option}"


@dataclass
class Project:
    repo: Path
    package: str
    env: dict[str, str]

    def sh(self, command: str, seconds: float | None = None) -> str:
        argv = ["sh", "-c", f"ulimit -v 4000000; {command}"]
        return subprocess.run(
            argv, cwd=self.repo, env=self.env, capture_output=True, text=True, timeout=seconds
        ).stdout

    def tests(self, status: str, seconds: float | None = None) -> frozenset[str]:
        return frozenset(re.findall(rf"(?m)^{status} (\S+)", self.sh(f"exec {PYTEST} -rA --tb=no", seconds)))

    def findings(self) -> Counter[tuple[str, str]]:
        found = json.loads(self.sh(f"{RUFF} --output-format json {self.package}"))
        return Counter((each["filename"], each["message"]) for each in found)

    def sources(self) -> list[Path]:
        return sorted(path for path in (self.repo / self.package).rglob("*.py") if "test" not in path.name)

    def bugs(self, rng: random.Random) -> Iterator[Bug]:
        """One-line mutations that fail a test, on top of which every module still imports."""
        places = [
            (path, number, old)
            for path in self.sources()
            for number, line in enumerate(path.read_text().split("\n"))
            if (old := next((old for old in MUTATIONS if old in line), None)) and ">>>" not in line
        ]
        for path, number, old in rng.sample(places, len(places)):
            lines = (text := path.read_text()).split("\n")
            lines[number] = lines[number].replace(old, MUTATIONS[old], 1)
            path.write_text("\n".join(lines))
            patch, breaks = self.sh("git diff -U0"), frozenset[str]()
            with suppress(subprocess.TimeoutExpired):
                breaks = self.tests("FAILED", 20)
            path.write_text(text)
            if breaks:
                yield Bug(patch, breaks)

    def fix(self, check: str, right: Callable[[str], str], wrong: list[str], causes: int) -> None:
        """The model is told only what fanfold tells it. One agent in four is wrong at first."""
        started, wrongs, to_undo = 0, 0, set[str]()

        def script(request: Request) -> Reply:
            nonlocal started, wrongs
            if request.prompt.startswith("Review "):
                return json.dumps({"approved": False, "findings": ["Keep the tests."]})
            if request.step:
                return "Done: Mend it"
            mend = right(request.prompt)
            if request.prompt in to_undo:
                to_undo.remove(request.prompt)
                return Shell(f"git checkout -q HEAD -- .; {mend}")
            started += not request.turn
            if request.turn or started % WRONG_EVERY:
                return Shell(mend)
            wrongs += 1
            to_undo.add(request.prompt)
            return Shell(wrong[wrongs % len(wrong)].replace("RIGHT", mend))

        self.sh("git commit -qam Plant")
        with ScriptedModel(script) as model:
            argv = [*FANFOLD, "fix", "--check", check, "--model", "anthropic:claude-haiku-4-5", "--json"]
            measured = measure(argv, self.repo, self.env | model.env)
        report = json.loads(measured.stdout)
        states = []
        for commit in self.sh(f"git rev-parse HEAD; git rev-list --reverse HEAD..{report['branch']}").split():
            self.sh(f"git checkout -q {commit}")
            states.append((self.tests("PASSED"), self.findings()))
        worse = sum(bool(old[0] - new[0] or new[1] - old[1]) for old, new in pairwise(states))
        print(
            f"  {started} agents for {causes} causes ({started / causes:.2f} each), {wrongs} wrong at first,",
            f"{len(states) - 1} landings, {worse} regressions,",
            f"verified {report['verified']}, {measured.wall:.0f} s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repository", type=Path)
    parser.add_argument("package")
    parser.add_argument("seed", type=int, nargs="?", default=1)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as scratch:
        env = environment(Path(scratch)) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        project = Project(Path(scratch, "repo"), args.package, env)
        subprocess.run(["git", "clone", "-q", args.repository, project.repo], check=True)
        start = project.sh("git rev-parse HEAD")
        spare, *bugs = (bug for bug, _ in zip(project.bugs(rng), range(BUGS + 1), strict=False))
        wrong = [
            f"echo '# Later.' >> {project.sources()[0].relative_to(project.repo)}",
            f"RIGHT; {spare.command()}",
            f"RIGHT; git rm -q {min(spare.breaks).partition('::')[0]}",
        ]
        with_bugs(project, bugs, wrong)
        project.sh(f"git checkout -q {start}")
        with_findings(project, rng, wrong)


def with_bugs(project: Project, bugs: list[Bug], wrong: list[str]) -> None:
    """An agent mends one bug in a turn: the first still there that breaks a test which its prompt names."""

    def right(prompt: str) -> str:
        named = set(prompt.split())
        return " || ".join([*(bug.command("-R") for bug in bugs if bug.breaks & named), "true"])

    for bug in bugs:
        project.sh(bug.command())
    most = max(len(bug.breaks) for bug in bugs)
    print(f"{len(bugs)} bugs break {len(project.tests('FAILED'))} tests, and one of them {most}", flush=True)
    project.fix(PYTEST, right, wrong, len(bugs))


def with_findings(project: Project, rng: random.Random, wrong: list[str]) -> None:
    """An agent mends the files that its prompt names. A cause is a file with findings."""
    paths = [path for path in project.sources() if path.name != "__init__.py"]
    names = [str(path.relative_to(project.repo)) for path in paths]
    kinds = ["from os import sep as unused_{0}", "text_{0} = f'text'", "number_{0} = 1;"]
    weights = [1 / rank for rank in rng.sample(range(1, len(paths) + 1), len(paths))]
    project.sh(f"{RUFF} --fix {project.package}")
    for number, path in enumerate(rng.choices(paths, weights, k=FINDINGS)):
        path.write_text(f"{path.read_text()}\n{rng.choice(kinds).format(number)}\n")
    files = {file for file, _ in project.findings()}
    print(f"{project.findings().total()} findings in {len(files)} files", flush=True)

    def right(prompt: str) -> str:
        return f"{RUFF} --fix {shlex.join(name for name in names if name in prompt)}"

    project.fix(f"{RUFF} {project.package} && {PYTEST}", right, wrong, len(files))


if __name__ == "__main__":
    main()
