"""Agents that start agents."""

import asyncio
import json
import re
import shlex

import pytest

from fanfold import Fleet, UsageError
from fanfold.testing import Call, Hang, Refuse, Shell
from tests.repos import git
from tests.running import (
    FANFOLD,
    NATIVE,
    awaiting,
    by_name,
    endings,
    eventually,
    fanfold,
    kept,
    report,
    run,
    start,
    until,
)

PLAN = dict.fromkeys(["whyParallel", "whyNotLocal", "independence", "expectedReceiptShape"], "Because")


def agent(prompt, **more):
    return Call("Agent", description=prompt, prompt=prompt, **more)


def playing(**parts):
    """A script from each prompt's replies, turn by turn. A function among them is given the request."""

    def script(request):
        replies = parts[request.prompt.split()[0]]
        reply = replies[min(request.turn, len(replies) - 1)]
        return reply(request) if callable(reply) else reply

    return script


def heard(model, prompt):
    """All that was ever sent to the agent with this prompt."""
    return json.dumps(
        [request for request in model.requests if request.prompt == prompt][-1].body["messages"]
    )


def repeat_results(request):
    return "\n".join(["Unneeded: I only asked", *request.results])


def nickname(request):
    return re.search(r"([\w-]+) \(\S*,? ?agent://", json.dumps(request.body["messages"][1:]))[1]


async def test_children_work_at_once_on_the_parents_files_and_land_only_with_it(repo, marks, scripted):
    model = scripted(
        playing(
            lead=[
                Shell("echo private-draft > draft"),
                [agent("left"), agent("right")],
                Shell("cat left right > both"),
                "Done",
            ],
            left=[
                Shell(f'touch "$MARKS/left"; {awaiting("right")}; cp draft left; rm README.md'),
                "Left done",
            ],
            right=[Shell(f'touch "$MARKS/right"; {awaiting("left")}; echo r > right'), "Right done"],
        )
    )
    result = await run({"lead": "lead the secret plan"}, model=NATIVE, jobs=2, check="true")
    assert endings(result) == {"lead": "merged", "lead/left": "merged", "lead/right": "merged"}
    assert [task["parent"] for task in result["tasks"]] == [None, *[result["tasks"][0]["id"]] * 2]
    assert len({task["nickname"] for task in result["tasks"]}) == 3
    assert git(repo, "rev-list", "--count", f"main..{result['branch']}") == "1"
    assert git(repo, "show", f"{result['branch']}:both") == "private-draft\nr"
    assert result["tasks"][0]["files"] == ["README.md", "both", "draft", "left", "right"]
    assert "secret plan" not in heard(model, "left") and "cp draft" not in heard(
        model, "lead the secret plan"
    )
    shown = fanfold("show").stdout
    assert re.search(rf"└ {result['tasks'][1]['nickname']} left .*taken by its parent", shown)


async def test_a_conflicting_child_changes_nothing_and_its_parent_gets_the_patch(repo, scripted):
    scripted(
        playing(
            lead=[
                agent("child", run_in_background=True),
                [Shell("echo mine > config.txt"), Call("Wait")],
                repeat_results,
            ],
            child=[Shell("echo theirs > config.txt; touch clean"), "Done"],
        )
    )
    result = await run({"lead": "lead"}, model=NATIVE, jobs=1)
    assert endings(result) == {"lead": "merged", "lead/child": "conflict"} and result["status"] == "done"
    assert result["tasks"][0]["files"] == ["config.txt"] and "+theirs" in result["tasks"][0]["summary"]


async def test_a_fork_sees_its_parents_conversation(repo, scripted):
    def script(request):
        if request.last == "twin":
            return "I remember" if "private-draft" in json.dumps(request.body) else "I know nothing"
        return [Shell("echo private-draft"), agent("twin", fork=True), "Unneeded: asked"][request.turn]

    scripted(script)
    assert (await run({"lead": "lead"}, model=NATIVE))["tasks"][1]["summary"] == "I remember"


async def test_a_read_only_agents_children_are_read_only_too(repo, scripted):
    model = scripted(
        playing(
            lead=[[agent("child"), agent("touch made", worker="shell")], repeat_results],
            child=[Call("Write", file_path="made", content=""), "Done"],
        )
    )
    result = await run({"lead": {"prompt": "lead", "read_only": True}}, model=NATIVE)
    assert endings(result) == {"lead": "done", "lead/child": "failed"} and not (repo / "made").exists()
    assert "may run no command" in result["tasks"][0]["summary"]
    assert all("Bash" not in request.tools and "Agent" in request.tools for request in model.requests)


