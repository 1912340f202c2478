"""A reader that leaves early costs no work, and gives the documented exit code."""

import os
import subprocess

import pytest

from tests.running import FANFOLD, fanfold, pid_in, report, start


def unread(*args, streams=("stdout", "stderr")):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | dict.fromkeys(streams, pipe)
        done = subprocess.run([*FANFOLD, *args], input=b"", timeout=60, **options)
    assert not done.stderr
    return done.returncode


@pytest.mark.parametrize("command", ["--help", "ps"])
def test_output_that_nobody_reads_exits_141(repo, command):
    assert unread(command, streams=["stdout"]) == 141


def test_an_error_keeps_its_own_code(repo):
    assert unread("show", "--json") == 2


def test_a_run_goes_on_to_its_end(repo, unconfined):
    assert unread("run", "--worker", "shell", "-t", "touch a") == 141
    assert report("show")["status"] == "done"
    assert unread("apply") == 141 and (repo / "a").exists()


def test_following_a_log_ends(repo, marks):
    talk = 'echo $$ > "$MARKS/pid"; while echo more; do sleep 0.1; done'
    with start("run", "--worker", "shell", "-t", talk) as process:
        try:
            pid_in(marks / "pid")
            assert unread("logs", "-f", streams=["stdout"]) == 141
        finally:
            process.terminate()


def test_closed_descriptors_are_no_error(repo):
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *FANFOLD, "ps"]).returncode == 0
    assert "No runs" in fanfold("ps").stdout
