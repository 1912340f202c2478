"""Nothing is weakened in silence, and no process outlives its agent."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid

import psutil
import pytest

from fanfold import Fleet, UsageError
from fanfold.isolation.sandbox import SandboxIsolation
from fanfold.testing import Call, Shell
from tests.images import container_options as container_options
from tests.images import vm_options as vm_options
from tests.repos import commit, git
from tests.running import (
    NATIVE,
    awaiting,
    by_name,
    checkout,
    endings,
    fanfold,
    report,
    require,
    run,
    start,
    task_file,
    until,
)

SHELL = ("--worker", "shell")


@pytest.fixture
def landlock(tmp_path, monkeypatch):
    """A machine with no bubblewrap."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("git", "sh", "bash", "cat", "touch", "sleep", "setsid", "env", "ln"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))


@pytest.fixture
def bubblewrap():
    require("bwrap")


@pytest.fixture
def level(request):
    """The run options for a level, or for one of the sandbox's back ends."""
    if request.param in ("bubblewrap", "landlock"):
        request.getfixturevalue(request.param)
        return {"isolation": "sandbox"}
    imaged = (
        request.getfixturevalue(f"{request.param}_options") if request.param in ("container", "vm") else {}
    )
    return {"isolation": request.param, **imaged}


def levels(*names):
    marked = [
        pytest.param(name, marks=[pytest.mark.thorough] * (name in ("container", "vm"))) for name in names
    ]
    return pytest.mark.parametrize("level", marked, indirect=True)


@levels("task", "thread", "process", "bubblewrap", "landlock", "container", "vm")
async def test_a_task_runs_is_checked_and_lands_at_every_level(repo, level):
    result = await run(
        {"a": {"prompt": 'cat README.md > "$TMPDIR/x"; cat "$TMPDIR/x" > a', "check": "test -s a"}}, **level
    )
    assert result["verified"] and git(repo, "show", f"{result['branch']}:a") == "hello"


@levels("bubblewrap", "landlock", "container")
async def test_a_native_agent_cannot_reach_the_checkout_or_the_key(repo, scripted, level):
    attempts = [
        Call("Write", file_path=str(repo / "absolute"), content=""),
        Call("Write", file_path="../dotted", content=""),
        [Shell(f"ln -s {repo} way"), Call("Write", file_path="way/linked", content="")],
        Shell(f"touch {repo}/shelled; touch way/shelled; env"),
        [Call("Grep", pattern="hello"), Call("Write", file_path="own", content="")],
        "Done",
    ]
    model, before = scripted(lambda request: attempts[request.turn]), checkout(repo)
    result = await run({"a": "Escape"}, model=NATIVE, **level)
    assert checkout(repo) == before and "own" in result["tasks"][0]["files"]
    assert "README.md" in model.requests[-1].results[0]
    seen = json.dumps(model.requests[-1].body)
    assert "FANFOLD_SLUG" in seen and os.environ["OPENAI_API_KEY"] not in seen


async def test_with_no_sandbox_a_write_to_the_checkout_is_reported(repo):
    result = await run({"a": f"echo oops >> {repo}/README.md; touch own"}, isolation="process")
    assert "Your checkout changed during the run: README.md" in result["notices"][-1]
    assert not (await run({"a": "touch own"}, isolation="process"))["notices"][1:]


@levels("bubblewrap", "landlock")
async def test_a_blocked_write_names_the_option_that_allows_it(repo, tmp_path, level):
    (shared := tmp_path / "shared").mkdir()
    tasks = {"a": f"touch {shared}/x && touch own"}
    (task,) = (await run(tasks, **level))["tasks"]
    assert f"--allow-write {shared}" in task["reason"]["message"]
    assert (await run(tasks, allow_write=[str(shared)], **level))["status"] == "done" and (
        shared / "x"
    ).exists()


@levels("bubblewrap", "landlock")
async def test_no_network_binds_tools_and_checks_but_not_the_model(repo, scripted, level):
    model = scripted(
        lambda request: "Unneeded: dialled" if request.turn else Shell(f"{dial} || touch blocked")
    )
    dial = f"bash -c 'echo > /dev/tcp/127.0.0.1/{model.url.rpartition(':')[2]}'"
    assert endings(await run({"a": "Dial"}, model=NATIVE, check=dial, **level)) == {"a": "unchanged"}
    result = await run({"a": "Dial"}, model=NATIVE, check=f"! {dial}", no_network=True, **level)
    assert result["tasks"][0]["files"] == ["blocked"] and result["verified"]