async def test_ten_long_answers_reach_their_parent_bounded_and_can_be_read_whole(repo, scripted):
    plan = {**PLAN, "maxInlineTokens": 100_000}
    model = scripted(
        playing(
            lead=[
                [agent(f"long {n}", run_in_background=True, plan=plan) for n in range(10)] + [Call("Wait")],
                lambda request: Call(
                    "ReadOutput", agent=re.findall(r"agent://\w+", request.results[-1])[-1], offset=49_990
                ),
                repeat_results,
            ],
            long=["x" * 50_000 + "THE END"],
        )
    )
    result = await run({"lead": "lead"}, model=NATIVE, read_only=True, jobs=1)
    receipts = next(request for request in model.requests if request.turn == 1).results[-1]
    assert len(receipts) <= 16_000 and receipts.count("[cut;") == 10
    assert result["tasks"][0]["summary"].endswith("of 50,007]\nxxxxxxxxxxTHE END")
    assert len(heard(model, "lead")) < 30_000


async def test_a_background_childs_end_is_announced_once_to_a_busy_parent(repo, marks, scripted):
    model = scripted(
        playing(
            lead=[agent("child", run_in_background=True), Shell(awaiting("ended")), Shell("true"), "Done"],
            child=["The answer is 42"],
        )
    )
    async with Fleet(model=NATIVE) as fleet:
        fleet.spawn("lead")
        await eventually(lambda: len(model.requests) == 3)
        while fleet.report()["tasks"][1]["status"] != "unchanged":
            await asyncio.sleep(0.01)
        (marks / "ended").touch()
    assert heard(model, "lead").count("The answer is 42") == 1


async def test_a_wait_that_times_out_cancels_nothing(repo, marks, scripted):
    scripted(
        playing(
            lead=[
                agent("child", run_in_background=True),
                Call("Wait", timeout=0.05),
                lambda request: [Shell(f"echo '{request.results[0]}' > \"$MARKS/go\""), Call("Wait")],
                "Done",
            ],
            child=[Shell(f"{awaiting('go')}; touch made"), "Done"],
        )
    )
    result = await run({"lead": "lead"}, model=NATIVE)
    assert "still " in (marks / "go").read_text() and result["tasks"][0]["files"] == ["made"]


async def test_a_parents_end_stops_its_children_and_reports_what_it_left(repo, marks, scripted):
    scripted(
        playing(
            lead=[agent("child", run_in_background=True), Shell(f"{awaiting('on')}; touch own"), "Done"],
            child=[Shell('echo half > half; touch "$MARKS/on"; sleep 300')],
        )
    )
    result = await run({"lead": "lead"}, model=NATIVE)
    assert endings(result) == {"lead": "merged", "lead/child": "stopped"} and kept(repo, "half") == {"half"}
    assert any("did not collect the work of lead/child" in notice for notice in result["notices"])


@pytest.mark.parametrize("same", [True, False])
async def test_agents_that_each_start_five_copies_of_themselves_stay_finite(repo, scripted, same):
    def script(request):
        if request.turn:
            return repeat_results(request)[-300:]
        return [agent("copy" if same else f"{request.prompt}.{n}") for n in range(5)]

    model = scripted(script)
    result = await run({"a": "a", "b": "b"}, model=NATIVE, read_only=True)
    assert len(result["tasks"]) == (6 if same else 2 + 32) and result["status"] == "done"
    assert len(model.requests) == 2 * len(result["tasks"])
    refusals = {text for request in model.requests for text in request.results if "agent://" not in text}
    assert refusals and all("Do the work yourself" in text for text in refusals)


async def test_a_fifth_child_needs_a_plan_however_the_spawns_are_spread(repo, scripted):
    one_by_one = [agent(f"child {n}") for n in range(5)]
    half_planned = agent("child 4", plan={**PLAN, "whyNotLocal": " ", "maxInlineTokens": 50})
    planned = agent("child 4", plan={**PLAN, "maxInlineTokens": 50})
    model = scripted(
        playing(lead=[*one_by_one, half_planned, planned, agent("child 5"), "Done"], child=["y" * 999])
    )
    result = await run({"lead": "lead"}, model=NATIVE, read_only=True)
    results = [request.results[0] for request in model.requests if request.prompt == "lead" and request.turn]
    assert "need a `plan`" in results[4] and "whyNotLocal" in results[5] and len(result["tasks"]) == 7
    assert results[0].count("y") >= 999 and results[7].count("y") < 210


