"""8 agents with 300 MB in 20,000 files of node_modules: the wait for all to start, and the disk they add."""

import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.measuring import FANFOLD, environment, measure
from fanfold.store.runtime_folder import runtime_root

AGENTS, PACKAGES, FILES, FILE_BYTES = 8, 200, 100, 15_000
USE = f"node -e \"require('package{PACKAGES - 1}')\""
# Each leaves a mark once it has used a dependency. An agent then waits until the disk has been measured.
CHECK = f'{USE} && {{ test -e "$MARKS/base" || touch "$MARKS/base"; }}'
TASK = f'{USE} && touch "$MARKS/agent-{{n}}" file-{{n}} && until test -e "$MARKS/go"; do sleep 0.2; done'


def main(scratch: Path) -> None:
    project = Project(scratch)
    options = ["--worker", "shell", "-j", str(AGENTS), "--check", CHECK, "--allow-write", str(project.marks)]
    run = [*FANFOLD, "run", str(project.tasks), *options, "--allow-read", str(scratch / "tarballs")]
    project.show("fanfold", run)
    if sys.platform == "linux":
        project.show("fanfold, under Landlock", run, PATH=_without_bubblewrap(scratch / "bin"))
    script = Path(__file__).parent / "peers/installs.sh"
    project.show(
        "git worktree and npm ci", ["sh", str(script), str(project.tasks), CHECK, str(project.state)]
    )


class Project:
    def __init__(self, scratch: Path) -> None:
        self.repo, self.tasks, self.marks = scratch / "repo", scratch / "tasks.txt", scratch / "marks"
        self.env = environment(scratch) | {"MARKS": str(self.marks)}
        self.state = Path(self.env["FANFOLD_HOME"])
        (scratch / ".npmrc").write_text("offline=true\naudit=false\nfund=false\nupdate-notifier=false\n")
        # The tarballs stand in for a registry: npm installs from its cache, and no tree holds them.
        tarballs = {f"package{n}": f"file:{_pack(scratch / 'tarballs', n)}" for n in range(PACKAGES)}
        self.repo.mkdir()
        (self.repo / "package.json").write_text(json.dumps({"name": "shop", "dependencies": tarballs}))
        (self.repo / ".gitignore").write_text("node_modules\n")
        prepare = "npm install && git init -qb main && git add -A && git commit -qm Start"
        measure(["sh", "-c", prepare], self.repo, self.env)
        self.tasks.write_text("".join(TASK.format(n=n) + "\n" for n in range(AGENTS)))
        self.installed = sum(_disk([self.repo / "node_modules"]).values())

    def show(self, name: str, argv: list[str], **env: str) -> None:
        self.marks.mkdir()
        others = set(runtime_root().glob("*"))
        os.sync()
        began = time.time()
        with (self.marks / "output").open("w") as output:
            process = subprocess.Popen(argv, cwd=self.repo, env=self.env | env, stdout=output, stderr=output)
        try:
            while process.poll() is None and len(list(self.marks.glob("agent-*"))) < AGENTS:
                time.sleep(0.1)
            used = _disk([self.state, *set(runtime_root().glob("*")) - others])
        finally:
            (self.marks / "go").touch()
        if process.wait():
            sys.exit(f"{name} exited {process.returncode}:\n{(self.marks / 'output').read_text()[-2000:]}")
        started = max(mark.stat().st_mtime for mark in self.marks.glob("agent-*"))
        wait = started - (self.marks / "base").stat().st_mtime
        # A hard link to one of the user's files takes no room.
        added = sum(used[file] for file in used.keys() - _disk([self.repo]).keys())
        times = f"{wait:6.1f} s after the base's check{started - began:7.1f} s in all"
        print(f"  {name:28}{times}{added / 1e6:8.1f} MB ({added / self.installed:.1%})", flush=True)
        subprocess.run(["chmod", "-R", "u+rwX", self.state], check=True)
        for folder in (self.marks, self.state):
            shutil.rmtree(folder)


def _pack(folder: Path, number: int) -> Path:
    chance = random.Random(number)
    files = {f"lib/file{n}.js": f"// {chance.randbytes(FILE_BYTES // 2).hex()}\n" for n in range(FILES)}
    manifest = {"name": f"package{number}", "version": "1.0.0", "main": "lib/file0.js"}
    folder.mkdir(exist_ok=True)
    with tarfile.open(path := folder / f"package{number}.tar", "w") as archive:
        for name, text in (files | {"package.json": json.dumps(manifest)}).items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path


def _disk(folders: list[Path]) -> dict[tuple[int, int], int]:
    """The bytes that each file and folder takes, by device and inode."""
    return {(found.st_dev, found.st_ino): found.st_blocks * 512 for found in _entries(folders)}


def _entries(folders: list[Path]) -> Iterator[os.stat_result]:
    for folder in folders:
        for parent, inner, files in os.walk(folder):
            for name in inner + files:
                try:
                    yield Path(parent, name).lstat()
                except FileNotFoundError:
                    continue


def _without_bubblewrap(folder: Path) -> str:
    """A PATH with which the sandbox uses Landlock."""
    folder.mkdir()
    for name in ("sh", "env", "cp", "git", "node", "npm", "sleep", "touch"):
        (folder / name).symlink_to(shutil.which(name) or sys.exit(f"{name} is not installed."))
    return str(folder)
