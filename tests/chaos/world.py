"""Where one seed plays: a dirty checkout and a state folder on a small disk each, and a ledger."""

import json
import shutil
from collections import namedtuple
from pathlib import Path

from tests.chaos.disk import Disk
from tests.chaos.model import command_of
from tests.repos import git, make_repo

_HERE = Path(__file__).parent
_PROGRAMS = "sh bash git sed sleep setsid flock true cat env bwrap"

Entry = namedtuple("Entry", "what name words")
"""A line of the ledger, to which workers, checks and the model all append."""


class World:
    def __init__(self, folder):
        self.folder = folder
        self.disks = {name: Disk(folder / name) for name in ("repo", "state")}
        self.repo = folder / "repo/checkout"
        self.state = folder / "state/fanfold"
        self.marks = folder / "marks"
        self.tasks = folder / "tasks.json"
        self.env = {
            "HOME": str(folder / "home"),
            "PATH": str(folder / "bin"),
            "FANFOLD_HOME": str(self.state),
            "MARKS": str(self.marks),
            "GIT_CONFIG_NOSYSTEM": "1",
            "LANG": "C.UTF-8",
        }

    def build(self, plan):
        for name in ("home", "bin", "marks"):
            (self.folder / name).mkdir()
        for program in filter(None, map(shutil.which, _PROGRAMS.split())):
            (self.folder / "bin" / Path(program).name).symlink_to(program)
        shutil.copy(_HERE / "claude.sh", self.folder / "bin/claude")
        for script in ("work.sh", "check.sh"):
            shutil.copy(_HERE / script, self.marks)
        (self.folder / "home/.gitconfig").write_text("[user]\nname = Tester\nemail = tester@example.com\n")
        (self.marks / "ledger").touch()
        for job in plan.jobs.values():
            needs = " ".join([*job.after, *([job.child.name] if job.child else [])])
            (self.marks / f"{job.name}.job").write_text(f"part={job.part} side={job.side} needs='{needs}'\n")
        self._write_tasks(plan)
        self._make_checkout()

    def make_room(self):
        for disk in self.disks.values():
            disk.free()

    def deal(self, fates):
        for job in self.marks.glob("*.job"):
            job.with_suffix(".fate").write_text(f"{dict(fates).get(job.stem, '')}\n")

    def note(self, *words):
        with (self.marks / "ledger").open("a") as ledger:
            ledger.write(" ".join(map(str, words)) + "\n")

    def ledger(self):
        lines = map(str.split, (self.marks / "ledger").read_text().splitlines())
        return [Entry(what, name, words) for what, name, *words in lines]

    def _write_tasks(self, plan):
        def task(job):
            prompt = command_of(job.name) if job.worker == "shell" else f"Do job {job.name}."
            worker = {"model": plan.model} if job.worker == "native" else {"worker": job.worker}
            return {"name": job.name, "prompt": prompt, "after": job.after, **worker}

        # The sandbox is left to be the default, which alone may fall back, and must then say so.
        confined = {"allow_write": [str(self.marks)]} if plan.sandboxed else {"isolation": "process"}
        options = {"worker": "shell", "jobs": plan.at_once, "check": '. "$MARKS/check.sh"', "repairs": 1}
        limits = {"max_turns": 12} | ({"max_tokens": plan.max_tokens} if plan.max_tokens else {})
        self.tasks.write_text(
            json.dumps(options | limits | confined | {"tasks": list(map(task, plan.tasks))})
        )

    def _make_checkout(self):
        repo = make_repo(self.repo, {"README.md": "hello\n", "shared.txt": "names\n"})
        (repo / "README.md").write_text("stashed\n")
        git(repo, "stash", "-q")
        (repo / "shared.txt").write_text("staged\n")
        git(repo, "add", "shared.txt")
        (repo / "shared.txt").write_text("unstaged\n")
        (repo / "untracked").write_text("untracked\n")