async def test_waiting_parents_give_up_their_slots(repo, scripted):
    scripted(
        playing(
            lead=[agent("middle"), "Done"], middle=[[agent("leaf 1"), agent("leaf 2")], "Done"], leaf=["Done"]
        )
    )
    result = await run({f"t{n}": f"lead {n}" for n in range(3)}, model=NATIVE, read_only=True, jobs=1)
    assert list(endings(result).values()) == ["done"] * 12


async def test_a_follow_up_keeps_the_childs_model_role_and_memory(repo, scripted):
    model = scripted(
        playing(
            lead=[
                agent("child", model="openai-chat:gpt-4o", subagent_type="Explore"),
                lambda request: Call("FollowUp", agent=nickname(request), message="And the rest?"),
                repeat_results,
            ],
            child=["First half", "Second half"],
        )
    )
    result = await run({"lead": "lead"}, model=NATIVE)
    first, second = (request for request in model.requests if request.prompt == "child")
    assert (second.model, second.tools, second.system, second.turn) == (
        "gpt-4o",
        first.tools,
        first.system,
        1,
    )
    assert "Write" not in second.tools and "And the rest?" in second.last
    assert (
        "Second half" in result["tasks"][0]["summary"] and "Also using worker native" in result["notices"][0]
    )


async def test_a_followed_up_childs_first_change_is_not_applied_twice(repo, scripted):
    scripted(
        playing(
            lead=[
                agent("child"),
                lambda request: [
                    Shell("echo lead >> log"),
                    Call("FollowUp", agent=nickname(request), message="More"),
                ],
                "Done",
            ],
            child=[Shell("echo one >> log"), "Done", Shell("echo two >> log"), "Done"],
        )
    )
    result = await run({"lead": "lead"}, model=NATIVE)
    assert git(repo, "show", f"{result['branch']}:log").split() == ["one", "lead", "two"]


async def test_a_parent_can_message_list_and_interrupt_its_child(repo, marks, scripted):
    model = scripted(
        playing(
            lead=[
                [agent("child", run_in_background=True), Shell(awaiting("on"))],
                lambda request: [
                    Call("SendMessage", to="../x", message="Hello"),
                    Call("SendMessage", to=nickname(request), message="Use tabs"),
                    Shell(f'touch "$MARKS/sent"; {awaiting("read")}'),
                ],
                lambda request: Call("Interrupt", agent=nickname(request)),
                Call("ListAgents"),
                repeat_results,
            ],
            child=[Shell(f'touch "$MARKS/on"; {awaiting("sent")}'), Shell('touch "$MARKS/read"; sleep 300')],
        )
    )
    result = await run({"lead": "lead"}, model=NATIVE)
    lead, child = result["tasks"]
    assert f"Message from agent {lead['nickname']}:\\n> Use tabs" in heard(model, "child")
    assert f"You can reach: {child['nickname']}." in heard(model, "lead")
    assert child["status"] == "stopped" and "interrupted by its parent" in lead["summary"]


def test_a_user_can_message_one_agent_and_stop_another_with_its_child(repo, marks, scripted):
    model = scripted(
        playing(
            lead=[agent("child")],
            child=[Shell('echo half > half; touch "$MARKS/child"; sleep 300')],
            other=[Shell(f'touch "$MARKS/other"; {awaiting("go")}; touch made'), "Done"],
        )
    )
    process = start("run", "--model", NATIVE, "-t", "lead", "-t", "other", "--json")
    until(lambda: (marks / "child").exists() and (marks / "other").exists())
    fanfold("send", "other", "Use tabs")
    fanfold("stop", "lead")
    assert "Name that task" in fanfold("send", "lead/child", "Hello", code=2).stderr
    (marks / "go").touch()
    result = json.loads(process.communicate()[0])
    assert endings(result) == {"lead": "stopped", "lead/child": "stopped", "other": "merged"}
    assert kept(repo, "half") == {"half"} and heard(model, "other").count("Use tabs") == 1


async def test_a_message_that_comes_during_the_last_turn_still_gets_an_answer(repo, scripted):
    sent = []

    async def script(request):
        while not sent:
            await asyncio.sleep(0.01)
        return f"Heard {request.last}"

    model = scripted(script)
    async with Fleet(model=NATIVE, read_only=True) as fleet:
        handle = fleet.spawn("Question")
        await eventually(lambda: model.requests)
        sent.append(handle.send("One more thing"))
        assert (await handle.wait()).summary.endswith("One more thing")
        with pytest.raises(UsageError, match="no turn left"):
            handle.send("Too late")


