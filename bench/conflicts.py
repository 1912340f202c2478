"""Tasks that all touch one place, with a scripted model that repairs every conflict correctly."""

import json
import subprocess
import tempfile
from pathlib import Path

from bench.measuring import FANFOLD, environment, make_repository, measure, released
from fanfold.testing import Request, ScriptedModel, Shell

# The number of tasks, and the edit. A repair makes it again, on the file as it has landed.
WORKS = {
    "each add a line at one place": (40, "sed -i '3i- Add §' CHANGES.md"),
    "each rewrite one line": (8, "sed -i '1s/$/ §/' CHANGES.md"),
}


def main(scratch: Path) -> None:
    programs = {"now": FANFOLD, "the last release": released(scratch)}
    for title, (count, edit) in WORKS.items():
        print(f"  {count} tasks that {title}")
        for name, program in programs.items():
            folder = Path(tempfile.mkdtemp(dir=scratch))
            print(f"    {name:18}{figures(count, edit, program, folder)}", flush=True)


def figures(count: int, edit: str, program: list[str], scratch: Path) -> str:
    def script(request: Request) -> str | Shell:
        name = request.prompt.rpartition("item-")[2].split()[0]  # An arbiter's prompt ends with the author's.
        return (
            "Done."
            if request.step
            else Shell(f"git checkout -q {start(request)} CHANGES.md; {edit.replace('§', name)}")
        )

    def start(request: Request) -> str:
        return "HEAD" if request.prompt.startswith("item-") else "HEAD^"

    env = environment(scratch)
    repo = make_repository(scratch / "repo", {"CHANGES.md": "Changes\n\n- Start\n"}, env)
    names = [f"n{number}x" for number in range(count)]
    (file := scratch / "tasks.json").write_text(json.dumps({"tasks": [f"item-{name}" for name in names]}))
    with ScriptedModel(script) as model:
        argv = [*program, "run", str(file), "--model", "openai-chat:gpt-4o-mini", "--check", "true", "--json"]
        report = json.loads(measure(argv, repo, env | model.env, code=None).stdout)
    text = subprocess.check_output(["git", "show", f"{report['branch']}:CHANGES.md"], cwd=repo, text=True)
    return f"{sum(name in text for name in names):3} land, in {len(model.requests):3} model calls"
