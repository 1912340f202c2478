"""The result branch only ever points at a tree that passed as a whole."""

import pytest

from fanfold.testing import Call, Shell
from tests.repos import commit, git
from tests.running import NATIVE, after_landing, by_name, checkout, endings, run

CALLS_ARE_DEFINED = (
    "for name in $(cat calls-*); do grep -qx $name defined || { echo no $name; exit 1; }; done"
)


def branch_history(repo, branch):
    """Every commit that the branch ever pointed at."""
    return git(repo, "reflog", "show", "--format=%H", branch).split()


def racing(repo, second, repair):
    """A script in which `First` sets line one, and `Second` does its work on the old base."""

    def script(request):
        if request.step:
            return "Done."
        if request.prompt == "First":
            return Shell("printf 'first\\nb\\nc\\n' > config.txt")
        return repair(request) if request.turn else Shell(f"{after_landing(repo, 'first')}; {second}")

    return script


async def test_an_unrepaired_conflict_names_task_and_file_while_the_rest_lands(repo, unconfined, monkeypatch):
    monkeypatch.setenv("GIT_EDITOR", "sleep 300 #")
    (repo / "config.txt").write_text("mine\n")
    before = checkout(repo)
    tasks = {
        "first": "echo first > config.txt",
        "second": f"{after_landing(repo, 'first')}; echo second > config.txt",
        "third": "touch third",
    }
    result = await run(tasks)
    assert endings(result) == {"first": "merged", "second": "conflict", "third": "merged"}
    second = by_name(result)["second"]
    assert not second["ok"] and all(word in second["reason"]["message"] for word in ("second", "config.txt"))
    assert git(repo, "rev-parse", f"refs/fanfold/{result['run']}/second") == second["commit"]
    assert git(repo, "show", f"{second['commit']}:config.txt") == "second"
    assert git(repo, "show", f"{result['branch']}:config.txt") == "first"
    assert checkout(repo) == before


async def test_changes_that_pass_alone_and_fail_together_never_share_the_branch(repo, unconfined):
    commit(repo, {"defined": "old\n", "calls-a": "old\n"})
    tasks = {
        "rename": "echo new | tee defined calls-a",
        "caller": f"{after_landing(repo, 'rename')}; echo old > calls-b",
    }
    result = await run(tasks, check=CALLS_ARE_DEFINED)
    assert endings(result) == {"rename": "merged", "caller": "rejected"}
    caller = by_name(result)["caller"]
    assert [check["exit_code"] for check in caller["checks"]] == [0, 1] and "no old" in caller["reason"][
        "message"
    ]
    assert not any(git(repo, "ls-tree", tip, "calls-b") for tip in branch_history(repo, result["branch"]))


async def test_a_landed_tasks_own_check_guards_the_branch_from_then_on(repo):
    tasks = {
        "make": {"prompt": "touch made", "check": "test -e made"},
        "undo": {"prompt": "rm made", "after": "make"},
    }
    assert endings(await run(tasks)) == {"make": "merged", "undo": "rejected"}


async def test_an_ignored_file_cannot_pass_the_check_for_a_commit_that_lacks_it(repo):
    commit(repo, {".gitignore": "generated\n"})
    result = await run({"a": "touch user generated"}, check="test ! -e user || test -e generated")
    assert endings(result) == {"a": "failed"} and result["branch"] is None


async def test_a_conflict_goes_back_to_its_author_on_the_new_tip(repo, unconfined, scripted):
    mend = Shell("grep -q '^<<<<<<<' config.txt && printf 'first second\\nb\\nc\\n' > config.txt")
    model = scripted(
        racing(repo, "printf 'second\\nb\\nc\\n' > config.txt; touch extra", lambda request: mend)
    )
    result = await run({"first": "First", "second": "Second"}, model=NATIVE, check="true")
    assert result["status"] == "done" and "config.txt" in model.requests[-1].last
    assert git(repo, "show", f"{result['branch']}:config.txt") == "first second\nb\nc"
    assert git(repo, "log", "--format=%s", f"main..{result['branch']}").splitlines() == [
        "second: update config.txt, extra",
        "first: update config.txt",
    ]
    assert by_name(result)["second"]["files"] == ["config.txt", "extra"]


@pytest.mark.parametrize("repair", ["true", "echo more >> config.txt", "git checkout HEAD config.txt"])
async def test_a_repair_that_leaves_markers_or_drops_the_change_is_no_repair(
    repo, unconfined, scripted, repair
):
    model = scripted(racing(repo, "printf 'second\\nb\\nc\\n' > config.txt", lambda request: Shell(repair)))
    result = await run({"first": "First", "second": "Second"}, model=NATIVE, repairs=2, arbiter="none")
    assert endings(result) == {"first": "merged", "second": "conflict"}
    assert sum(request.turn > 0 and request.step == 0 for request in model.requests) == 2
    assert git(repo, "show", f"refs/fanfold/{result['run']}/second:config.txt") == "second\nb\nc"
    assert git(repo, "show", f"{result['branch']}:config.txt") == "first\nb\nc"


async def test_a_rejected_change_is_repaired_with_the_failing_output_in_hand(repo, unconfined, scripted):
    commit(repo, {"calls-a": "b\n"})

    def mend(request):
        assert "no a" in request.last
        return Shell("head -1 config.txt > calls-b")

    scripted(racing(repo, "echo a > calls-b", mend))
    check = CALLS_ARE_DEFINED.replace(" defined", " config.txt")
    result = await run({"first": "First", "second": "Second"}, model=NATIVE, check=check)
    assert result["status"] == "done" and git(repo, "show", f"{result['branch']}:calls-b") == "first"


async def test_a_failed_check_goes_back_to_the_same_conversation_a_bounded_number_of_times(repo, scripted):
    model = scripted(lambda request: "Done." if request.step else Call("Bash", command="echo x >> tries"))
    check = 'test ! -e tries || test "$(wc -l < tries)" -ge 3 || { echo too few; exit 1; }'
    assert endings(await run({"a": "Try"}, model=NATIVE, check=check, repairs=1)) == {"a": "failed"}
    assert endings(await run({"a": "Try"}, model=NATIVE, check=check, repairs=2)) == {"a": "merged"}
    assert model.requests[-1].turn == 5 and "too few" in model.requests[-1].last


async def test_with_a_failing_base_only_a_passing_whole_becomes_the_branch(repo):
    options = {"check": "test -e a && test -e b", "expect_failing": True}
    half = await run({"a": "touch a"}, **options)
    assert (half["status"], half["branch"], half["verified"]) == ("failed", None, False)
    assert not git(repo, "branch", "--list", "fanfold*")
    whole = await run({"a": "touch a", "b": "touch b"}, **options)
    assert whole["verified"] and len(branch_history(repo, whole["branch"])) == 1


async def test_setup_runs_before_agents_and_checks_and_is_never_committed(repo):
    result = await run({"a": "cp made copy"}, setup="echo built > made", check="test -e made")
    assert git(repo, "diff", "--name-only", "main", result["branch"]) == "copy"


async def test_the_same_change_made_twice_lands_once(repo, unconfined):
    result = await run({"a": "touch same", "b": f"{after_landing(repo, 'a')}; touch same"})
    assert result["status"] == "done" and git(repo, "rev-list", "--count", f"main..{result['branch']}") == "1"


async def test_one_check_cannot_mend_the_tree_for_another(repo):
    tasks = {"a": {"prompt": "echo bad > README.md", "check": "grep -q good README.md"}}
    assert endings(await run(tasks, check="echo good > README.md")) == {"a": "failed"}
