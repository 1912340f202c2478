"""Whether a shell command fits patterns such as `git diff:*`, `npm run *` and `make test`."""

import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from fanfold.core.text import one_line
from fanfold.tools.shell_syntax import UNKNOWN, Command, Script, parse

_SHELLS = {"bash", "sh", "dash", "zsh", "ksh", "ash", "fish"}
_TAKES_CODE = {*_SHELLS, "eval", "trap", "alias", "watch", "su", "script", "flock", "env", "parallel"}
_WRAPPERS = {
    *_TAKES_CODE,
    *("builtin", "busybox", "chrt", "command", "coproc", "doas", "exec", "find", "ionice", "nice", "nohup"),
    *("setsid", "stdbuf", "strace", "sudo", "taskset", "time", "timeout", "unshare", "xargs"),
}
# These builtins assign to a name that they are given, and `a[$(command)]` is a name.
_ASSIGNING = {"read", "mapfile", "readarray", "getopts", "let", "declare", "typeset", "local", "export"}
_ASSIGNING |= {"readonly", "unset"}
_NAMING_OPTION = {"printf": "v", "wait": "p", "test": "v", "[": "v"}
_INNER_SCRIPTS = 32
_WRAPPED_WORDS = 200


def command_fault(text: str, allowed: Sequence[str] | None, denied: Sequence[str]) -> str | None:
    """Why `text` may not run, if so. With `allowed` None, all that is not denied may."""
    script = parse(text)
    if denied and (fault := _denial(script, denied, iter(range(_INNER_SCRIPTS)))):
        return fault
    if allowed is None or (text.strip() in allowed and "*" not in text):
        return None
    for command in script.commands:
        if not any(_allows(pattern, command) for pattern in allowed):
            return f"`{one_line(command.source, 80)}` fits no pattern"
        if _assigns(command.words):
            return f"`{one_line(command.source, 80)}` may set or evaluate a variable"
    return next(iter(script.unclear + script.effects), None)


def _line(words: Sequence[str]) -> str:
    """The words joined by spaces, with the spaces inside a word masked."""
    return " ".join(word.replace(" ", "\x1f") for word in words)


@lru_cache(maxsize=1024)
def _words(pattern: str) -> tuple[str, ...]:
    pattern = pattern.strip()
    if pattern.endswith(":*"):
        stem = pattern.removesuffix(":*")
        pattern = stem + ("*" if stem.endswith(("/", "=", ":")) else " *")
    try:
        return tuple(shlex.split(pattern))
    except ValueError:
        return tuple(pattern.split())


def _matches(line: str, pattern: str, words: Sequence[str]) -> bool:
    glob = re.sub(r"[\[?]", r"[\g<0>]", _line(words))
    globs = [glob, glob.removesuffix(" *")]
    if pattern.endswith(":*") and len(words) > 3:
        globs.append(f"{globs[1]}:*")  # `npm run test:*` is also written for scripts such as `test:unit`.
    return any(fnmatchcase(line, each) for each in globs)


def _allows(pattern: str, command: Command) -> bool:
    words, count = _words(pattern), len(command.assignments)
    # No wildcard stands for an assignment: PATH or GIT_EXTERNAL_DIFF would choose another program.
    return words[:count] == command.assignments and _matches(_line(command.words), pattern, words[count:])


def _assigns(words: Sequence[str]) -> bool:
    if letter := _NAMING_OPTION.get(words[0]):
        options = words[1:2] if words[0] == "printf" else words[1:]
        return any(
            UNKNOWN in word or word.startswith("~") or re.match(f"-.*{letter}", word) for word in options
        )
    return words[0] in _ASSIGNING


def _denial(script: Script, denied: Sequence[str], allowance: Iterator[int]) -> str | None:
    for command in script.commands:
        shown = f"`{one_line(command.source, 80)}`"
        if _program(command.words[0]) in _WRAPPERS and len(command.words) > _WRAPPED_WORDS:
            return f"{shown} has too many words to check"
        for words in _unwrapped(command.words):
            if rule := next((pattern for pattern in denied if _denies(pattern, words)), None):
                return f"{shown} {'may fit' if UNKNOWN in _line(words) else 'fits'} the denial Bash({rule})"
            if (
                words[0] in _SHELLS
                and all(word.startswith("-") and word != "--version" for word in words[1:])
                and _follows_wrappers(command.words, words)
            ):
                return f"{shown} takes commands from its input, where they cannot be checked"
        for code in _code(command.words):
            if next(allowance, None) is None or UNKNOWN in code:
                return f"{shown} runs text that cannot be checked"
            if fault := _denial(parse(code), denied, allowance):
                return fault
    return next(iter(script.unclear), None)


def _program(word: str) -> str:
    return word.rpartition("/")[2].lower()


def _is_setting(word: str) -> bool:
    return bool(re.match(r"-|\d|\w+=", word))


def _follows_wrappers(whole: Sequence[str], words: Sequence[str]) -> bool:
    """Whether only wrappers and their settings come before `words`, the end of `whole`."""
    return all(_is_setting(word) or _program(word) in _WRAPPERS for word in whole[: -len(words)])


def _unwrapped(words: Sequence[str]) -> Iterator[list[str]]:
    """The command, and each that it may start. Wrappers' options are not known, so any word may begin one."""
    wraps = _program(words[0]) in _WRAPPERS and tuple(words[:2]) != ("command", "-v")
    for start in range(len(words) if wraps else 1):
        if UNKNOWN not in words[start] or _follows_wrappers(words, words[start:]):
            yield [_program(words[start]), *words[start + 1 :]]


def _code(words: Sequence[str]) -> Iterator[str]:
    """The arguments that a shell may run."""
    for program, *arguments in _unwrapped(words):
        if program in ("eval", "watch"):
            yield " ".join(arguments)
        if program in ("trap", "alias", "watch", "parallel"):
            yield from (word.split("=", program == "alias")[-1] for word in arguments if word[:1] != "-")
        elif program in _TAKES_CODE:
            options = [at for at, word in enumerate(arguments) if re.fullmatch("-[a-z]*[cS][a-z]*", word)]
            if options and (program != "env" or arguments[options[0]] == "-S"):
                yield next((word for word in arguments[options[0] :] if word[:1] != "-"), "")


def _denies(pattern: str, words: Sequence[str]) -> bool:
    wanted = list(_words(pattern)) or [""]
    wanted[0] = _program(wanted[0])
    # `git -C src push` is `git push`.
    starts = [1]
    for at in range(1, min(len(words), _WRAPPED_WORDS)):
        if not (words[at].startswith("-") or (at > 1 and words[at - 1].startswith("-"))):
            break
        starts.append(at + 1)
    stem = _line(wanted).partition("*")[0]
    for start in starts:
        line = _line([words[0], *words[start:]])
        known, unknown, _ = line.partition(UNKNOWN)
        open_ended = "*" in pattern and known.startswith(stem)
        if _matches(line, pattern, wanted) or (unknown and (open_ended or f"{stem} ".startswith(known))):
            return True
    return False
