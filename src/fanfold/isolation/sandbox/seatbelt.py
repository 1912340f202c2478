"""The policy as a Seatbelt profile, for macOS. The tests check its text, and never run it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from fanfold.core.protocols import Needs
from fanfold.isolation.sandbox.backend import UnavailableError
from fanfold.isolation.sandbox.policy import Access, Policy

# In a profile, the last rule that matches decides.
_START = """\
(version 1)
(allow default)
(deny file-write* appleevent-send lsopen job-creation signal process-info*)
(allow signal process-info* (target same-sandbox))
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow file-write* (regex #"^/dev/(null|zero|u?random|tty|ptmx|ttys[0-9]+|dtracehelper|fd/[0-9]+)$"))"""
_OFFLINE = """\
(deny network-outbound (remote ip))
(allow network-outbound (remote ip "localhost:*"))
(deny network-outbound (literal "/private/var/run/mDNSResponder"))"""
_VERBS = {Access.HIDDEN: ("deny", "deny"), Access.READ: ("allow", "deny"), Access.WRITE: ("allow", "allow")}


def command_line(policy: Policy) -> list[str]:
    """Paths are parameters, so that no name can be taken for part of the profile."""
    paths: dict[Path, str] = {}

    def named(path: Path) -> str:
        return f'(param "{paths.setdefault(path, f"P{len(paths)}")}")'

    lines = [_START]
    for path, access in policy.rules.items():
        (read, write), below = _VERBS[access], f"(subpath {named(path)})"
        lines += [f"({read} file-read* {below})", f"({write} file-write* {below})"]
        lines.append(f"({read} network-outbound (remote unix-socket {below}))")
    for above in sorted(
        {*policy.links, *(above for path in (*policy.rules, *policy.links) for above in path.parents)}
    ):
        if policy.access(above) is Access.HIDDEN:  # On the way to something visible.
            lines.append(f"(allow file-read-metadata (literal {named(above)}))")
        elif policy.access(above) is Access.WRITE:  # A rename would move a path from under its rule.
            lines.append(f"(deny file-write-unlink (literal {named(above)}))")
    lines += [] if policy.network else [_OFFLINE]
    return [
        *("/usr/bin/sandbox-exec", "-p", "\n".join(lines)),
        *(f"-D{name}={path}" for path, name in paths.items()),
        *("--", "/bin/sh", "-c", 'exec "$@"', "sh"),  # For a missing program, a shell exits with 127.
    ]


class Seatbelt:
    name = "Seatbelt"
    mounts = False

    def notices(self, network: bool) -> tuple[str, ...]:
        untested = (
            "fanfold's Seatbelt profile has not been tested on a Mac. Commands can still ask the system's "
            "services, such as the keychain, and cannot signal what an earlier command left running."
        )
        if network:
            return (untested,)
        return untested, "Under Seatbelt, --no-network leaves this machine's own servers in reach."

    @asynccontextmanager
    async def confine(self, policy: Policy, needs: Needs, folder: Path) -> AsyncIterator[Sequence[str]]:
        if needs.own_sandbox:
            raise UnavailableError("it cannot hold the program's own sandbox")
        yield command_line(policy)
