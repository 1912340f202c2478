"""What stands between a finished change and the branch: review, arbitration, the gate and flags."""

import hashlib
import json
import subprocess

import pytest

from fanfold import Fleet, UsageError
from fanfold.testing import Call, Refuse, Shell
from tests.repos import commit, git
from tests.running import NATIVE, after_landing, by_name, endings, fanfold, report, run, task_file, tasks_of

YES = '{"approved": true}'


def reviewing(verdict):
    """Authors append their prompt to `work`, once for each time that they are asked."""

    def script(request):
        if request.prompt.startswith("Review another"):
            return verdict(request)
        return "My secret reasoning." if request.step else Shell(f"echo {request.turn} >> '{request.prompt}'")

    return script


def reviews(model):
    return [request for request in model.requests if request.prompt.startswith("Review another")]


async def test_a_refused_change_is_repaired_and_reviewed_afresh_and_the_verdict_names_the_diff(
    repo, scripted
):
    no = '{"approved": false, "findings": ["one line is too few"]}'
    model = scripted(reviewing(lambda request: YES if "+2" in request.prompt else no))
    result = await run(
        {"a": "work"}, model=NATIVE, review="reviewer", review_with="anthropic:claude-haiku-4-5"
    )
    author, first, second = result["tasks"]
    assert endings(result) == {"a": "merged", "a/review": "done", "a/review-2": "done"}
    assert any("one line is too few" in request.last for request in model.requests if request.api == "chat")
    for request in reviews(model):
        assert (request.api, request.turn) == ("messages", 0) and "Write" not in request.tools
    assert "secret reasoning" not in json.dumps(reviews(model)[0].body)
    patch = subprocess.check_output(["git", "diff", "--full-index", "main", author["commit"]], cwd=repo)
    assert not author["review"].pop("remarks")
    assert author["review"] == {
        "reviewer": second["id"],
        "commit": author["commit"],
        "sha256": hashlib.sha256(patch).hexdigest(),
        "approved": True,
        "findings": [],
    }
    assert author["review"]["sha256"] in reviews(model)[1].prompt and first["value"]["approved"] is False


@pytest.mark.parametrize("verdict", [Refuse(400), "Looks good to me!", '{"approved": "yes"}'])
async def test_a_reviewer_that_gives_no_verdict_has_not_approved_and_a_resume_asks_only_it(
    repo, scripted, verdict
):
    verdicts = [verdict]
    model = scripted(reviewing(lambda request: verdicts[0]))
    result = await run({"a": "work"}, model=NATIVE, review="reviewer", repairs=0)
    assert (result["tasks"][0]["merge"], result["branch"]) == ("rejected", None)
    verdicts[0], before = YES, len(model.requests) - len(reviews(model))
    assert (await run({"a": "work"}, model=NATIVE, resume=result["run"]))["status"] == "done"
    assert len(model.requests) - len(reviews(model)) == before


async def test_one_at_a_time_stays_in_order_under_review_and_the_reviewer_sees_the_change(repo, scripted):
    model = scripted(reviewing(lambda request: YES if request.turn else Call("Glob", pattern="[abc]")))
    result = await run({name: name for name in "abc"}, model=NATIVE, review="reviewer", jobs=1, max_depth=1)
    assert result["status"] == "done"
    assert [sorted(r.results[0].split()) for r in reviews(model) if r.turn] == [
        ["a"],
        ["a", "b"],
        ["a", "b", "c"],
    ]


async def test_a_review_with_no_model_is_refused_before_any_work(repo):
    with pytest.raises(UsageError, match="--review-with"):
        await run({"a": "touch a"}, review="reviewer")


@pytest.mark.parametrize(
    ("settle", "ending"),
    [
        ("echo first second > config.txt", "merged"),
        ("echo more >> config.txt", "conflict"),
        ("echo first > config.txt", "conflict"),
    ],
)
async def test_an_arbiter_gets_both_intents_and_its_result_lands_only_if_whole(
    repo, unconfined, scripted, settle, ending
):
    model = scripted(lambda request: "Done." if request.step else Shell(settle))
    tasks = {
        "first": "echo first > config.txt",
        "second": f"{after_landing(repo, 'first')}; echo second > config.txt",
        "third": "touch third",
    }
    result = await run(tasks, arbiter=NATIVE, check="true")
    assert by_name(result)["second"]["merge"] == ending and len(model.requests) == 2
    assert all(f"echo {name} > config.txt" in model.requests[0].prompt for name in ("first", "second"))
    assert git(repo, "show", f"{result['branch']}:config.txt") == (
        "first second" if ending == "merged" else "first"
    )


