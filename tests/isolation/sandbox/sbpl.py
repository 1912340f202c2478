"""Reads a `sandbox-exec` command line and judges operations by its profile, since only macOS can run it.

It knows only the operations and filters that fanfold uses, so a misspelt one is an error.
"""

import re
from fnmatch import fnmatchcase
from pathlib import PurePath

OPERATIONS = """
    default appleevent-send lsopen job-creation process-exec process-fork process-info* process-info-listpids
    signal mach-priv-task-port mach-lookup sysctl-read sysctl-write ipc-posix* ipc-sysv* iokit-open
    iokit-get-properties user-preference-read system-fcntl system-socket pseudo-tty file-read* file-read-data
    file-read-metadata file-write* file-write-data file-write-unlink file-clone file-link file-ioctl
    network-bind network-inbound network-outbound
"""
NAMES = ("global-name", "local-name", "sysctl-name", "iokit-registry-entry-class", "literal")
TRAITS = ("target", "extension", "vnode-type", "socket-domain", "socket-protocol", "fcntl-command")


def _parse(text):
    stack = [[]]
    for token in re.findall(r';.*|#?"[^"\n]*"|[()]|[^\s()]+', text):
        if token == "(":
            stack.append([])
        elif token == ")":
            form = stack.pop()
            stack[-1].append(form)
        elif not token.startswith(";"):
            stack[-1].append(token.removeprefix("#").strip('"'))
    (forms,) = stack
    return forms


class Profile:
    def __init__(self, line):
        assert line[1] == "-p"
        self._parameters = dict(word[2:].split("=", 1) for word in line[3 : line.index("--")])
        version, *forms = _parse(line[2])
        assert version == ["version", "1"]
        self._rules = []
        for verb, *rest in forms:
            operations = [word for word in rest if isinstance(word, str)]
            assert verb in ("allow", "deny") and set(operations) <= set(OPERATIONS.split()), rest
            filters = [self._filter(form) for form in rest[len(operations) :]]
            self._rules.append((verb == "allow", operations, filters))

    def allows(self, operation, on="", *traits):
        """The last match decides, among the rules that name the operation, or else a wildcard for it."""
        tiers = (
            lambda name: name == operation,
            lambda name: fnmatchcase(operation, name),
            lambda name: name == "default",
        )
        for names_it in tiers:
            for allowed, operations, filters in reversed(self._rules):
                if any(map(names_it, operations)) and (
                    not filters or any(each(str(on), traits) for each in filters)
                ):
                    return allowed
        raise AssertionError("The profile has no default.")

    def _filter(self, form):
        match form:
            case [kind, ["param", name]]:
                return self._filter([kind, self._parameters[name]])
            case ["require-all", *parts]:
                inner = [*map(self._filter, parts)]
                return lambda on, traits: all(each(on, traits) for each in inner)
            case ["require-not", part]:
                inner = self._filter(part)
                return lambda on, traits: not inner(on, traits)
            case ["remote", "unix-socket", part]:
                return self._filter(part)
            case ["remote", "ip"]:
                return self._filter(["regex", r"^[^/]+:\d+$"])
            case ["remote", "ip", "localhost:*"]:
                return self._filter(["regex", r"^localhost:\d+$"])
            case ["subpath", path]:
                return lambda on, _: PurePath(on).is_relative_to(path)
            case ["regex", pattern]:
                return lambda on, _: re.search(pattern, on)
            case ["sysctl-name-prefix", start]:
                return lambda on, _: on.startswith(start)
            case [kind, name] if kind in NAMES:
                return lambda on, _: on == name
            case [kind, *values] if kind in TRAITS:
                return lambda _, traits: set(values) & set(traits)
        raise AssertionError(f"Unknown filter: {form}")
