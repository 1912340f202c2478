"""The Seatbelt profile: judged by a model of its language everywhere, and by the kernel on macOS."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.protocols import Grants, IsolationOptions, Needs
from fanfold.core.text import Capture
from fanfold.isolation.sandbox import SandboxIsolation
from fanfold.isolation.sandbox.policy import Access, decide
from fanfold.isolation.sandbox.seatbelt import command_line
from fanfold.isolation.secret_paths import well_known
from tests.isolation.sandbox.sbpl import Profile
from tests.running import run

HOME, FOLDERS = Path("/Users/me"), Path("/private/var/folders/zz/q0_k")
TREE, TEMP = HOME / 'Library/fanfold/a") (allow default', Path("/private/tmp/fanfold-501/a/b")
KEYCHAIN = Needs(program="claude", credentials=(HOME / "Library/Keychains",))
CHECKOUT = FOLDERS / "T/tmp.Checkout01"

path = st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map(lambda names: Path("/", *names))
paths = st.lists(path, max_size=3).map(tuple)


def profile(needs=Needs(), **options):
    hidden = (HOME, Path("/private/tmp"), FOLDERS / "T", CHECKOUT / "shop")
    grants = Grants(writable=(TEMP,), hidden=hidden, needs=needs)
    policy = decide(TREE, grants, IsolationOptions(**options), well_known(HOME, 501, {}))
    return Profile(command_line(policy, needs, TREE))


@given(path, paths, paths, paths, paths, path)
def test_the_profile_enforces_the_policy(root, writable, readable, hidden, protected, asked):
    grants = Grants(writable=writable, readable=readable, hidden=hidden, needs=Needs(protected=protected))
    policy = decide(root, grants, IsolationOptions(), ())
    allows, access = Profile(command_line(policy)).allows, policy.access(asked)
    for operation in ("file-read-data", "file-clone", "network-outbound"):
        assert allows(operation, asked) == (access is not Access.HIDDEN)
    for operation in ("file-write-create", "file-link"):
        assert allows(operation, asked) == (access is Access.WRITE)
    if any(rule.is_relative_to(asked) for rule in policy.rules):
        assert not allows("file-write-unlink", asked, "DIRECTORY")


def test_tools_get_what_they_need_and_no_way_out():
    needed = [
        ("file-write-create", TREE / "new"),
        ("file-write-unlink", TREE / "old", "DIRECTORY"),
        ("file-read-data", TREE.parent),
        ("file-read-metadata", "/private/tmp"),
        ("file-read-metadata", "/tmp"),
        ("file-write-data", "/dev/null"),
        ("file-write-data", "/dev/ttys004", "com.apple.sandbox.pty"),
        ("file-write-data", "/private/var/tmp"),
        ("file-write-create", "/private/var/tmp/sh-thd-1700000000"),
        ("file-write-create", FOLDERS / "T/tmp.aB3dE6gH9k"),
        ("file-write-create", FOLDERS / "T/tmp.aB3dE6gH/deep/file"),
        ("file-read-data", FOLDERS / "T/build.XXXXXX.aB3dE6gH9k/file"),
        ("network-outbound", TEMP / "socket"),
        ("network-outbound", "example.com:443"),
        ("mach-lookup", "com.apple.trustd.agent"),
        ("mach-lookup", "com.apple.system.opendirectoryd.libinfo"),
        ("sysctl-read", "hw.ncpu"),
        ("signal", "", "same-sandbox"),
        ("ipc-posix-sem",),
        ("ipc-posix-shm-write-create",),
        ("pseudo-tty",),
    ]
    closed = [
        *((operation,) for operation in ("lsopen", "appleevent-send", "job-creation", "signal")),
        *((operation,) for operation in ("user-preference-write", "process-info-pidinfo", "file-mount")),
        ("sysctl-read", "kern.procargs2"),
        ("system-fcntl", "", "80"),
        ("mach-lookup", "com.apple.pasteboard.1"),
        ("mach-lookup", "com.apple.coreservices.launchservicesd"),
        ("file-read-data", "/dev/ttys004"),
        ("file-write-data", "/dev/ttys004"),
        ("file-read-data", HOME / "Documents"),
        ("file-link", HOME / ".zshrc"),
        ("file-write-unlink", TEMP, "DIRECTORY"),
        ("file-write-create", "/private/var/tmp/other"),
        ("file-read-data", FOLDERS / "T"),
        ("file-write-data", FOLDERS / "T/xcrun_db"),
        ("file-write-create", FOLDERS / "T/com.apple.bluetoothd/file"),
        ("file-read-data", CHECKOUT / "shop/.env"),
        ("file-write-unlink", CHECKOUT, "DIRECTORY"),
        ("network-outbound", FOLDERS / "T/podman/podman-machine-default-api.sock"),
        ("network-outbound", "/private/tmp/com.apple.launchd.a1/Listeners"),
    ]
    allows = profile().allows
    assert [each for each in [*needed, *closed] if allows(*each)] == needed


def test_with_no_network_no_service_uses_it_for_a_command():
    allows = profile(no_network=True).allows
    assert allows("network-outbound", "localhost:8000") and allows("network-outbound", TEMP / "socket")
    assert not any(
        allows("network-outbound", to) for to in ("a.example:80", "/private/var/run/mDNSResponder")
    )
    assert not any(allows("mach-lookup", f"com.apple.{name}") for name in ("dnssd.service", "trustd.agent"))


def test_only_a_worker_that_names_the_keychain_can_query_it():
    query = [
        ("file-read-data", HOME / "Library/Keychains/login.keychain-db"),
        ("file-write-data", FOLDERS / "C/mds/mds.lock"),
        ("file-write-create", FOLDERS / "C/mds"),
        ("mach-lookup", "com.apple.securityd.xpc"),
    ]
    worker = profile(KEYCHAIN)
    assert all(worker.allows(*step) for step in [*query, ("mach-lookup", "com.apple.SecurityServer")])
    assert not worker.allows("file-write-data", query[0][1])
    assert not worker.allows("file-write-create", FOLDERS / "C/mds-other")
    for other in (profile(), profile(Needs(program="gemini")), profile(allow_read=(HOME,))):
        assert not any(other.allows(*step) for step in query)


async def test_a_whole_run_is_allowed_the_folders_that_its_commands_are_given(repo, outside, monkeypatch):
    """The stand-in for `sandbox-exec` confines nothing. It records its arguments and the environment."""
    (stand_in := outside / "sandbox-exec").write_text(
        '#!/bin/sh\nprintf "%s\\0" "$PWD" "$HOME" "$CLAUDE_CODE_TMPDIR" "$TMPPREFIX" "$0" "$@" >"$0.seen"\n'
        'until [ "$1" = -- ]; do shift; done; shift; exec "$@"'
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("CLAUDE_CODE_TMPDIR", "/tmp")
    monkeypatch.setattr("fanfold.isolation.sandbox.isolation.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("fanfold.isolation.sandbox.seatbelt._PROGRAM", str(stand_in))
    assert (await run({"a": "touch a"}))["status"] == "done"
    words = stand_in.with_suffix(".seen").read_text().split("\0")
    allows = Profile(words[4:]).allows
    assert all(allows("file-write-create", f"{folder}/new") for folder in words[:4])
    assert not allows("file-read-data", repo / "README.md")
    assert len(words[2]) <= 44  # That leaves 60 bytes of a socket's path.


@pytest.mark.skipif(sys.platform != "darwin", reason="Only macOS has Seatbelt.")
async def test_on_a_mac_temp_files_work_and_the_keychain_answers_only_its_worker(home, tmp_path):
    keychain, tree = home / "Library/Keychains/test.keychain-db", tmp_path / "tree"
    keychain.parent.mkdir(parents=True)
    tree.mkdir()
    for words in ("create-keychain -p x", "add-generic-password -a me -s test -w sesame -A"):
        subprocess.run(["/usr/bin/security", *words.split(), keychain], check=True)
    user_temp = Path(subprocess.getoutput("/usr/bin/getconf DARWIN_USER_TEMP_DIR"))

    async def sh(script, needs=Needs()):
        output = Capture()
        async with SandboxIsolation().open(tree, tree, Grants(hidden=(user_temp,), needs=needs)) as place:
            return await place.run(["/bin/bash", "-c", script], stdout=output.write), output.text()

    script = 'cd / && d=$(mktemp -d) && cat >"$d/a" <<<hello && cat "$d/a" && rm -r "$d"'
    assert await sh(script) == (0, "hello\n")
    assert (await sh(f"ls {user_temp}"))[0] and (await sh(f"kill -0 {os.getpid()}"))[0]
    query = f"/usr/bin/security find-generic-password -s test -w {keychain}"
    assert await sh(query, Needs(program="claude", credentials=(keychain.parent,))) == (0, "sesame\n")
    assert "sesame" not in (await sh(query))[1]