async def test_a_missing_sandbox_is_refused_if_asked_for_and_announced_if_not(repo, monkeypatch):
    async def missing(self, needs):
        raise UsageError("isolation_missing", "Install bubblewrap.")

    monkeypatch.setattr(SandboxIsolation, "prepare", missing)
    for asked in ({"isolation": "sandbox"}, {"no_network": True}):
        with pytest.raises(UsageError, match="Install bubblewrap"):
            await run({"a": "touch a"}, **asked)
    result = await run({"a": "touch a"})
    assert (
        result["status"] == "done" and "no sandbox from fanfold. Install bubblewrap." in result["notices"][0]
    )


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--isolation", "process", "--no-network"], "network"),
        (["--isolation", "thread", "--memory", "1GB"], "memory"),
        (["--isolation", "container"], "--image"),
        (["--isolation", "vm"], "--kernel"),
        (["--allow-write", "nowhere"], "no such file"),
        (["--memory", "512"], "with its unit"),
    ],
)
def test_what_cannot_be_enforced_is_refused(repo, landlock, args, words):
    message = report("run", *SHELL, "-t", "touch a", *args, code=2)["error"]["message"]
    assert words in message


@pytest.mark.parametrize("ending", ["success", "timeout", "SIGINT", "SIGKILL"])
@levels("process", "bubblewrap")
@pytest.mark.thorough
def test_however_a_run_ends_no_process_of_its_outlives_it(repo, tmp_path, outside, level, ending):
    tag = f"300.{uuid.uuid4().int % 10**9}"  # Found by its argument: in a sandbox, pids mean something else.

    def left():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", tag]]

    go = outside / "go"
    work = (
        f"(trap '' TERM; exec sleep {tag}) & (setsid env -i sleep {tag} &);"
        f"until [ -e {go} ]; do sleep 0.05; done; touch a"
    )
    with subprocess.Popen(["sleep", "300"]) as stranger:
        process = start(
            "run", task_file(tmp_path, {"a": work}, timeout=3 if ending == "timeout" else 60, **level)
        )
        until(lambda: len(left()) == 2)
        if ending == "success":
            go.touch()
        elif ending != "timeout":
            process.send_signal(getattr(signal, ending))
        process.communicate()
        assert (process.returncode == 0) == (ending == "success")
        assert until(lambda: not left()) if ending == "SIGKILL" else not left()
        assert stranger.poll() is None
        stranger.kill()


@levels("process", "bubblewrap")
@pytest.mark.thorough
async def test_a_segfault_a_glutton_and_a_spinner_each_fail_alone_with_the_cause(repo, level):
    tasks = {
        "segfault": f"exec {sys.executable} -c 'import ctypes; ctypes.string_at(0)'",
        "glutton": f"exec {sys.executable} -c 'import time; food = b\"x\" * 900_000_000; time.sleep(60)'",
        "spinner": "while :; do :; done",
        "sibling": "touch fine",
    }
    result = await run(tasks, memory="200MB", cpu_time=2, retries=0, timeout=40, **level)
    assert list(endings(result).values()) == ["failed", "failed", "failed", "merged"]
    for name, cause in {"segfault": "SIGSEGV", "glutton": "--memory", "spinner": "--cpu-time"}.items():
        assert cause in by_name(result)[name]["reason"]["message"]


