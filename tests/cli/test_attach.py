"""`attach`, driven in a real tmux on a socket of the test's own."""

import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.cli.tui.keyboard import Keyboard, Pasted, keys_in
from fanfold.cli.tui.tmux_panes import MOST_PANES
from fanfold.flows.source import Source
from fanfold.runs.client import RunClient
from fanfold.testing import Shell
from tests.detached import no_run_outlives_its_test as no_run_outlives_its_test
from tests.running import FANFOLD, NATIVE, awaiting, fanfold, require, task_file, until


class Tmux:
    def __init__(self, socket):
        self.argv = ["tmux", "-u", "-f", os.devnull, "-S", str(socket)]

    def __call__(self, *words):
        return subprocess.run([*self.argv, *words], capture_output=True, text=True).stdout

    def session(self, *arguments, before=""):
        command = f"{before} {shlex.join([*FANFOLD, *arguments])}; echo exit $?; sleep 300"
        return ["new-session", "-x", "120", "-y", "48", "sh", "-c", command]

    def open(self, *arguments, before=""):
        self("new-session", "-d", *self.session(*arguments, before=before)[1:])

    def screen(self):
        return self("capture-pane", "-p", "-t", "%0")

    def shows(self, *texts):
        try:
            until(lambda: all(text in self.screen() for text in texts), 30)
        except AssertionError:
            pytest.fail(f"{texts} are not in:\n{self.screen()}")

    def press(self, *keys):
        self("send-keys", "-t", "%0", *keys)


@pytest.fixture
def tmux(monkeypatch):
    require("tmux")
    monkeypatch.delenv("TMUX", raising=False)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        yield (server := Tmux(Path(short, "tmux")))
        server("kill-server")


def detach(folder, tasks, **options):
    return RunClient.start(Source(str(task_file(folder, tasks, **options))), Path.cwd()).folder


@given(st.text(st.characters(categories=["L", "N", "P"]), max_size=20))
def test_typed_text_is_keys_and_pasted_text_is_not(text):
    assert keys_in(f"\x1b[A{text}\x1b[15~\r") == ["up", *text, "enter"]
    [pasted] = keys_in(f"\x1b[200~{text}\rq\x1b[201~")
    assert isinstance(pasted, Pasted) and pasted == f"{text}\nq"


def test_a_paste_that_pauses_is_still_a_paste(monkeypatch):
    out, into = os.pipe()
    with os.fdopen(out) as stdin, os.fdopen(into, "wb", buffering=0) as terminal:
        monkeypatch.setattr("sys.stdin", stdin)
        keys = Keyboard()
        terminal.write(b"\x1b[200~one ")
        assert keys.read(1) == keys.read(0) == []
        terminal.write(b"two\x1b[201~")
        assert keys.read(1) == ["one two"]


def test_keys_open_a_log_and_a_diff_and_stop_an_agent_and_leaving_stops_nothing(repo, tmp_path, marks, tmux):
    tasks = {
        "quick": "echo '[/bold] new line' > made.txt",
        "noisy": r"seq 100; printf '\033]2;retitled\007the end\n'; sleep 300",
        "slow": f"{awaiting('go')}; touch slow",
    }
    folder = detach(tmp_path, tasks)
    tmux.open("attach")
    tmux.shows(f"Run {folder.run}: running", "> ✓ quick", "1 ok · 2 running")
    tmux.press("d")
    tmux.shows("Diff of quick", "+[/bold] new line")
    tmux.press("q", "Down", "l")
    tmux.shows("Log of noisy", "100\nthe end")
    tmux.press("Home")
    tmux.shows("\n1\n2\n")
    assert "retitled" not in tmux("display-message", "-p", "#{pane_title}")
    tmux.press("q", "s", "n", "a")
    tmux.shows("noisy does not wait for approval")
    tmux.press("s", "y")
    tmux.shows("1 stopped", "1 running")
    tmux.press("q")
    tmux.shows("goes on", "exit 0")
    (marks / "go").touch()
    until(lambda: not folder.is_live())
    assert [agent.status for agent in folder.read().agents.values()] == ["done", "stopped", "done"]


