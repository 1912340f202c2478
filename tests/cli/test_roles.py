import json

import pytest

from fanfold.cli import execute
from fanfold.executor.plugins import available
from fanfold.testing import Call
from tests.repos import commit, git
from tests.running import NATIVE, run


@pytest.fixture
def files(repo):
    roles = {
        "a.md": '---\nname: "differ\\e[2J"\ndescription: "D\\e]0;x\\a"\n'
        "tools: Bash(git diff:*), Odd\nmodel: opus\n---\n",
        "b.md": "---\ntools: [Read\n---\n",
        "c.md": "---\nname: lead\n---\n",
    }
    (repo / "mine").mkdir()
    for name, text in roles.items():
        (repo / "mine" / name).write_text(text)
    return repo / "mine"


def printed(capsys, *arguments, code=0):
    assert execute(["roles", *arguments]) == code
    return capsys.readouterr().out


def test_the_list_has_roles_warnings_and_what_was_skipped(files, capsys):
    listed = json.loads(printed(capsys, "--roles", "mine", "--agents", '{"inline": {}}', "--json"))
    assert listed["roles"][:2] == [
        {"name": "inline", "path": None, "tools": None, "model": None, "warnings": []},
        {
            "name": "differ",
            "path": str(files / "a.md"),
            "tools": ["Bash(git diff:*)"],
            "model": "opus",
            "warnings": ["Dropped, as no tool here matches: Odd."],
        },
    ]
    assert [list(skipped) for skipped in listed["skipped"]] == [["path", "reason"]] * 2
    (files.parent / "fanfold.toml").write_text('roles = ["mine"]\n')
    text = printed(capsys)
    for expected in ("! Dropped", "b.md:2: Not valid YAML", f"lead is shadowed by {files}/c.md", "Built in"):
        assert expected in text
    assert "\x1b" not in text


def test_one_role_is_shown_with_what_enforces_its_limits_on_each_worker(files, capsys):
    workers = json.loads(printed(capsys, "differ", "--roles", "mine", "--json"))["roles"][0]["workers"]
    assert list(workers) == available("worker")
    assert [(each["limit"], each["holds"]) for each in workers["native"]] == [
        ("tools", True),
        ("patterns", True),
    ]
    text = printed(capsys, "differ", "--roles", "mine")
    assert "\nnative\n  ✓ tools" in text and "\nshell: refuses its tasks\n" in text
    assert (
        json.loads(printed(capsys, "b", "--roles", "mine", "--json", code=2))["error"]["code"] == "bad_role"
    )


async def test_an_agent_gets_its_files_prompt_skill_and_limits_and_the_projects_instructions(repo, scripted):
    limits = "permission:\n  bash: deny\n  edit: {'*': deny, 'docs/*': allow}"
    role = f"---\ndescription: a: b\nskills: [s]\n{limits}\n---\nROLE"
    commit(
        repo, {".opencode/agent/writer.md": role, ".claude/skills/s/SKILL.md": "SKILL", "CLAUDE.md": "HOUSE"}
    )
    writes = [Call("Write", file_path=path, content="x") for path in ("main.py", "docs/a/b.md")]
    model = scripted(lambda request: "Done." if request.turn else writes)
    result = await run({"write": {"prompt": "Write", "role": "writer"}}, model=NATIVE)
    assert git(repo, "diff", "--name-only", "HEAD", result["branch"]) == "docs/a/b.md"
    first = model.requests[0]
    assert all(word in first.system for word in ("ROLE", "SKILL", "HOUSE")) and "Bash" not in first.tools
