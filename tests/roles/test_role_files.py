"""Role files as people save and type them."""

import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanfold.core.errors import UsageError
from fanfold.core.rights import TOOLS
from fanfold.roles.catalog import load
from fanfold.roles.tool_grants import usable_tools

BODY = "Review the café.\n\n---\n\nUse {braces}, ${HOME} and $1.\n\n```\n---\ntools: Bash\n---\n```"
FIXTURES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_role_is_the_same_however_it_was_saved_or_quoted(project, save, encoding, ending):
    roles = []
    for description in ('"Use when: asked"', "Use when: asked"):
        text = f"---\nname: x\ndescription: {description}\ntools: Read, Grep\n---\n{BODY}\n"
        save(".claude/agents/x.md", text.replace("\n", ending).encode(encoding))
        roles.append(load(project).find("x"))
    quoted, bare = roles
    assert replace(bare, warnings=()) == quoted
    assert (quoted.description, quoted.prompt) == ("Use when: asked", BODY)
    assert usable_tools(quoted) == ["Read", "Grep"]
    assert bare.warnings == ("The frontmatter is not valid YAML (line 3), so it was read key by key.",)


def test_of_a_long_description_a_hopeless_file_and_a_readme_only_the_first_runs(project, save):
    prose = 'Use it so:\n<example>\nContext: a bug\nuser: "Fix it"\nassistant: "I will"\n</example>'
    save(".claude/agents/long.md", f"---\nname: long\ndescription: {prose}\ntools: Read\n---\nBody")
    hopeless = save(".claude/agents/reviewer.md", "---\nname: reviewer\n\ntools: [Read, {Grep\n---\nBody")
    readme = save(".claude/agents/README.md", "# Our roles\n\n---\n\nname: none\n")
    found = load(project)
    assert (found.find("long").description, usable_tools(found.find("long"))) == (prose, ["Read"])
    reasons = {skipped.path: skipped.reason for skipped in found.skipped}
    assert reasons[str(hopeless)].startswith(f"{hopeless}:4: Not valid YAML")
    assert reasons[str(readme)].startswith("Not a role")
    with pytest.raises(UsageError, match=r"cannot run.*reviewer\.md:4:"):  # Nor does the built-in stand in.
        found.find("reviewer")
    with pytest.raises(UsageError, match=r"was skipped\. Not a role"):
        found.find("readme")


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ("description: a: b\n  tools: Read", 4),
        ("description: a\n- tools: Read", 4),
        ("description: a\ntools Read, Grep", 4),
        ("description: a\ntools\uff1a Read", 4),
        ("description: a: b\ntools: Bash\nmore\ntools: Read", 5),
        ("description: one\n---\ntwo\ntools: Read", 4),
        ("tools: Read\nTools: Bash", 4),
        ("tool: Read", 3),
        ("description: a: b\ndisalowedTools: Bash", 4),
        ("disallowedTools: Wirte", 3),
        ("disallowedTools: {Bash: true}", 3),
        ("tools: Bash(git diff:*", 3),
        ("tools: Bash()", 3),
        pytest.param("agents: " + "a," * 501, 3, id="too many"),
        ("deny: &d [Bash]\ndescription: a: b\ndisallowedTools: *d", 5),
        ("tools:\n  - Bash(git commit: *)", 4),
        ("tools:\n  bash: maybe", 3),
        ("permission:\nbash: deny", 3),
        ("permission:\n  bash: never", 3),
        ("permissions:\n  deny: [Bash]", 3),
        ("permissionMode: readonly", 3),
        ("model: haiku\nmaxTurns: ten", 4),
        ("maxTurns: 0", 3),
        ("isolation: docker", 3),
        ("hooks:\n  PreToolUse:\n    - type: prompt\n      prompt: Is it safe?", 3),
        ("hooks:\n  PreTooUse: [{command: ./guard}]", 3),
        ("hooks:\n  PreToolUse: [{matcher: 'Bash(', command: ./guard}]", 3),
        ("hooks:\n  PreToolUse: [{matcher: Bash}]", 3),
        ("mcpServers:\n  db: {command: db, args: {a: b}}", 3),
        ("tools: " + "[" * 200, 3),
    ],
)
def test_a_limit_that_cannot_be_read_makes_the_role_unusable_and_names_its_line(role, keys, line):
    with pytest.raises(UsageError, match=rf"cannot run\. \S*x\.md:{line}: "):
        role(keys)


@pytest.mark.parametrize(
    "keys",
    [
        "tools:Read",
        "tools = Read",
        "TOOLS: read",
        "\uff54\uff4f\uff4f\uff4c\uff53: Read",
        "description: a\n\x1b[31mtools: Read\x1b[0m",
        "allowed-tools: Read",
        "tools:\xa0Read",
        "tools: \u201cRead\u201d",
        "tools:\n\t- Read",
        "tools:\n\xa0\xa0- Read",
        "description: a: b\ntools:\n- Read  # only",
        "description: Fixes #12\ntools: Read\ndescription: again",
        'description: "never closed\ntools: Read',
        "description: [draft] a role\ntools: Read\ncolor: #f00",
        "description: \x1b[31mred\ntools: Read",
    ],
)
def test_a_limit_survives_slips_of_the_hand(role, keys):
    assert usable_tools(role(keys)) == ["Read"]


