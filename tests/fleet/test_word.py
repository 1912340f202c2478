"""The agent's word: what blocks a task, what is asked once more, and how a blocked task goes on."""

import asyncio
from collections import Counter

from fanfold import Fleet
from fanfold.runs.client import RunClient
from fanfold.store.runs import find_run
from fanfold.testing import Call, Shell
from tests.in_process import command
from tests.repos import git
from tests.running import NATIVE, by_name, endings, eventually, kept, report, run, tasks_of

TEXT_CALL = '<tool_call>{"name": "Write", "arguments": {"file_path": "b", "content": "b"}}</tool_call>'


def write(name, content="x"):
    return Call("Write", file_path=name, content=content)


def by_turn(replies):
    """Each task's replies in order. The last is repeated."""
    return lambda request: (own := replies[request.prompt])[min(request.turn, len(own) - 1)]


def codes(result):
    return {task["name"]: task["reason"]["code"] for task in result["tasks"] if task["reason"]}


async def test_a_withheld_task_is_blocked_shown_and_goes_on_once_it_is_answered_or_approved(repo, scripted):
    replies = {
        "half": [write("half"), "Done: the first file\n\n**Partial:** the second needs a key"],
        "asks": [
            Call("Read", file_path="absent"),
            "Question: which table?",
            write("asks"),
            "Done: Use users",
        ],
        "later": [write("later"), "Wrote it."],
        "mute": ["I could not", "I could not", write("mute"), "Done: Manage after all"],
    }
    model = scripted(by_turn(replies))
    tasks = {name: {"prompt": name} for name in replies} | {"later": {"prompt": "later", "after": ["asks"]}}
    first = await run(tasks, model=NATIVE)
    name = first["run"]
    assert (first["status"], first["branch"], kept(repo, "half")) == ("paused", None, {"x"})
    assert codes(first) == {"half": "partial", "asks": "question", "later": "upstream", "mute": "cannot"}
    assert by_name(first)["asks"]["reason"]["message"] == "which table?"
    assert Counter(request.prompt for request in model.requests) == {"half": 2, "asks": 2, "mute": 2}
    shown = await asyncio.to_thread(command, "show", name)
    assert "asks, question: which table?" in shown and f"fanfold resume {name} --approve half" in shown
    assert "the second needs a key" in (await asyncio.to_thread(command, "ps"))

    sent = await asyncio.to_thread(report, "send", name, "asks", "The users table.", code=3)
    assert codes(sent) == {"half": "partial", "mute": "cannot"}
    second = await run(tasks, model=NATIVE, resume=name, approve=["half"])
    assert second["status"] == "done" and set(endings(second).values()) == {"merged"}
    assert sum(request.prompt == "half" for request in model.requests) == 2
    assert [r.last for r in model.requests if r.prompt == "asks"][-1].endswith("The users table.")
    subjects = git(repo, "log", "-4", "--format=%s", second["branch"]).splitlines()
    assert sorted(subjects) == ["Manage after all", "Update half", "Update later", "Use users"]


async def test_a_reminder_is_no_repair_and_a_repair_keeps_the_subject(repo, scripted):
    replies = {
        "slips": [write("a"), TEXT_CALL, write("b"), "Done: Add both"],
        "stuck": [write("stuck"), TEXT_CALL],
        "mends": [
            "Done",
            write("m"),
            "Done: Add m\n\nAs asked.\nSigned-off-by: Me",
            write("n"),
            "Done: Fix it",
        ],
        "gives-up": [write("g"), "Done: Add g", "Cannot: the check is wrong"],
    }
    scripted(by_turn(replies))
    checks = {"mends": "test -e n", "gives-up": "test -e never"}
    result = await run({n: {"prompt": n, "check": checks.get(n)} for n in replies}, model=NATIVE, repairs=1)
    assert endings(result) == {
        "slips": "merged",
        "stuck": "blocked",
        "mends": "merged",
        "gives-up": "blocked",
    }
    assert codes(result) == {"stuck": "partial", "gives-up": "cannot"}
    assert by_name(result)["slips"]["files"] == ["a", "b"]
    assert "Add m\n\nAs asked.\n\nFanfold-Run: " in git(repo, "log", "--format=%B", result["branch"])


async def test_a_run_of_unneeded_tasks_is_done_and_a_reader_needs_no_word(repo, scripted):
    scripted(by_turn({"a": ["It is already done", "Unneeded: it is there"], "faq": ["Question: why?"]}))
    result = await run({"a": "a", "faq": {"prompt": "faq", "read_only": True}}, model=NATIVE)
    assert (result["status"], endings(result)) == ("done", {"a": "unchanged", "faq": "done"})


async def test_a_partial_child_or_candidate_is_not_taken_and_does_not_hold_the_run(repo, scripted):
    replies = {
        "parent": [Call("Agent", description="part", prompt="child"), write("own"), "Done: Do it myself"],
        "child": [write("child"), "Partial: half"],
        "try": [write("try"), "Partial: half"],
    }
    model = scripted(by_turn(replies))
    result = await run({"parent": "parent", "try": {"prompt": "try", "land": False}}, model=NATIVE)
    assert result["status"] == "done" and by_name(result)["parent"]["files"] == ["own"]
    assert [task["status"] for task in result["tasks"]] == ["done", "blocked", "blocked"]
    assert any("blocked" in text for request in model.requests for text in request.results)


async def test_a_question_is_answered_while_the_run_goes_on(repo, scripted):
    replies = by_turn({"asks": ["Question: which?", write("asks"), "Done: It"], "slow": ["Unneeded: no"]})

    async def script(request):
        if request.prompt == "slow":
            await eventually(lambda: fleet.report()["branch"])
        return replies(request)

    scripted(script)
    async with Fleet(tasks=tasks_of({"asks": "asks", "slow": "slow"}), model=NATIVE) as fleet:
        await eventually(lambda: fleet.report()["needs"])
        client = RunClient(find_run(fleet.report()["run"], repo))
        assert await asyncio.to_thread(client.send, by_name(fleet.report())["asks"]["id"], "That one.")
    assert endings(fleet.report()) == {"asks": "merged", "slow": "unchanged"}


async def test_a_repair_may_withdraw_its_change_by_saying_so(repo, scripted):
    def steps(last):
        return [Shell("touch bad"), "Done: Add it", Shell("rm bad"), last]

    scripted(by_turn({"meant": steps("Unneeded: it is there"), "slip": steps("Done: Add it")}))
    result = await run({"meant": "meant", "slip": "slip"}, model=NATIVE, check="! test -e bad", repairs=1)
    assert endings(result) == {"meant": "unchanged", "slip": "failed"}
    assert [bool(task["commit"]) for task in result["tasks"]] == [False, True]


async def test_a_bare_resume_that_changes_nothing_leaves_the_word_standing(repo, scripted):
    scripted(by_turn({"half": [write("half"), "Partial: no schema", "There is still no schema."]}))
    first = await run({"half": "half"}, model=NATIVE)
    assert codes(await run({"half": "half"}, model=NATIVE, resume=first["run"])) == {"half": "partial"}


async def test_a_commit_closes_only_the_issue_that_its_task_names(repo):
    said = "printf 'Done: Fixes \\0433, closes: o/r\\0434'"
    result = await run({"a": f"touch a; {said} #3"})
    assert git(repo, "log", "-1", "--format=%s", result["branch"]) == "Fixes #3, closes: issue o/r#4"
