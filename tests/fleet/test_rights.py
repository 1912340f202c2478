"""A role's patterns and hooks, from its file to a run's result."""

import json

import pytest

from fanfold.core.rights import Rights, Rule, ToolList
from fanfold.testing import Call, Shell
from fanfold.tools.permission import Permission
from tests.running import NATIVE, endings, kept, run
from tests.trust.asking import trust

pytestmark = pytest.mark.usefixtures("unconfined")


def write_role(repo, name, **keys):
    path = repo / f".claude/agents/{name}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (
        f"{key}: {json.dumps(value)}" for key, value in {"name": name, "description": name, **keys}.items()
    )
    path.write_text("\n".join(["---", *lines, "---", f"You are {name}."]))
    trust()


def hook(command, **more):
    return [{**more, "hooks": [{"type": "command", "command": command}]}]


async def test_only_the_allowed_command_runs_and_a_child_has_no_more_rights(repo, marks, scripted):
    write_role(repo, "differ", tools="Bash(git diff:*), Agent")
    diff, touch = "git diff --no-index --stat /dev/null README.md", f"touch {marks}/x"
    tries = [Shell(diff), Shell(touch), Shell(f"git diff; {touch}")]
    spawn = Call("Agent", description="child", prompt="child", subagent_type="general-purpose")
    replies = {"parent": [tries, spawn, "Done."], "child": [tries, "Done."]}
    model = scripted(lambda request: replies[request.prompt][request.turn])
    await run({"a": {"prompt": "parent", "role": "differ"}}, model=NATIVE)
    after = [request for request in model.requests if request.turn == 1]
    assert [request.prompt for request in after] == ["parent", "child"]
    for request in after:
        ran, *refused = request.results
        assert "1 file changed" in ran and all("Your role does not allow" in text for text in refused)
        assert not {"Write", "Read", "WebFetch"} & set(request.tools)
    assert not list(marks.iterdir())


async def test_a_hook_that_exits_2_stops_a_call_and_the_agent_is_told_why(repo, scripted):
    guard = "if grep -q forbidden; then echo Use another name. >&2; exit 2; fi"
    write_role(repo, "careful", hooks={"PreToolUse": hook(guard, matcher="Bash")})
    model = scripted(lambda request: [Shell("touch forbidden"), Shell("touch fine"), "Done."][request.turn])
    result = await run({"a": {"prompt": "Make a file.", "role": "careful"}}, model=NATIVE)
    assert model.requests[1].results == ["A hook refused this Bash call: Use another name."]
    assert endings(result) == {"a": "merged"} and kept(repo, "fine") and not kept(repo, "forbidden")


async def test_a_start_hook_briefs_the_agent_and_a_stop_hook_sends_it_back(repo, scripted):
    check = "test -e tested || { echo Run the tests first. >&2; exit 2; }"
    write_role(repo, "tidy", hooks={"SubagentStart": hook("echo It is Tuesday."), "Stop": hook(check)})
    model = scripted(
        lambda request: [Shell("touch a"), "Done.", Shell("touch tested"), "Done."][request.turn]
    )
    result = await run({"a": {"prompt": "Make a file.", "role": "tidy"}}, model=NATIVE)
    assert "It is Tuesday." in model.requests[0].system and "Run the tests first." in model.requests[2].last
    assert endings(result) == {"a": "merged"} and kept(repo, "tested")


@pytest.mark.parametrize("isolation", ["sandbox", "process"])
async def test_a_reader_that_lists_a_shell_has_one_only_where_it_cannot_write(repo, scripted, isolation):
    write_role(repo, "critic", tools="Read, Bash")
    replies = [
        Call("Bash", command="touch made; git log --oneline"),
        Call("Read", file_path="README.md"),
        "Fine.",
    ]
    model = scripted(lambda request: replies[request.turn])
    result = await run({"a": "Look"}, model=NATIVE, role="critic", read_only=True, isolation=isolation)
    assert ("Start" in model.requests[1].results[0]) == (isolation == "sandbox")
    assert result["status"] == "done" and not (repo / "made").exists()


async def test_a_role_with_no_tool_to_edit_with_is_not_expected_to_change_anything(repo, scripted):
    write_role(repo, "critic", tools="Read, Bash")
    scripted(lambda request: "Fine.")
    assert (await run({"a": "Look"}, model=NATIVE, role="critic"))["status"] == "done"


@pytest.mark.parametrize(
    ("keys", "call"),
    [
        ({"disallowedTools": "Edit(*)"}, Call("Write", file_path="a", content="")),
        ({"disallowedTools": "Read(*)"}, Call("Grep", pattern="hello")),
        (
            {"disallowedTools": "Write(README.md)"},
            Call("Edit", file_path="README.md", old_string="h", new_string=""),
        ),
        ({"features": {"shell_tool": False}}, Call("Bash", command="true")),
        ({"default_permissions": ":read-only"}, Call("Write", file_path="a", content="")),
    ],
)
async def test_a_denial_holds_however_it_is_spelt(repo, scripted, keys, call):
    write_role(repo, "limited", **keys)
    model = scripted(lambda request: "Done." if request.turn else call)
    await run({"a": "Try"}, model=NATIVE, role="limited")
    assert "not allow" in model.requests[1].results[0]


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://a.example/acme/x", True),
        ("https://a.example/acme/..%2Fother", False),
        ("https://a.example/acme-other", False),
        ("https://b.example/", False),
    ],
)
def test_a_url_pattern_allows_only_its_path_and_denies_its_whole_host(url, allowed):
    allow = (Rule("WebFetch", "https://a.example/acme/*"), Rule("WebFetch", "domain:b.example"))
    rights = Rights((ToolList(allow, (Rule("WebFetch", "b.example:8080/admin*"),)),))
    assert (Permission(rights, None).fault("WebFetch", {"url": url}) is None) == allowed
