"""Why bubblewrap does not start on this machine, and the cure."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PACKAGED = "/usr/bin/bwrap"
_PROFILE = (
    "sudo apt update && sudo apt install apparmor-profiles && "
    "sudo install -m 0644 /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)
_CONTAINER = (
    "Start the container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined, and "
    "--security-opt systempaths=unconfined (Docker) or --security-opt unmask=ALL (Podman)."
)
_NO_CAPABILITIES = re.compile(r"setting up [ug]id map|writing to setgroups|loopback: Failed RTM_NEW")
_NO_NAMESPACE = re.compile(r"No permissions to creat|Creating new namespace failed")


@dataclass(frozen=True, slots=True)
class Machine:
    bwrap: str | None = _PACKAGED
    apparmor_restricts: bool = False
    """Whether AppArmor gives this user's namespaces capabilities only under a profile."""
    unprivileged_clone: bool = True
    any_namespaces: bool = True

    @classmethod
    def read(cls) -> "Machine":
        """Blocks."""
        found, is_root = shutil.which("bwrap"), os.getuid() == 0
        return cls(
            bwrap=found and os.path.realpath(found),
            apparmor_restricts=not is_root and _sysctl("kernel/apparmor_restrict_unprivileged_userns") == "1",
            unprivileged_clone=is_root or _sysctl("kernel/unprivileged_userns_clone") != "0",
            any_namespaces=_sysctl("user/max_user_namespaces") != "0",
        )


@dataclass(frozen=True, slots=True)
class Diagnosis:
    advice: str
    """The cause and the cure, in sentences."""
    stops_others: bool = False
    """Whether the copy of bubblewrap in another program's sandbox fails too."""


def diagnose(said: str, machine: Machine) -> Diagnosis:
    """`said` holds bubblewrap's errors. They have no codes, and are in English in every locale."""
    if not machine.bwrap:
        install = "Install the package bubblewrap for the full sandbox."
        if machine.apparmor_restricts:
            return Diagnosis(f"{install} AppArmor needs a profile for it. Run: {_PROFILE}", True)
        return Diagnosis(install)
    if cause := _denial(said, machine):
        return Diagnosis(cause, True)
    if "Can't mount proc" in said:
        return Diagnosis(f"A container's masked /proc keeps bubblewrap from mounting its own. {_CONTAINER}")
    return Diagnosis(f"bubblewrap is installed, but does not start. Try: {machine.bwrap} --ro-bind / / true")


def _denial(said: str, machine: Machine) -> str | None:
    refused = _NO_NAMESPACE.search(said)
    if "ENOSPC" in said or (refused and ("No space left" in said or not machine.any_namespaces)):
        return _by_sysctl("user.max_user_namespaces", 15000)
    if refused and not machine.unprivileged_clone:
        return _by_sysctl("kernel.unprivileged_userns_clone", 1)
    if _NO_CAPABILITIES.search(said) or "new namespace failed: Permission denied" in said:
        cause = "bubblewrap is installed, but AppArmor denies it user namespaces, as on Ubuntu 24.04."
        if machine.bwrap != _PACKAGED:
            cause += f" The profile that allows them covers only {_PACKAGED}, so put that first on PATH."
        return f"{cause} To allow them, run: {_PROFILE}"
    if "kernel does not support user namespaces" in said:
        return "This kernel has no user namespaces, which bubblewrap needs. Under WSL, use version 2."
    if refused:
        return (
            "bubblewrap is installed, but may not make namespaces. The usual cause is a container's seccomp "
            f"profile. {_CONTAINER} Outside a container, check that the sysctl "
            "kernel.unprivileged_userns_clone is 1."
        )
    if "Failed to make / slave" in said:
        return f"A container's AppArmor profile denies bubblewrap its mounts. {_CONTAINER}"
    return None


def _by_sysctl(name: str, value: int) -> str:
    return (
        f"bubblewrap is installed, but the sysctl {name} denies it user namespaces. To allow them, run: "
        f"echo {name}={value} | sudo tee /etc/sysctl.d/99-userns.conf && sudo sysctl --system"
    )


def _sysctl(name: str) -> str | None:
    with suppress(OSError):
        return Path("/proc/sys", name).read_text().strip()
    return None
