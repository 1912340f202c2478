"""A landed commit's message, the checkout's hooks, and signing."""

import pytest

from fanfold.core.errors import FanfoldError
from fanfold.fold import signing as signing_module
from fanfold.testing import Shell
from fanfold.trees.repository import Repository
from tests.repos import commit, git, hook
from tests.running import NATIVE, after_landing, by_name, checkout, endings, fanfold, run

TIDY = """for file in $(git diff --cached --name-only); do
    ! grep -q messy "$file" || { sed -i s/messy/tidy/ "$file"; exit 1; }
done"""
CONVENTIONAL = (
    "grep -Eq '^(feat|chore): ' \"$1\" || { echo say feat:; exit 1; }; echo 'Hooked: yes' >> \"$1\""
)


async def test_a_commit_has_the_agents_message_and_trailers_and_never_the_prompt(repo, scripted):
    scripted(
        lambda r: (
            (f"Done: Add {r.prompt[0]}\n\nWhy." if "a:" in r.prompt else "OK")
            if r.step
            else Shell(f"touch {r.prompt[0]}.py")
        )
    )
    result = await run({"a": "a: my private words", "b": "b, my private words"}, model=NATIVE, jobs=1)
    trailers = f"Fanfold-Run: {result['run']}\nFanfold-Task:"
    assert git(repo, "log", "--format=%B", f"main..{result['branch']}") == (
        f"b: update b.py\n\n{trailers} b\n\nAdd a\n\nWhy.\n\n{trailers} a"
    )


@pytest.mark.parametrize("place", [".git/hooks", ".husky/_"])
async def test_a_hooks_edits_join_the_change_before_the_check_and_it_cannot_reach_the_checkout(repo, place):
    commit(repo, {".gitignore": ".husky/_\n", "tidy.sh": TIDY})
    hook(repo, "pre-commit", f'touch litter "{repo}/../escaped"; . "$(dirname "$0")/../../tidy.sh"', place)
    git(repo, "config", "core.hooksPath", place)
    before = checkout(repo)
    result = await run({"a": "echo messy > a"}, check="! grep -qs messy a")
    assert git(repo, "diff", "--name-only", "main", result["branch"]) == "a" and checkout(repo) == before
    assert git(repo, "show", f"{result['branch']}:a") == "tidy" and not (repo.parent / "escaped").exists()


async def test_what_a_hook_refuses_goes_back_to_its_author_even_if_it_edits_the_hook(repo, scripted):
    hook(repo, "pre-commit", "! git diff --cached | grep '^+TODO'", ".githooks")
    hook(repo, "commit-msg", CONVENTIONAL, ".githooks")
    commit(repo, {})
    git(repo, "config", "core.hooksPath", ".githooks")

    def script(request):
        if "commit-msg" in request.last:
            return "Done: feat: add a"
        mend = "echo done > a; git checkout .githooks" if "+TODO" in request.last else None
        return "Done: Add a" if request.step else Shell(mend or "echo TODO > a; echo > .githooks/pre-commit")

    scripted(script)
    result = await run({"a": "Add it"}, model=NATIVE)
    message = git(repo, "log", "-1", "--format=%B", result["branch"])
    assert message.startswith("feat: add a\n") and message.endswith("Fanfold-Task: a\nHooked: yes")
    assert git(repo, "show", f"{result['branch']}:a") == "done"
    refused = by_name(await run({"a": "touch a", "b": "touch b; echo 'Done: feat: add b'"}))
    assert refused["a"]["reason"]["code"] == "commit_message" and refused["b"]["ok"]


@pytest.mark.parametrize("script", ["exit 1", "git diff --cached --name-only | xargs -r no-such-linter"])
async def test_a_hook_that_fails_on_the_base_is_named_and_skipped(repo, script):
    hook(repo, "pre-commit", script)
    hook(repo, "commit-msg", "echo 'Hooked: yes' >> \"$1\"")
    result = await run({"a": "touch a", "b": "touch b"})
    assert endings(result) == {"a": "merged", "b": "merged"}
    assert sum("pre-commit hook fails on the base" in notice for notice in result["notices"]) == 1
    assert git(repo, "log", "--format=%B", result["branch"]).count("Hooked: yes") == 2


async def test_each_commit_is_signed_once_at_apply(repo, signing):
    tasks = {"a": "touch a", "b": "touch b"}
    first = await run(tasks)
    assert not signing.read_text()
    fanfold("apply")
    assert "already" in fanfold("apply").stdout and signing.read_text() == "\n" * 2
    commit(repo, {"mine": ""})
    await run(tasks | {"c": "touch c"}, resume=first["run"])
    fanfold("apply")
    assert git(repo, "log", "--format=%G?").split() == [*"GGGGGN"] and signing.read_text() == "\n" * 5
    fanfold("clean")
    assert "fanfold" not in git(repo, "for-each-ref")


async def test_if_signing_fails_or_hangs_the_work_is_kept(repo, signing, tmp_path, monkeypatch):
    result, before = await run({"a": "touch a"}), checkout(repo)
    (tmp_path / "key").rename(tmp_path / "away")
    said = fanfold("apply", code=1).stderr
    assert "signing failed" in said and f"kept on {result['branch']}" in said and checkout(repo) == before
    (tmp_path / "signer").write_text("#!/bin/sh\nsleep 300\n")
    monkeypatch.setattr(signing_module, "SECONDS", 0.2)
    with pytest.raises(FanfoldError, match="no signature"):
        signing_module.Signer(Repository.find(repo), result["run"], result["base"]).signed(result["branch"])


async def test_a_hook_that_needs_staged_files_is_not_taken_for_broken(repo):
    hook(repo, "pre-commit", "set -e; files=$(git diff --cached --name-only | grep .); ! grep bad $files")
    assert endings(await run({"a": "echo bad > a"})) == {"a": "failed"}


async def test_a_hook_also_sees_code_that_was_merged_by_structure(repo, unconfined):
    commit(repo, {"a.py": "X = [0]\n"})
    hook(repo, "pre-commit", "sed -i 's/2]/2,]/' a.py; ! grep 2,.3 a.py")
    add = "sed -i s/0/0,\\ %s/ a.py"
    tasks = {"a": add % 1, "b": f"{after_landing(repo, 'a')}; {add % 2}"}
    result = await run(tasks | {"c": f"{after_landing(repo, 'b')}; {add % 3}"}, check="true")
    assert endings(result) == {"a": "merged", "b": "merged", "c": "conflict"}
    assert git(repo, "show", f"{result['branch']}:a.py") == "X = [0, 1, 2,]"


async def test_a_secret_that_a_hook_writes_does_not_land_and_a_change_that_it_undoes_is_none(
    repo, monkeypatch
):
    monkeypatch.setenv("INDEX_TOKEN", "tok-0c4b7e19d2f6a853")
    hook(
        repo, "pre-commit", "git checkout HEAD README.md; ! grep -s . a || printf tok-%s 0c4b7e19d2f6a853 > a"
    )
    result = await run({"a": "echo a > a", "b": "echo >> README.md"})
    assert endings(result) == {"a": "failed", "b": "unchanged"}
