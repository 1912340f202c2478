"""A project and its state folder as text files, which hold `{root}` in place of the folder that held both."""

import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from fanfold.gateway.gateway import store_path
from fanfold.store.home import home
from tests.repos import git

KEPT = sorted(path.parent for path in Path(__file__).parent.glob("*/project.export"))
ROOT = "{root}"


def keep(project, folder):
    def write(name, text):
        (folder / name).write_text(text.replace(str(project.parent), ROOT))

    folder.mkdir()
    write("project.export", subprocess.check_output(["git", "fast-export", "--all"], cwd=project, text=True))
    write("gateway.sql", _dump(store_path(project)))
    files = {}
    for run in sorted(home().glob("runs/*")):
        write(f"{run.name}.sql", _dump(run / "journal.db"))
        for path in sorted(run.rglob("*.*")):
            if path.suffix in (".json", ".txt", ".log"):
                files[str(path.relative_to(home()))] = path.read_text()
    write("files.json", json.dumps(files, indent=1) + "\n")


def restore(folder, project):
    def read(name):
        return (folder / name).read_text().replace(ROOT, str(project.parent))

    project.mkdir()
    git(project, "init", "-qb", "main")
    subprocess.run(
        ["git", "fast-import", "--quiet"], cwd=project, input=read("project.export"), text=True, check=True
    )
    git(project, "reset", "-q", "--hard")
    for name, text in json.loads(read("files.json")).items():
        (home() / name).parent.mkdir(parents=True, exist_ok=True)
        (home() / name).write_text(text)
    for dump in folder.glob("*.sql"):
        path = store_path(project) if dump.stem == "gateway" else home() / "runs" / dump.stem / "journal.db"
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as database:
            database.executescript(read(dump.name))


def _dump(path):
    with closing(sqlite3.connect(path)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        return "\n".join([*database.iterdump(), f"PRAGMA user_version = {version};\n"])