def test_six_agents_in_two_runs_have_their_own_ports_temp_folder_and_slug(repo, marks, tmp_path):
    server = (
        "import os, socket, sys; s = socket.create_server(('127.0.0.1', int(os.environ['PORT'])));"
        "os.system(sys.argv[1])"
    )
    note = f'echo "$FANFOLD_PORTS $TMPDIR $FANFOLD_SLUG" > "$MARKS/$FANFOLD_SLUG"; {awaiting("go")}'
    tasks = {name: f"{sys.executable} -c \"{server}\" '{note}' && touch {name}" for name in "abc"}
    path = task_file(tmp_path, tasks, isolation="sandbox", allow_write=[str(marks)])
    runs = [
        start("run", path),
        start("run", path, env={**os.environ, "FANFOLD_HOME": str(tmp_path / "other")}),
    ]
    rows = until(
        lambda: (
            len(found := [row for file in marks.iterdir() if (row := file.read_text().split())]) == 6
            and found
        )
    )
    (marks / "go").touch()
    assert all("3 of 3 merged" in process.communicate()[0] for process in runs)
    spans, temps, slugs = zip(*rows, strict=True)
    ports = {port for span in spans for port in range(int(span.split("-")[0]), int(span.split("-")[1]) + 1)}
    assert len(ports) == 60 and len(set(temps)) == 6 and not any(map(os.path.exists, temps))
    assert all(re.fullmatch(r"[a-z][a-z0-9_]{1,62}", slug) for slug in slugs)


async def test_included_files_and_setups_output_serve_the_check_and_are_not_committed(repo, scripted):
    commit(repo, {".gitignore": ".env\n", ".worktreeinclude": ".env\n"})
    (repo / ".env").write_text("PASSWORD=x\n")
    model = scripted(lambda request: "Done" if request.turn else Shell("touch a"))
    with pytest.raises(UsageError, match="setup fails"):
        await run({"a": "Work"}, model=NATIVE, setup="false")
    assert not model.requests
    result = await run(
        {"a": "Work"}, model=NATIVE, setup="cp .env made", check="test -s .env && test -s made"
    )
    assert result["verified"] and result["tasks"][0]["files"] == ["a"]


async def test_a_setup_that_would_repoint_an_editable_install_is_refused(repo):
    with pytest.raises(UsageError, match="your own environment"):
        await run({"a": "touch a"}, setup="pip install -e .", isolation="process")


async def test_a_sandboxed_agent_can_commit_and_delegate_but_not_read_the_runs_records(
    repo, home, bubblewrap
):
    records = f"{home}/fanfold/runs/*/journal.db"
    work = f"touch a; git add a; git commit -qm a && fanfold run -t 'touch b' && ! ls {records}"
    async with Fleet(worker="shell", no_network=True) as fleet:
        assert (await fleet.agent(work)).files == ("a", "b")
    assert fleet.report()["status"] == "done"


def test_doctor_tries_each_level(repo, landlock):
    said = fanfold("doctor").stdout
    assert re.findall(r"(.) isolation (\w+)", said) == list(
        zip("✓✓✓✓--", ["task", "thread", "process", "sandbox", "container", "vm"], strict=True)
    )
    assert "Landlock" in said


async def test_a_setup_that_names_the_slug_runs_for_each_agent_and_any_for_each_isolation(repo):
    options = {"setup": "echo $FANFOLD_SLUG > db", "check": 'test "$(cat db)" = "$FANFOLD_SLUG"', "jobs": 1}
    assert (await run({"a": "touch a", "b": "touch b"}, **options))["status"] == "done"
    options = {
        "setup": 'echo "$npm_config_cache" > seen',
        "check": 'test "$(cat seen)" = "$npm_config_cache"',
    }
    for level in ("process", "sandbox"):
        assert (await run({"a": "touch a"}, isolation=level, **options))["status"] == "done"


@levels("bubblewrap", "landlock")
async def test_allowing_a_folder_above_the_checkout_leaves_the_checkout_closed(repo, level):
    (beside := repo.with_name("beside")).mkdir()
    tasks = {"a": f"touch {repo}/oops; touch {beside}/x own"}
    result = await run(tasks, allow_write=[repo.parent], **level)
    assert (beside / "x").exists() and not (repo / "oops").exists()
    assert "your checkout" not in str(result["notices"])


async def test_a_hole_in_the_sandbox_is_announced_and_its_use_reported(repo):
    tasks = {"a": f"touch {repo}/oops own", "b": {"prompt": "touch b", "isolation": "thread"}}
    notices = "\n".join((await run(tasks, allow_write=[repo], check="true"))["notices"])
    for words in (
        "lets agents write in your checkout",
        "changed during the run: oops",
        "different isolations",
    ):
        assert words in notices