@pytest.mark.thorough
def test_after_a_kill_three_deep_no_finished_child_or_recorded_turn_is_repeated(repo, marks, scripted):
    def resumed():
        return (marks / "resumed").exists()

    model = scripted(
        playing(
            lead=[[agent("quick", run_in_background=True), agent("middle")], Call("Wait"), "Done"],
            quick=[Shell("echo quick >> quick"), "Quick answer"],
            middle=[agent("first"), agent("second", model="openai-chat:gpt-4o"), "Middle answer"],
            first=[Shell("echo first >> first"), "Done"],
            second=[Shell("echo second >> second"), lambda request: "Done" if resumed() else Hang()],
        )
    )
    process = start("run", "--model", NATIVE, "-t", "lead")
    until(lambda: any(request.prompt == "second" and request.turn for request in model.requests))
    until(lambda: by_name(report("show"))["lead/quick"]["ok"])
    process.kill()
    process.communicate()
    before = len(model.requests)
    (marks / "resumed").touch()
    result = report("resume")
    again = [(request.prompt, request.turn, request.model) for request in model.requests[before:]]
    assert again == [
        ("second", 1, "gpt-4o"),
        ("middle", 2, "gpt-4o-mini"),
        ("lead", 1, "gpt-4o-mini"),
        ("lead", 2, "gpt-4o-mini"),
    ]
    assert [git(repo, "show", f"{result['branch']}:{name}") for name in ("quick", "first", "second")] == [
        "quick",
        "first",
        "second",
    ]
    assert heard(model, "lead").count("Your background agent has ended") == 1
    assert fanfold("show", by_name(result)["lead/quick"]["output"]).stdout == "Quick answer"
    assert report("resume")["tasks"] == result["tasks"]


@pytest.mark.thorough
def test_a_shell_parent_that_starts_afresh_is_given_its_childs_change_again(repo, marks):
    child = """fanfold run -t 'echo kid > kid; echo ran >> "$MARKS/ran"'"""
    report("run", "--worker", "shell", "-t", f'{child} && test -e "$MARKS/mended"', code=1)
    (marks / "mended").touch()
    assert report("resume")["tasks"][0]["files"] == ["kid"] and (marks / "ran").read_text() == "ran\n"


@pytest.mark.thorough
def test_a_follow_up_and_a_wait_that_a_kill_cut_off_lose_and_repeat_nothing(repo, marks, scripted):
    model = scripted(
        playing(
            lead=[
                [agent("child"), agent("quick", run_in_background=True)],
                lambda request: [Call("FollowUp", agent="child", message="More"), Call("Wait")],
                "Done",
            ],
            quick=[Shell(awaiting("more")), "Quick answer"],
            child=[
                "Ready",
                Shell('echo line >> log; touch "$MARKS/more"'),
                lambda request: "Done" if (marks / "resumed").exists() else Hang(),
            ],
        )
    )
    process = start("run", "--model", NATIVE, "-t", "lead")
    until(lambda: sum(request.prompt == "child" for request in model.requests) == 3)
    until(lambda: by_name(report("show"))["lead/quick"]["ok"])
    process.kill()
    process.communicate()
    (marks / "resumed").touch()
    result = report("resume")
    assert git(repo, "show", f"{result['branch']}:log") == "line" and heard(model, "child").count("More") == 1
    assert heard(model, "lead").count("Quick answer") == 1


async def test_on_another_model_a_paused_child_goes_on_as_the_same_agent(repo, scripted):
    def child(request):
        return Refuse(429, code="insufficient_quota") if request.model == "gpt-4o-mini" else "Done"

    scripted(playing(lead=[agent("child"), "Done"], child=[child]))
    paused = await run({"lead": "lead"}, model=NATIVE, read_only=True)
    result = await run({"lead": "lead"}, model="openai-chat:gpt-4o", resume=paused["run"])
    assert (paused["status"], endings(result)) == ("paused", {"lead": "done", "lead/child": "done"})


async def test_a_check_cannot_start_a_second_run(repo, unconfined):
    check = f"{shlex.join(FANFOLD)} run --worker shell --read-only -t true"
    (task,) = (await run({"a": {"prompt": "touch a", "check": check}}))["tasks"]
    assert "may not start another run" in task["reason"]["message"]