PROSE = st.lists(
    st.sampled_from(
        ["a: b", "user: hi", '"', "'", "[", "{", "- x", "  y", "\ty", "#", "*x", "&x", "|", ">", "!", "", "%"]
    ),
    max_size=5,
).map("\n".join)


@settings(FIXTURES, max_examples=100)
@given(PROSE, st.lists(st.sampled_from(TOOLS), unique=True, min_size=1), st.booleans(), st.booleans())
def test_no_description_lets_a_role_gain_a_tool(role, prose, tools, as_list, first):
    lines = [
        f"description: {prose}",
        "tools: " + ("\n  - ".join(["", *tools]) if as_list else ", ".join(tools)),
    ]
    assert usable_tools(role("\n".join(reversed(lines) if first else lines))) == tools


def test_an_alias_bomb_is_never_expanded(role):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 30)]
    bomb = "\n".join([f"l0: &l0 {'x' * 20_000}", *levels])
    assert usable_tools(role(f"{bomb}\ntools: Read")) == ["Read"]
    with pytest.raises(UsageError, match=r"x\.md:33: "):
        role(f"{bomb}\ntools: *l29")


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("x.md", "---\nname: x\n---\n" + "a" * 2**20, "x.md:1: Larger than 1 MiB"),
        ("x.md", "\n---\nname: x\ntools: Read\n", "x.md:2: The frontmatter never ends"),
        ("x.md", "```md\n---\nname: x\n---\n```\n", "x.md:1: This stands before the frontmatter"),
        ("x.md", bytes(range(256)), "x.md:1: This is binary"),
        ("x.md", "---\ntitle: Notes\n---\n", "none of a role's keys"),
        ("x.md", "---\nname: x\ndisable: true\n---\n", "disabled"),
        ("x.md", "---\nname: x\nkind: remote\n---\n", "remote agent"),
        ("SKILL.md", "---\nname: x\n---\n", "a skill"),
        ("x.toml", 'name = "x"\nsandbox_mode = read-only\n', "x.toml:2: Not valid TOML"),
        ("x.toml", 'name = "x"\n\nsandbox_mode = "none"\n', "x.toml:3: 'sandbox_mode' should be one of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_skipped_file_is_listed_with_its_reason(project, save, name, content, reason):
    save(f".claude/agents/{name}", content)
    found = load(project)
    assert [reason in skipped.reason for skipped in found.skipped] == [True]
    with pytest.raises(UsageError):
        found.find("x")


def test_codex_toml_and_agents_json_give_the_same_role_as_markdown(project, save):
    keys = "description: D\nmodel: gpt-5.4\neffort: high\npermissionMode: plan"
    save(".claude/agents/a.md", f"---\n{keys}\n---\nP")
    save(
        ".codex/agents/b.toml",
        'description = "D"\nmodel = "gpt-5.4"\nmodel_reasoning_effort = "high"\nsandbox_mode = "read-only"\n'
        'nickname_candidates = ["Bo"]\ndeveloper_instructions = """\nP\n"""\n',
    )
    given = {
        "description": "D",
        "model": "gpt-5.4",
        "effort": "high",
        "permissionMode": "plan",
        "prompt": "P",
    }
    found = load(project, agents=json.dumps({"c": given}))
    (one,) = {replace(found.find(name), name="", path=None) for name in "abc"}
    assert (one.prompt, one.models, one.effort, one.read_only) == ("P", ("gpt-5.4",), "high", True)


@pytest.mark.parametrize(
    ("model", "models"),
    [
        ("inherit", ()),
        ("Sonnet", ("sonnet",)),
        ("claude-haiku-4-5", ("claude-haiku-4-5",)),
        ("Claude Opus 4.5 (copilot)", ("opus",)),
        ("[GPT-5.4, Gemini 2.5 Pro]", ("gpt-5.4", "gemini-2.5-pro")),
        ("GPT-4.1 | 'claude-3.5-sonnet'", ("gpt-4.1", "sonnet")),
        ("anthropic/claude-sonnet-4-6", ("anthropic/claude-sonnet-4-6", "claude-sonnet-4-6")),
        ("openai-chat:Qwen/Qwen3.5", ("openai-chat:Qwen/Qwen3.5",)),
        ("--yolo", ()),
    ],
)
def test_models_come_as_tiers_and_ids(role, model, models):
    assert role(f"model: {model}").models == models


def test_the_remaining_keys_are_honoured_and_a_bad_wish_only_warns(role):
    one = role("maxTurns: 7\nbackground: true\nisolation: worktree\neffort: extreme\ntimeout_mins: 5")
    assert (one.max_turns, one.background, one.own_tree, one.isolation, one.effort) == (
        7,
        True,
        True,
        None,
        None,
    )
    assert [warning.split()[0] for warning in one.warnings] == ["timeout_mins", "'effort'"]
    other = role("steps: 3\nisolation: vm\nreasoningEffort: none")
    assert (other.max_turns, other.own_tree, other.isolation, other.effort) == (3, False, "vm", "minimal")
