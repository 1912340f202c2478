"""On a red base, keeps a tolerated failure from hiding the rest of a check, or tells that it has.

probes/steps.sh does the running. This sets it up for one check, and reads what it has recorded. It blocks.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from fanfold.core.results import Result, Results
from fanfold.core.text import one_line
from fanfold.results.recorded import add_apart
from fanfold.results.report_files import contents
from fanfold.results.scripts import Scripts, tools_named

_ADDED = {
    "MAVEN_OPTS": ("-Dmaven.test.failure.ignore=true", " "),
    "GRADLE_OPTS": ("-Dorg.gradle.continue=true", " "),
    "TOX_OVERRIDE": ("testenv.ignore_errors=true;env_run_base.ignore_errors=true", ";"),
}
_RULE = re.compile(
    r"^([^\s:=#][^:=#\n]*)::?(?!=)(.*)\n((?:(?:\t(?:.*\\\n)*.*|#.*|if.*|else.*|endif.*)?\n)*)", re.M
)
_ODD_SHELL = re.compile(
    r"^\.(?:POSIX|ONESHELL)\b|^\.SHELLFLAGS\s*\+=|^(?:export )?SHELL\s*:?=(?!.*sh\b)", re.M
)
_MAKE_FAILED = re.compile(r"^g?make(?:\[\d+\])?: \*\*\* \[(?:.*: )?(.+?)\] ", re.M)
_LEFT_OUT = re.compile(
    r"^g?make(?:\[\d+\])?: Target .* not remade|^\[INFO\] .* SKIPPED$|ERR_PNPM_RECURSIVE_RUN_FIRST_FAIL", re.M
)
_STOPS_AT_FAILURE = re.compile(r"&&|\bset\s+-\w*e|\berrexit\b|\|\|\s*exit\b|^#!.* -\w*e")
_RUNS_SEVERAL = re.compile(r"\b(?:run-[sp]|npm-run-all|turbo|lerna)\b(?!.*(?:--continue|--no-bail|\s-c\b))")


class KeepGoing:
    """`folder` holds the probes, and the check sees it at `seen`."""

    def __init__(self, scripts: Scripts, folder: Path, seen: Path) -> None:
        self._scripts, self._folder, self._seen = scripts, folder, seen
        self.added = _ADDED
        """Variables to extend, each with its separator."""
        self._recipes: dict[str, str] = {}
        for targets, _, recipe in _RULE.findall(makefiles := scripts.named("akefile") + "\n"):
            for target in targets.split():
                self._recipes[target] = self._recipes.get(target, "") + recipe
        (folder / "keep-going").touch()
        start = f'fanfold_folder={shlex.quote(str(seen))}; . "$fanfold_folder/steps.sh"; '
        self.script = (
            f"{start}fanfold_owner= fanfold_rest={shlex.quote(scripts.command.strip())}; "
            'fanfold_steps; exit "$fanfold_first"'
        )

        # A failure is kept from make or npm only where nothing might have ignored it.
        is_heeded = not re.search(r"(?:\bmake|MAKE[)}]|\bnpm|\byarn)\b.*\|\||^\.IGNORE", scripts.text, re.M)
        told = [name for name, recipe in self._recipes.items() if re.search(r"^\t[\s@+]*-", recipe, re.M)]
        (folder / "told-targets").write_text("\n".join(told if is_heeded else ["*"]), errors="replace")
        names = set(re.findall(r'"([\w:-]+)"\s*:', scripts.named("package.json"))) if is_heeded else set()
        followed = (n for n in names if f"post{n}" in names or (n.startswith("pre") and n[3:] in names))
        (folder / "followed-scripts").write_text("\n".join(followed))

        (folder / "recipe").write_text(f'{start}fanfold_recipe "$@"\n')
        shell = "" if _ODD_SHELL.search(makefiles) or " " in str(seen) else f".SHELLFLAGS = {seen}/recipe :$@"
        (folder / "steps.mk").write_text(f"MAKEFILE_LIST :=\nMAKEFLAGS += -k\n{shell}\n")
        if "script-shell" not in scripts.named(".npmrc") and "npm_config_script_shell" not in os.environ:
            (folder / "script").write_text(f'#!/bin/sh\n{start}fanfold_script "$2"\n')
            (folder / "script").chmod(0o755)

    def steps(self, output: str, plain: Callable[[str], str]) -> Results:
        """Incomplete if a failure may have kept something from running. `plain` takes out the tree's path."""
        fields = contents(self._folder / "steps").decode(errors="replace").split("\0")
        found: dict[str, Result] = {}
        complete = not any(self._left_out(output))
        for code, owner, step, stopped in zip(*[iter(fields)] * 4, strict=False):
            name, has_failed = _name(owner, plain(step)), code != "0"
            message = f"exited {code}" if has_failed else ""
            add_apart(found, Result(name, "failed" if has_failed else "passed", "step", message=message))
            if stopped or (has_failed and self._may_have_stopped(step)):
                complete = False
        return Results(found, complete)

    def _left_out(self, output: str) -> Iterator[bool]:
        yield bool(_LEFT_OUT.search(output))
        yield "error: test failed, to rerun" in output and not re.search(
            r"error: \d+ targets? failed", output
        )
        for target in _MAKE_FAILED.findall(output):
            lines = [line for line in self._recipes.get(target, "").replace("\\\n", "").splitlines() if line]
            yield not lines or tools_named("\n".join(lines[:-1])) > 0 or _is_several(lines[-1])

    def _may_have_stopped(self, step: str) -> bool:
        if _is_several(step) or _RUNS_SEVERAL.search(step):
            return True
        if re.match(r"\s*just\b", step):
            return tools_named(self._scripts.named("justfile")) > 1
        return any(map(_is_several, self._scripts.run_by(step)))


def _is_several(script: str) -> bool:
    return bool(_STOPS_AT_FAILURE.search(script)) and tools_named(script) > 1


def _name(owner: str, step: str) -> str:
    """A recipe's line may hold a list of files, which differs between trees."""
    words = step.replace("\\\n", " ").split()
    if owner.startswith("make "):
        words = words[: next((at for at, word in enumerate(words) if at and re.search("[./]", word)), 6)][:6]
    return one_line(f"{owner}: {' '.join(words)}" if owner else " ".join(words))
