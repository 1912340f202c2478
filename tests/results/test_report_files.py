"""`--results`: only what the check itself writes in its own tree counts."""

import pytest

from tests import sandboxes
from tests.repos import git, make_repo
from tests.results.checking import check as check
from tests.results.checking import statuses
from tests.running import by_name, report, task_file

PASSING = '<testsuite tests="1"><testcase name="a"/></testsuite>'


@pytest.mark.parametrize(
    ("command", "is_whole"),
    [
        ("cp whole out/r.xml", True),
        ("true", False),
        ("chmod 600 out/r.xml", False),
        ("rm out/r.xml", False),
        (": > out/r.xml", False),
        ("head -c 45 whole > out/r.xml", False),
        ("cp whole out/r.xml; head -c 45 whole > out/s.xml", False),
        ("rm out/r.xml; mkfifo out/r.xml", False),
    ],
)
async def test_a_stale_missing_or_truncated_report_is_no_pass(check, command, is_whole):
    ran = await check(command, {"whole": PASSING, "out/r.xml": PASSING + " "}, globs=["out/*.xml"])
    assert (ran.exit_code, ran.results.complete) == (0, is_whole)
    assert bool(ran.results.by_id) == command.startswith("cp ")


async def test_globs_read_nothing_outside_the_tree(check, tmp_path):
    (away := tmp_path / "away").mkdir()
    files = {"whole": PASSING, "sub/a": ""}
    await check(f"ln -s {away} folder; ln -s {away}/r.xml file.xml; ln -s ../.. up", files, prefix="sub")
    outside = [f"{away}/r.xml", "../../away/*.xml", "*/../../../away/r.xml", "/**/r.xml", "folder/*", "*.xml"]
    ran = await check(f"cp ../whole {away}/r.xml", prefix="sub", globs=[*outside, "up/away/*", "**/*.xml"])
    assert not ran.results.by_id and not ran.results.complete and (away / "r.xml").exists()

    ran = await check("cp ../whole ../r.xml", prefix="sub", globs=["../r.xml"])
    assert statuses(ran) == {"a": "passed"} and ran.results.complete


async def test_only_gradles_own_old_reports_are_removed(check, tmp_path):
    """Gradle runs a task again only if its outputs have changed."""
    kept = ["data/build/test-results/test/TEST-a.xml", "../away/build/test-results/test/TEST-a.xml"]
    own = "app/build/test-results/test/TEST-a.xml"
    files = dict.fromkeys([own, *kept], PASSING)
    files |= {name.replace("TEST-a.xml", "binary/results.bin"): "" for name in (own, kept[1])}
    (check.root / "link").symlink_to(tmp_path / "away")
    ran = await check("sh gradlew", files | {"gradlew": f"[ -e {own} ] || cp {kept[0]} {own}"})
    assert statuses(ran) == {"a": "passed"} and all((check.root / name).exists() for name in kept)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", sandboxes.BACKENDS)
def test_in_a_sandbox_no_change_lands_on_a_report_that_is_not_whole(tmp_path, monkeypatch, backend):
    (tmp_path / "bin").mkdir()
    sandboxes.choose(backend, monkeypatch, tmp_path / "bin")
    writes = "mkdir -p build; cat whole > build/r.xml\n"
    repo = make_repo(tmp_path / "repo", {"whole": PASSING, "go.sh": writes, ".gitignore": "build\n"})
    (repo / "build").mkdir()
    (repo / "build/r.xml").write_text(PASSING)
    tasks = {
        "honest": "echo a > a",
        "stale": "sh go.sh; echo true > go.sh",
        "cut": "echo '<testsuite>' > whole",
    }
    options = ["--check", "sh go.sh", "--results", "build/*.xml", "--isolation", "sandbox"]
    done = report("run", task_file(tmp_path, tasks), *options, cwd=repo, code=3)
    assert {name: task["status"] for name, task in by_name(done).items()} == {
        "honest": "done",
        "stale": "blocked",
        "cut": "blocked",
    }
    assert git(repo, "diff", "--name-only", "HEAD", done["branch"]).split() == ["a"]
