"""Reads a failed command's last output, and suggests an option if the sandbox seems to be the cause."""

import os
import re
import shlex
from pathlib import Path

from fanfold.isolation.sandbox.policy import Access, Policy

_REFUSED = re.compile(r"read-only file ?system|permission denied|operation not permitted", re.IGNORECASE)
_MISSING = re.compile(
    r"no such file|not found|ENOENT|does not exist|(can(not|'t)|could not) (open|find|connect|read)",
    re.IGNORECASE,
)
_OFFLINE = re.compile(
    r"network is unreachable|network is down|ENETUNREACH|EAI_AGAIN|temporary failure in name resolution"
    r"|could not resolve host|name or service not known|nodename nor servname",
    re.IGNORECASE,
)
_NESTED = (
    "macOS cannot start a sandbox inside another. Turn the program's own off, as with "
    "`swift build --disable-sandbox`, or run with --isolation process."
)
# In quotes, or else a word with a slash in it.
_PATH = re.compile(r"""(?<!\w)['"`\u2018]([^'"`\u2019]+)['"`\u2019]|([^\s:'"`(),]*/[^\s:'"`(),]*)""")


def hint_for(output: str, policy: Policy, folder: Path, command: str = "") -> str | None:
    """The hint to add to stderr, if any. Blocks."""
    lines = [line[-1000:] for line in reversed(output.replace("\0", "").splitlines())]
    if "sandbox_apply: Operation not permitted" in output:
        return f"fanfold: {_NESTED}\n"
    for line in filter(_REFUSED.search, lines):
        # The last path is the refused one. The first is often the program's own name.
        for quoted, bare in _PATH.findall(line)[-1:]:
            path = Path(os.path.realpath(folder / (quoted or bare)))
            if hint := _refusal_hint(path, line.lower(), policy):
                return f"fanfold: {hint}\n"
    missing = list(filter(_MISSING.search, lines))
    # An error may not say which path it is about, as for a socket.
    for line in [*missing, *re.findall(r"""(?<![\w.])/[^\s'"`;:,()]+""", command[:4000])] if missing else ():
        for quoted, bare in _PATH.findall(line):
            if _is_hidden(path := Path(os.path.realpath(folder / (quoted or bare))), policy):
                return f"fanfold: {_hidden_hint(path)}\n"
            if line in missing and not os.path.lexists(path) and _is_hidden(parent := path.parent, policy):
                fix = f"To write there, run with --allow-write {shlex.quote(str(parent))}"
                return f"fanfold: the sandbox hides {parent}. {fix}.\n"
    if not policy.network and any(map(_OFFLINE.search, lines)):
        return "fanfold: the sandbox has no network. To allow it, run without --no-network.\n"
    return None


def _is_hidden(path: Path, policy: Policy) -> bool:
    """What a tree lacks is not hidden, though the checkout at the same path may have it."""
    trees = [mount.path for mount in policy.mounts if (mount.source / ".git").exists()]
    if policy.access(path) is not Access.HIDDEN or any(map(path.is_relative_to, trees)):
        return False
    seen = policy.view.outside(path)
    return os.path.exists(path) and (seen == path or not os.path.lexists(seen))  # noqa: PTH110


def _hidden_hint(path: Path) -> str:
    return f"the sandbox hides {path}. To show it, run with --allow-read {shlex.quote(str(path))}."


def _refusal_hint(path: Path, line: str, policy: Policy) -> str | None:
    access = policy.access(path)
    nearest = next(at for at in (path, *path.parents) if os.path.exists(at))  # noqa: PTH110
    if policy.view.outside(path) != path:
        return None  # It is in one of the sandbox's own mounts.
    if access is Access.HIDDEN and nearest == path and "read-only" not in line:
        return _hidden_hint(path)
    if access is Access.WRITE or path.is_relative_to("/proc") or not os.access(nearest, os.W_OK):
        return None  # It would have failed without a sandbox too.
    if "read-only" not in line and not _may_be_a_write(nearest, line):
        return None
    if nearest == Path.home().resolve():  # Allowing all of it would undo the sandbox.
        fix = f"Make that path, and run with --allow-write {shlex.quote(str(path))}"
    else:
        fix = f"To allow it, run with --allow-write {shlex.quote(str(nearest))}"
    return f"the sandbox does not allow writing to {path}. {fix}."


def _may_be_a_write(path: Path, line: str) -> bool:
    """Whether `line` may be about a write. "Permission denied" also means that a file is not executable."""
    ran = re.search(r"sh: (line )?\d+: [^ ]+: permission denied|^[^ ]+: permission denied", line)
    return not (ran and path.is_file() and not os.access(path, os.X_OK) and "cannot create" not in line)