@pytest.mark.thorough
def test_a_message_reaches_its_agent_and_an_approval_resumes_an_ended_run(
    repo, tmp_path, marks, scripted, tmux
):
    def script(request):
        if "drop table" in request.prompt:
            return json.dumps({"approved": True, "findings": []})
        return "Unneeded: heard" if request.turn else Shell(f'touch "$MARKS/talking"; {awaiting("go")}')

    model = scripted(script)
    risky = {"prompt": "touch risky # drop table users", "worker": "shell"}
    folder = detach(tmp_path, {"talker": "Talk.", "risky": risky}, model=NATIVE, gate=True, check="true")
    tmux.open("attach")
    tmux.shows("1 blocked")
    until((marks / "talking").exists)
    tmux.press("m", "quit 한글 x", "BSpace")
    tmux("set-buffer", "two\nlines", ";", "paste-buffer", "-p", "-t", "%0")
    tmux.press("Enter")
    tmux.shows("Sent.")
    (marks / "go").touch()
    tmux.shows(": paused", "r resume")
    assert "quit 한글 two\nlines" in model.requests[-1].last
    tmux.press("n", "a")
    tmux.shows("touch risky # drop table users", "Let risky run? [y/N]")
    tmux.press("y")
    tmux.shows(f"Run {folder.run}: done", "✓ risky")


@pytest.mark.thorough
def test_panes_follow_the_agents_at_work_under_a_client_in_control_mode(repo, tmp_path, marks, tmux):
    names = ["#(first);", *(f"t{number}" for number in range(MOST_PANES))]
    tasks = {name: f"echo output-{n}; {awaiting(f'go-{n}')}" for n, name in enumerate(names)}
    folder = detach(tmp_path, tasks, read_only=True)
    until(lambda: all(agent.phase == "working" for agent in folder.read().agents.values()))
    with (tmp_path / "control.txt").open("w") as told:
        argv = [*tmux.argv, "-C", *tmux.session("attach", "--tmux")]
        client = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=told)

    def outputs():
        panes = tmux("list-panes", "-F", "#{pane_id}").split()[1:]
        return sorted(tmux("capture-pane", "-p", "-t", pane).strip()[-8:] for pane in panes)

    until(lambda: outputs() == [f"output-{n}" for n in range(MOST_PANES)])
    assert "(first); (" in tmux("list-panes", "-F", "#{pane_title}")
    (marks / "go-0").touch()
    until(lambda: outputs() == [f"output-{n + 1}" for n in range(MOST_PANES)])
    tmux.press("q")
    tmux.shows("exit 0")
    assert outputs() == [] and folder.is_live()
    client.communicate()
    assert "%layout-change" in (tmp_path / "control.txt").read_text()


@pytest.mark.thorough
def test_outside_tmux_it_starts_one_and_a_closed_terminal_stops_nothing(repo, tmp_path, marks, tmux):
    folder = detach(tmp_path, {"slow": "echo compiling; sleep 300"})
    assert "needs a terminal" in fanfold("attach", code=2).stderr
    tmux.open("attach", "--tmux", before="unset TMUX;")
    tmux.shows("1 running", " slow (")
    tmux("kill-server")
    until(lambda: not viewers(folder))
    assert folder.is_live() and folder.read().status == "running"


def viewers(folder):
    lines = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return [line for line in lines if folder.run in line and "attach" in line]


@pytest.mark.thorough
def test_keys_drop_retry_and_add_tasks_and_say_first_what_will_happen(repo, tmp_path, marks, tmux):
    fanfold("run", task_file(tmp_path, {"a": "touch a", "b": "touch b"}))
    tmux.open("attach")
    tmux.shows("> ✓ a")
    tmux.press("m")
    tmux.shows("reads no message")
    tmux.press("x")
    tmux.shows("This takes the commit of a", "Drop a?")
    tmux.press("y")
    tmux.shows("Dropped a.", "holds 1 change")
    tmux.press("t", "y")
    tmux.shows("> ✓ a", ": done")
    tmux.press("+", "touch c", "Enter")
    tmux.shows("✓ touch-c", ": done")
