"""The examples in the docs run, and the docs name what exists."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fanfold.cli import GROUPS
from fanfold.core.settings import Settings
from fanfold.flows.config import read_gateway, stated_settings
from fanfold.gateway.config import Config
from fanfold.testing import ScriptedModel, Shell
from scripts import write_reference
from tests.repos import commit, git
from tests.running import NATIVE, fanfold

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def blocks(opening):
    return [
        pytest.param(code, id=f"{page.parent.name}/{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^{opening}\n(.*?)^```$", page.read_text(), re.M | re.S))
    ]


@pytest.mark.parametrize("code", blocks("(?<!workflow -->\n)```python"))
def test_python_examples_run(repo, tmp_path, code):
    (tmp_path / "example.py").write_text(code)
    done = subprocess.run([sys.executable, tmp_path / "example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("code", blocks("<!-- workflow -->\n```python"))
def test_workflow_examples_run(repo, tmp_path, scripted, code):
    scripted(lambda request: '{"faults": ["a fault"]}')
    (tmp_path / "flow.py").write_text(code)
    assert "a fault" in fanfold("run", tmp_path / "flow.py", "--arg", "glob=*.md", "--model", NATIVE).stdout


@pytest.mark.parametrize("code", blocks("<!-- run -->\n```sh"))
@pytest.mark.thorough
def test_shell_examples_run_with_a_real_agent_cli(repo, agent_env, code):
    before = commit(repo, {"test_nothing.py": "def test_arithmetic():\n    assert 1 + 1 == 2\n"})
    with ScriptedModel(lambda request: "Done." if request.step else Shell("mktemp work.XXXXXX")) as model:
        done = subprocess.run(["sh", "-ec", code], env=agent_env(model), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "work." in git(repo, "diff", "--name-only", before, "HEAD")


def steps(kind, code):
    """Each command of a block, with the output that the page shows for it."""
    if kind == "sh":
        return [(code, "")]
    return re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", code)


def as_pattern(shown):
    """A line of `…` stands for any lines. Runs' ids and times vary."""
    lines = [re.escape(line) + r"\n" if line.strip() != "…" else r"(?:.*\n)*" for line in shown.splitlines()]
    pattern = re.sub(r"\d{4}\\-[a-z]+\\-[a-z]+", lambda _: r"[\w-]+", "".join(lines))
    return r"\n*" + re.sub(r"\d:\d\d", lambda _: r"\d+:\d\d", pattern)


@pytest.mark.thorough
def test_the_tutorial_and_the_guides_that_use_its_project_run_as_written(tmp_path):
    found = re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", (DOCS / "getting-started/tutorial.md").read_text())
    for page in PAGES:
        found += re.findall(r"(?ms)^<!-- session -->\n```(\w+)\n(.*?)^```$", page.read_text())
    session = [step for block in found for step in steps(*block)]
    script = "".join(f'{command}\necho "@exit $?"\n' for command, _ in session)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    printed = subprocess.run(["sh", "-c", script], cwd=tmp_path, env=env, text=True, **pipes).stdout
    results = re.findall(r"(?s)(.*?)@exit (\d+)\n", printed)
    for (command, shown), (output, code) in zip(session, results, strict=True):
        assert re.fullmatch(as_pattern(shown), output), f"$ {command}\n{output}"
        assert int(code) == (1 if ": failed" in shown else 3 if "blocked: " in shown else 0), command


def test_the_command_reference_is_up_to_date():
    assert write_reference.PAGE.read_text() == write_reference.page(), (
        "Run: .venv/bin/python scripts/write_reference.py"
    )


def test_every_setting_is_in_the_command_reference():
    words = set(re.findall(r"`(?:--)?([\w-]+)", write_reference.PAGE.read_text()))
    assert {key.replace("_", "-") for key in Settings.model_fields} - words == set()


def test_the_command_reference_has_the_groups_of_the_help():
    headings = re.findall(r"(?m)^##+ (?:fanfold )?(.*)", write_reference.PAGE.read_text())
    assert headings == [*(word for title, names in GROUPS.items() for word in (title, *names)), "Run options"]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def links(page):
    """The file and the anchor of each relative link and image."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield Path(os.path.normpath(page.parent / path)) if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchors(file).count(anchor) == 1, f"{file}#{anchor}"


@pytest.mark.parametrize("index", [ROOT / "README.md", DOCS / "README.md"], ids=["readme", "manual"])
def test_each_index_lists_every_page(index):
    assert set(DOCS.glob("*/*.md")) <= {file for file, _ in links(index)}


def test_the_messages_under_troubleshooting_are_in_the_source():
    # Parsing joins the pieces of a string that is written over several lines.
    strings = "\n".join(
        node.value
        for path in ROOT.glob("src/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    messages = re.findall(r"(?m)^\| `(.*?)` \|", (DOCS / "guides/troubleshooting.md").read_text())
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert parts and [part for part in parts if part not in strings] == []


@pytest.mark.parametrize("code", blocks("<!-- gateway -->\n```toml"))
def test_gateway_examples_are_valid(repo, code):
    (repo / "fanfold.toml").write_text(code)
    assert read_gateway(repo, Config).under(stated_settings(repo)).default_agent == "general-purpose"


def test_the_routing_example_says_what_the_page_shows(repo):
    config, session = re.findall(r"```\w+\n(.*?)```", (DOCS / "reference/gateway.md").read_text(), re.S)
    (repo / "fanfold.toml").write_text(config)
    command, _, shown = session.partition("\n")
    assert fanfold(*command.split()[2:]).stdout == shown


def test_the_architecture_page_names_only_files_and_types_that_exist():
    page, source = (ROOT / "docs/concepts/architecture.md").read_text(), ROOT / "src/fanfold"
    paths = re.findall(r"`(\w+/[\w/.]*)`", page)
    assert len(paths) > 40
    assert [path for path in paths if not ((source / path).exists() or (ROOT / path).exists())] == []
    for name, path in re.findall(r"^\| `(\w+)` \| `(\S+\.py)` \|", page, re.MULTILINE):
        assert f"class {name}" in (source / path).read_text()
