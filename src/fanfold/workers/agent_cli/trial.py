"""Trying a CLI inside its real sandbox before anything is spent. Nothing here calls a model."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fanfold.core import awake
from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError
from fanfold.core.protocols import Place
from fanfold.core.text import Capture
from fanfold.workers.program import with_output

TRIAL_SECONDS = 30.0
_LOGIN_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Printed:
    code: int | None
    """None if it had not ended in time."""
    stdout: str
    stderr: str


async def ask(place: Place, argv: Sequence[str], env: Mapping[str, str | None], seconds: float) -> Printed:
    stdout, stderr, code = Capture(2**16), Capture(2**16), None
    with suppress(TimeoutError):
        async with awake.timeout(seconds):
            code = await place.run(argv, stdout=stdout.write, stderr=stderr.write, env=env)
    return Printed(code, stdout.text(), stderr.text())


def cannot_start(program: str, printed: Printed) -> UsageError:
    problem = with_output(f"{program} does not start inside the sandbox", printed.stderr or printed.stdout)
    cure = "To show it a file that it lacks, pass --allow-read PATH; to let it write one, --allow-write PATH."
    return UsageError("worker_blocked", f"{problem}\n{cure}")


def login_hidden(program: str, printed: Printed) -> UsageError:
    problem = with_output(f"{program} is logged in, but not inside the sandbox", printed.stderr)
    cure = "If its login is in a file outside its own folder, pass --allow-read PATH."
    if sys.platform == "darwin":
        cure += " If it is in the Keychain, run `security unlock-keychain`."
    if program == "codex":
        cure += ' If it is in a keyring, set cli_auth_credentials_store = "file" and log in again.'
    return UsageError("worker_blocked", f"{problem}\n{cure}")


async def try_helper(program: str, command: str, place: Place, env: Mapping[str, str | None]) -> None:
    """Run the command that a CLI gets its key from. What it prints on stdout is the key."""
    printed = await ask(place, ["/bin/sh", "-c", command], env, TRIAL_SECONDS)
    if printed.code:
        problem = f"{program}'s key helper {shlex.quote(command)} fails inside the sandbox"
        cure = "Pass --allow-read PATH for each file that it reads, or export the key."
        raise UsageError("worker_blocked", f"{with_output(problem, printed.stderr)}\n{cure}")


async def require_saving(program: str, folders: Sequence[Path], place: Place) -> None:
    """For a program that fanfold cannot renew for. It would spend its refresh token and lose the next."""
    for login in await in_thread(_logins_in, folders):
        argv = ["/bin/sh", "-c", '[ -w "$0" ] && [ -w "${0%/*}" ]', str(login)]
        if (await ask(place, argv, {}, TRIAL_SECONDS)).code:
            raise UsageError(
                "worker_blocked",
                f"{program} could not save {login} after renewing it, which would log you out. "
                f"Pass --allow-write {shlex.quote(str(login.parent))}.",
            )


def _logins_in(folders: Sequence[Path]) -> list[Path]:
    files = (file for folder in folders for depth in ("*.json", "*/*.json") for file in folder.glob(depth))
    return [
        file
        for file in files
        if os.access(file, os.R_OK) and file.is_file() and file.stat().st_size < _LOGIN_BYTES
        if re.search(rb'(?i)"refresh_?token" *: *"[^"]', file.read_bytes())
    ]
