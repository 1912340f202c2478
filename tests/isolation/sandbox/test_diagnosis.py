"""The cause and the cure of a bubblewrap that does not start."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import IsolationOptions, Needs
from fanfold.executor.isolations import Isolations
from fanfold.isolation.sandbox.diagnosis import Machine, diagnose
from tests.running import FANFOLD, fanfold, require

UID_MAP = "bwrap: setting up uid map: Permission denied"
NO_PERMISSIONS = (
    "bwrap: No permissions to create a new namespace, likely because the kernel does not allow "
    "non-privileged user namespaces."
)
TOO_MANY = (
    "bwrap: Creating new namespace failed: nesting depth or /proc/sys/user/max_*_namespaces exceeded (ENOSPC)"
)
PROFILE = "apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"


@pytest.mark.parametrize(
    ("said", "machine", "cure", "stops_others"),
    [
        (UID_MAP, Machine(), PROFILE, True),
        ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", Machine(), PROFILE, True),
        ("bwrap: Creating new namespace failed: Permission denied", Machine(), PROFILE, True),
        (UID_MAP, Machine(bwrap="/opt/conda/bin/bwrap"), "only /usr/bin/bwrap", True),
        (TOO_MANY, Machine(), "user.max_user_namespaces=", True),
        (NO_PERMISSIONS, Machine(any_namespaces=False), "user.max_user_namespaces=", True),
        (NO_PERMISSIONS, Machine(unprivileged_clone=False), "kernel.unprivileged_userns_clone=1", True),
        (NO_PERMISSIONS, Machine(apparmor_restricts=True), "seccomp=unconfined", True),
        ("bwrap: Creating new namespace failed: Operation not permitted", Machine(), "seccomp=", True),
        ("bwrap: Failed to make / slave: Permission denied", Machine(), "apparmor=unconfined", True),
        ("bwrap: Can't mount proc on /newroot/proc: Operation not permitted", Machine(), "unmask", False),
        ("bwrap: Unknown option --as-pid-1", Machine(), "/usr/bin/bwrap --ro-bind", False),
        ("", Machine(bwrap=None), "Install the package", False),
        ("", Machine(bwrap=None, apparmor_restricts=True), PROFILE, True),
    ],
)
def test_each_cause_has_its_cure(said, machine, cure, stops_others):
    found = diagnose(said, machine)
    assert (cure in found.advice, found.stops_others) == (True, stops_others)
    assert ("Install" in found.advice) == (machine.bwrap is None)


@pytest.mark.parametrize("backend", ["Landlock"], indirect=True)
async def test_a_run_names_apparmor_and_a_worker_whose_own_sandbox_would_fail_is_refused(backend, repo):
    bwrap = Path(os.environ["PATH"], "bwrap")
    bwrap.write_text(f"#!/bin/sh\necho '{UID_MAP}' >&2; exit 1")
    bwrap.chmod(0o755)
    done = subprocess.run(
        [*FANFOLD, "run", "--worker", "shell", "-t", "touch a"], capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    assert done.returncode == 0 and UID_MAP in said and PROFILE in said and "Install" not in said
    with pytest.raises(UsageError, match=f"for codex here.*AppArmor.*{PROFILE}"):
        await Isolations(IsolationOptions()).confinement(None, Needs(program="codex", own_sandbox=True))


def test_a_mount_that_goes_while_a_sandbox_starts_fails_nothing(repo, tmp_path, monkeypatch):
    require("bwrap")
    real, rm = shutil.which("bwrap"), shutil.which("rm")
    (bwrap := tmp_path / "bwrap").write_text(
        f'#!/bin/sh\nif {rm} {tmp_path}/failed 2>&-; then exec {real} "$@"; fi\n'
        f": > {tmp_path}/failed; echo 'bwrap: Unable to apply mount flags: remount' >&2; exit 1"
    )
    bwrap.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "bubblewrap: writes" in fanfold("run", "--worker", "shell", "-t", "touch a").stderr
