"""An export is made by a later process than the run, and must learn the project's secrets itself."""

import asyncio

import pytest

from fanfold.core.secrets import register_secrets
from tests.in_process import command
from tests.repos import commit, git
from tests.running import run


@pytest.mark.parametrize("export", [["audit", "-o"], ["show", "--html", "-o"]], ids=["audit", "page"])
def test_a_projects_secrets_reach_no_export_made_from_elsewhere(repo, marks, unconfined, monkeypatch, export):
    commit(repo, {".gitignore": ".env\n"})
    (repo / ".env").write_text("SHOP_KEY=plum-4417-quince\n")
    git(repo, "remote", "add", "origin", "https://me:pear-9052-damson@h.test/a")
    name = asyncio.run(run({"a": "touch a # visible plum-4417-quince pear-9052-damson"}))["run"]
    register_secrets(repo, {})
    monkeypatch.chdir(marks)
    command(export[0], name, *export[1:], "exported")
    text = (marks / "exported").read_text()
    assert "visible [redacted:SHOP_KEY in .env] [redacted:git credential 1]" in text
    assert "plum-4417" not in text and "pear-9052" not in text
