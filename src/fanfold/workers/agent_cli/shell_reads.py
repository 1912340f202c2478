"""Recognising shell commands that amount to Read, Glob or Grep, for CLIs that lack those tools."""

import re
import shlex
from pathlib import Path

from fanfold.core.path_view import seen_folder
from fanfold.core.protocols import Assignment
from fanfold.core.values import Json

Calls = list[tuple[str, Json]]

PLAIN_READ_EXAMPLES = (
    "cat FILE, sed -n '1,80p' FILE, head, tail, ls FOLDER, rg --files and rg -n 'PATTERN' PATH"
)

# Words that no shell expands: plain characters, single quotes, and double quotes without expansions.
_WORD = r"""(?>[\w@%+:,./-]|(?<=\S)=|'[^'\0]*'|"[^"$`\\!\0]*")++"""
_SIMPLE = re.compile(rf"{_WORD}(?> +{_WORD})*+")
_NUMBER = r"\+?\d+"
_SEARCH = {"-g": ".+", "--glob": ".+", "-t": r"\w+", **dict.fromkeys(("-A", "-B", "-C", "-m"), _NUMBER)}
# For each program: the options that stand alone, and those that take a value.
_OPTIONS = {
    "cat": ("-n", {}),
    "nl": ("-ba", {}),
    "head": (r"-n?\d+", {"-n": _NUMBER}),
    "tail": (r"-n?\d+", {"-n": _NUMBER}),
    "sed": ("-n", {}),
    "ls": ("-[1aAlhF]+", {}),
    "grep": ("-[cEFHilnrw]+", dict.fromkeys(("-A", "-B", "-C", "-m"), _NUMBER)),
    "rg": ("-[cFHilnSw]+|--(files|hidden|line-number|no-heading|ignore-case|fixed-strings)", _SEARCH),
}


def command_calls(command: str, cwd: Path, assignment: Assignment) -> Calls:
    """The native calls to check for a command that starts in `cwd`."""
    rights = assignment.role.rights
    if rights.frees("Bash"):
        return [("Bash", {"command": command})]
    reads = plain_reads(command, cwd)
    if reads and all(rights.offers(tool) for tool, _ in reads):
        return reads
    if cwd != seen_folder(assignment.place):  # The guard resolves relative paths from the agent's folder.
        command = f"cd {shlex.quote(str(cwd))} && {command}"
    return [("Bash", {"command": command})]


def plain_reads(command: str, cwd: Path) -> Calls | None:
    """The native calls that `command` amounts to in `cwd`, or None if it could do anything else."""
    if not _SIMPLE.fullmatch(command := command.strip(" \n")):
        return None
    program, *words = shlex.split(command)
    if program not in _OPTIONS:
        return None
    alone, valued = _OPTIONS[program]
    flags, operands, rest = [], [], iter(words)
    for word in rest:
        if word in valued:
            if not re.fullmatch(valued[word], next(rest, "")):
                return None
        elif not word.startswith("-"):
            operands.append(word)
        elif re.fullmatch(alone, word):
            flags.append(word)
        else:
            return None

    def paths(names: list[str]) -> list[str]:
        return [str(cwd / name) for name in names]

    if program == "ls" or "--files" in flags:
        pattern = "*" if program == "ls" else "**/*"
        return [("Glob", {"pattern": pattern, "path": path}) for path in paths(operands or ["."])]
    if not operands:
        return None
    if program in ("grep", "rg"):
        return [("Grep", {"pattern": operands[0], "path": path}) for path in paths(operands[1:] or ["."])]
    if program == "sed" and not re.fullmatch(r"\d+(,(\d+|\$))?p", operands.pop(0)):
        return None
    return [("Read", {"file_path": path}) for path in paths(operands)] or None
