"""The examples in the docs run, and the docs name what exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fanfold.core.settings import Settings
from fanfold.flows.config import read_gateway, stated_settings
from fanfold.gateway.config import Config
from fanfold.testing import ScriptedModel, Shell
from scripts import write_reference
from tests.repos import commit, git
from tests.running import NATIVE, fanfold

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(opening):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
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


def test_the_command_reference_is_up_to_date():
    assert write_reference.PAGE.read_text() == write_reference.page(), (
        "Run: .venv/bin/python scripts/write_reference.py"
    )


def test_every_setting_is_in_the_command_reference():
    words = set(re.findall(r"`(?:--)?([\w-]+)", write_reference.PAGE.read_text()))
    assert {key.replace("_", "-") for key in Settings.model_fields} - words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
        ]


@pytest.mark.parametrize("code", blocks("<!-- gateway -->\n```toml"))
def test_gateway_examples_are_valid(repo, code):
    (repo / "fanfold.toml").write_text(code)
    assert read_gateway(repo, Config).under(stated_settings(repo)).default_agent == "general-purpose"


def test_the_routing_example_says_what_the_page_shows(repo):
    config, session = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/gateway-routing.md").read_text(), re.S)
    (repo / "fanfold.toml").write_text(config)
    command, _, shown = session.partition("\n")
    assert fanfold(*command.split()[2:]).stdout == shown
