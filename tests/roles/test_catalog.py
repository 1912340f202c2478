"""Finding roles, and the project's instructions."""

import os
import re
from pathlib import Path

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.rights import TOOLS
from fanfold.roles import search_paths
from fanfold.roles.catalog import load
from fanfold.roles.instructions import MAX_CHARS, project_instructions


def named(name, body=""):
    return f"---\nname: {name}\n---\n{body}"


def test_each_source_shadows_those_below_it(project, home, save):
    files = {
        "organisation": search_paths.ORGANISATION / ".claude/agents/a.md",
        "json": None,
        "option": "extra/deep/a.md",
        "near": "sub/.github/agents/a.agent.md",
        "claude": ".claude/agents/a.md",
        "repeat": ".claude/agents/b.md",
        "codex": ".codex/agents/a.md",
        "gemini": ".gemini/agents/a.md",
        "opencode": ".opencode/agent/a.md",
        **{
            f"user {vendor}": home / vendor / "agents/a.md"
            for vendor in (".claude", ".codex", ".gemini", ".config/opencode", ".copilot")
        },
    }
    paths = {source: file and save(file, named("Plan", source)) for source, file in files.items()}
    save(project.parent / ".claude/agents/a.md", named("plan", "above the project"))
    agents = '{"plan": {"prompt": "json"}}'
    for left, (source, path) in enumerate(paths.items()):
        found = load(project / "sub", ["../extra"], agents)
        assert found.find("plan").prompt == source
        assert ["is shadowed by" in each.reason for each in found.skipped] == [True] * (len(paths) - left)
        agents = agents if path else None
        path and path.unlink()
    assert Path(load(project).find("plan").path).parent == search_paths.BUILT_IN


def test_a_role_keeps_its_name_and_is_found_by_any_spelling_that_only_it_has(project, save):
    for file, name in {
        "a": "'SE: Architect/Lead'",
        "b": "C# Expert",
        "c": "C++ Expert",
        "d": "검토자",
    }.items():
        save(f".claude/agents/{file}.md", named(name))
    save(".github/agents/nameless.agent.md", "---\ndescription: D\n---\n")
    found = load(project)
    asked = ["se-architect-lead", "a", "c#-expert", "C++ EXPERT", "검토자", "nameless"]
    assert [found.find(name).name for name in asked] == [
        *["SE: Architect/Lead"] * 2,
        *["C# Expert", "C++ Expert", "검토자", "nameless"],
    ]
    for name, hint in {"c-expert": "Expert", "explor": "Did you mean 'explore'"}.items():
        with pytest.raises(UsageError, match=f"There is no role.*{hint}"):
            found.find(name)


def test_links_are_followed_but_loops_and_pipes_hold_nothing_up(project, save):
    folder = save(".claude/agents/own.md", named("own")).parent
    (folder / "shared").symlink_to(save("../shared/linked.md", named("linked")).parent)
    (folder / "again").symlink_to(folder)
    (folder / "loop.md").symlink_to("loop.md")
    (folder / "dangling.md").symlink_to("gone")
    os.mkfifo(folder / "pipe.md")
    found = load(project, [".claude/agents"])
    assert [role.name for role in found.roles[:2]] == ["own", "linked"]
    assert [Path(each.path).name for each in found.skipped] == ["dangling.md", "loop.md", "pipe.md"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dirs": ["gone"]}, "gone is not a folder"),
        ({"agents": "{'a': 1}"}, "--agents:1: Not valid JSON"),
        ({"agents": r'{"a": {"prompt": "\ud800"}}'}, "which is not text"),
        ({"agents": "[]"}, "should be a JSON object"),
        ({"agents": "[" * 100_000}, "Nested more than"),
        ({"agents": '{"a": "text"}'}, "'a' should be an object"),
        ({"agents": '{"a": {"maxTurns": 1.5}}'}, "'maxTurns' should be a whole number"),
    ],
)
def test_a_bad_option_is_an_error(project, options, message):
    with pytest.raises(UsageError, match=message):
        load(project, **options)


def test_instructions_are_agents_md_or_else_claude_md_from_the_top_down(project, save):
    assert project_instructions(project) == ""
    save("../AGENTS.md", "above")
    save("CLAUDE.md", "claude\r\ncafé".encode("utf-16"))
    assert project_instructions(project) == "claude\ncafé"
    save("AGENTS.md", "agents")
    save("sub/CLAUDE.md", "sub")
    assert project_instructions(project / "sub") == "agents\n\nsub"


def test_instructions_are_bounded_and_never_come_from_outside_the_project(project, home, save):
    (project / "AGENTS.md").symlink_to(save(home / "key", "PRIVATE"))
    (project / "CLAUDE.md").symlink_to(save("docs/rules.md", "word " * MAX_CHARS))
    text = project_instructions(project)
    assert text.startswith("word") and text[MAX_CHARS:] == "\n[Cut. The rest is in docs/rules.md.]"


# The words of which a file must have one, to be given each tool.
EVIDENCE = {
    "Read": "read|codebase",
    "Write": "write|edit",
    "Edit": "edit|replace",
    "Glob": "glob|search|codebase",
    "Grep": "grep|search|codebase",
    "Bash": "bash|shell|runCommands|runInTerminal",
    "WebFetch": "fetch|web",
    "WebSearch": r"web_?search|web\b(?!/)",
    "Agent": "agent|task",
}


@pytest.mark.skipif("FANFOLD_ROLE_CORPUS" not in os.environ, reason="FANFOLD_ROLE_CORPUS names no folder")
def test_every_public_role_loads_and_gains_nothing(project, tmp_path):
    """Each file is loaded alone, so that none is shadowed, and is held against its own text."""
    corpus = Path(os.environ["FANFOLD_ROLE_CORPUS"])
    files = [path for path in corpus.rglob("*") if path.suffix in (".md", ".toml") and path.stem != "README"]
    assert files
    for number, path in enumerate(files):
        (folder := tmp_path / str(number)).mkdir()
        (folder / path.name).symlink_to(path)
        role, text = load(project, [str(folder)]).roles[0], path.read_text()
        assert (role.path, bool(role.prompt and role.description)) == (str(folder / path.name), True)
        if path.suffix == ".toml":
            assert role.read_only == ('sandbox_mode = "read-only"' in text), path
            continue
        head = text.split("\n---")[0]
        listed = re.search(r"^tools:.*(\n[ -].*)*", head, re.MULTILINE)
        offered = {tool for tool in TOOLS if role.rights.offers(tool)}
        if listed and re.search(": (true|false)", listed[0]):
            off = {name.title() for name in re.findall(r"(\w+): false", listed[0].replace("task", "agent"))}
            assert not offered & off, path
        elif listed:
            assert all(re.search(EVIDENCE[tool], listed[0], re.IGNORECASE) for tool in offered), path
            assert offered >= set(re.findall(r"\w+", listed[0])) & set(TOOLS), path
        for tool, entries in re.findall(r"^  (bash|edit):\n((?:    .*\n?)+)", head, re.MULTILINE):
            assert "deny" not in entries or not role.rights.frees(tool.title()), path


def test_the_role_in_the_docs_is_read(project, save):
    page = (Path(__file__).parents[2] / "docs/reference/roles.md").read_text()
    save(*re.search(r"(?ms)^`([\w./]+)`\n```\w+\n(.*?)^```", page).groups())
    role = load(project).find("differ")
    assert (role.rights.patterned, role.models, role.warnings) == (True, ("haiku",), ())