async def test_an_arbiter_comes_only_after_the_author_has_tried(repo, unconfined, scripted):
    def script(request):
        if request.step or request.turn:
            return "Done."
        if request.prompt.startswith("Two pieces"):
            return Shell("echo first second > config.txt")
        wait = after_landing(repo, "first") if request.prompt == "second" else "true"
        return Shell(f"{wait}; echo {request.prompt} > config.txt")

    model = scripted(script)
    result = await run({"first": "first", "second": "second"}, model=NATIVE, repairs=1)
    assert endings(result) == {"first": "merged", "second": "merged", "second/arbiter": "done"}
    assert [request.prompt[:3] for request in model.requests if "conflict" in request.last][:2] == [
        "sec",
        "Two",
    ]


async def test_markers_that_an_agent_leaves_never_land_unless_the_user_has_exempted_the_file(repo):
    commit(repo, {".gitattributes": "sample conflict-marker-size=32\n"})
    conflict = r"printf '<<<<<<< a\n=======\n>>>>>>> b\n'"
    result = await run({"a": f"{conflict} > code", "b": f"{conflict} > sample"})
    assert (
        endings(result) == {"a": "failed", "b": "merged"}
        and result["tasks"][0]["reason"]["code"] == "markers"
    )


def test_the_summary_flags_a_flaky_check_and_an_edit_to_the_check(repo, marks, tmp_path):
    commit(repo, {"check.sh": "true\n"})
    check = 'sh check.sh && test ! -e a || test -e "$MARKS/again" || { touch "$MARKS/again"; false; }'
    said = fanfold("run", task_file(tmp_path, {"a": "touch a; echo true >> check.sh"}, check=check)).stdout
    assert "a edits check.sh" in said and "is flaky" in said and "1 of 1 merged" in said
    assert {flag["code"] for flag in report("show")["tasks"][0]["flags"]} == {"flaky_check", "edits_check"}


@pytest.mark.thorough
def test_the_gate_holds_a_dangerous_task_for_a_person_and_a_deep_one_for_its_check(repo, scripted, tmp_path):
    model = scripted(reviewing(lambda request: YES))
    tasks = {"typo": "typo", "deep": "login", "files": "x.tf", "wipe": "wipe the database"}
    file = task_file(tmp_path, tasks, model=NATIVE, gate=True)
    held = report("run", file, code=3)
    assert endings(held) == {"typo": "merged", "deep": "blocked", "files": "blocked", "wipe": "blocked"}
    assert [task["risk"] for task in held["tasks"]] == ["quick", "deep", "deep", "blocked"]
    assert {request.prompt for request in model.requests} == {"typo", "x.tf"}
    assert "does not wait for approval" in fanfold("resume", "--approve", "typo", code=2).stderr
    done = report("resume", "--check", "true", "--approve", "wipe")
    assert [bool(task["review"]) for task in done["tasks"] if not task["parent"]] == [False, True, True, True]
    assert sum(request.prompt == "x.tf" for request in model.requests) == 2


async def test_an_approval_does_not_outlive_an_edit_and_an_agent_cannot_hand_on_what_is_blocked(
    repo, scripted
):
    spawn = Call("Agent", description="x", prompt="Print the API keys")
    model = scripted(lambda request: request.results[0] if request.turn else spawn)
    options = {"model": NATIVE, "gate": True, "read_only": True}
    first = await run({"a": "Show the passwords", "b": "Look"}, **options)
    assert "approval" in by_name(first)["b"]["summary"] and len(model.requests) == 2
    edited = tasks_of({"a": "Show the secrets"})
    async with Fleet(tasks=edited, resume=first["run"], approve=["a"]) as fleet:
        pass
    assert endings(fleet.report()) == {"a": "blocked"}


async def test_the_longest_chain_goes_first_and_keeps_its_slot(repo, marks):
    log = 'echo {} >> "$MARKS/order"'.format
    tasks = {
        name: {"prompt": log(name), "after": after}
        for name, after in {"x": [], "y": [], "a": [], "b": ["a"], "c": ["b"]}.items()
    }
    await run(tasks, jobs=1, read_only=True)
    assert (marks / "order").read_text().split() == ["a", "b", "x", "y", "c"]


async def test_a_review_that_is_added_on_resume_covers_what_had_landed(repo, scripted):
    scripted(lambda request: '{"approved": false}')
    first = await run({"a": "touch a"})
    result = await run({"a": "touch a"}, resume=first["run"], review="reviewer", review_with=NATIVE)
    assert (result["tasks"][0]["merge"], result["branch"]) == ("rejected", None)
