"""Completion in the real shells, each with the script where the docs put it."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path

import psutil
import pytest

from fanfold.cli import build
from tests.running import fanfold, require

PAGE = (Path(__file__).parents[2] / "docs/getting-started/installation.md").read_text()
# What is typed before Tab, and the line after it.
CASES = {
    "fanfold resu": "fanfold resume",
    "fanfold run --max-tok": "fanfold run --max-tokens",
    "fanfold run tas": "fanfold run tasks.md",
    "fanfold run --read-only tas": "fanfold run --read-only tasks.md",
    "fanfold map prompt one tas": "fanfold map prompt one tasks.md",
    "fanfold map prompt --from tas": "fanfold map prompt --from tasks.md",
    "fanfold show --ht": "fanfold show --html",
    "fanfold ps --max-tok": "fanfold ps --max-tok",
    "fanfold completion fi": "fanfold completion fish",
}
RECORDER = 'fanfold() { echo "fanfold $*" >> ~/typed; }\n'


@cache
def script(shell):
    return fanfold("completion", shell).stdout


def install(shell, home):
    require(shell)
    path = home / re.search(rf"fanfold completion {shell} > ~/(\S+)", PAGE)[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script(shell))
    (home / "tasks.md").touch()
    return path


def typed_into(argv, home):
    """The lines that an interactive shell runs, when each case is followed by Tab and Enter."""
    ours, theirs = os.openpty()
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "TERM": "xterm"}
    shell = psutil.Popen(
        argv, stdin=theirs, stdout=theirs, stderr=theirs, cwd=home, env=env, start_new_session=True
    )
    os.close(theirs)
    try:
        for case in CASES:
            shown = b""
            while b"\x1b[?2004h" not in shown:  # Its line editor has begun to read.
                shown += os.read(ours, 4096)
            os.write(ours, f"{case}\t\n".encode())
        shown = b""
        while b"\x1b[?2004h" not in shown:
            shown += os.read(ours, 4096)
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)
    return (home / "typed").read_text().splitlines()


def test_bash_completes_commands_options_and_files(home):
    (home / "rc").write_text(f"{RECORDER}source {install('bash', home)}\n")
    assert typed_into(["bash", "--rcfile", "rc", "-i"], home) == list(CASES.values())


@pytest.mark.parametrize("loading", ["fpath+=~/.zfunc; compinit -u", "compinit -u; source ~/.zfunc/_fanfold"])
def test_zsh_completes_commands_options_and_files(home, loading):
    install("zsh", home)
    (home / ".zshrc").write_text(f"{RECORDER}autoload -U compinit; {loading}\n")
    assert typed_into(["zsh", "--no-globalrcs", "-i"], home) == list(CASES.values())


def test_fish_completes_commands_options_and_files(home):
    install("fish", home)
    asking = "function fanfold; end; for line in $argv; echo (complete -C $line | cut -f1); end"
    done = subprocess.run(
        ["fish", "-c", asking, *CASES], cwd=home, capture_output=True, text=True, check=True
    )
    offers = zip(CASES, done.stdout.splitlines(), strict=True)
    assert [f"{case.rpartition(' ')[0]} {offer}" if offer else case for case, offer in offers] == list(
        CASES.values()
    )


def test_a_file_name_arrives_as_it_was_typed_and_a_switch_may_be_turned_off():
    _, bound, _ = build().parse_args(["map", "{item}", "./a/", "none", "--roles", "./b/", "--gate=false"])
    assert bound.args == ("{item}", "./a/", "none")
    assert bound.kwargs["flags"].given() == {"roles": ["./b/"], "gate": False}
