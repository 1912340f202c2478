"""Analyses the text of a setup command, and infers one for a project that has nothing installed."""

import re
import shutil
from collections.abc import Collection

from fanfold.core.text import one_line

FOR_LOCK_FILE = {
    "uv.lock": "uv sync --frozen",
    "poetry.lock": "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install",
    "Pipfile.lock": "PIPENV_VENV_IN_PROJECT=1 pipenv sync --dev",
    "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
    "yarn.lock": "yarn install",
    "bun.lock": "bun install",
    "package-lock.json": "npm ci",
    "Gemfile.lock": "bundle install",
    "composer.lock": "composer install",
    "mix.lock": "mix deps.get",
}
_NODE_INSTALL = r"(?:npm|pnpm|bun)\s+(?:ci|install|i)\b|yarn(?:\s+install\b|\s+--|\s*$|\s*[;&])"
_MAKES_ENV = r"uv\s+(?:venv|sync)\b|python[\d.]*\s+-m\s*(?:venv|virtualenv)\b|virtualenv\b"
_ONLY_INSTALLS = re.compile(
    rf"""\s*(?:\w+=\S*\s+)*(?:\S*/)?(?:
        {_NODE_INSTALL} | {_MAKES_ENV}
      | (?:pip[\d.]*|python[\d.]*\s+-m\s*pip|uv\s+pip)\s+(?:-\S+\s+)*(?:install|sync)\b
      | (?:poetry|pdm|pipenv|pixi|bundle|composer|mise)\s+(?:install|sync)\b | corepack\s | mix\s+deps\.get
      | go\s+mod\s+download | cargo\s+fetch | (?:cd|export|source|\.)\s | (?:npx\s+)?playwright\s+install | $
    )[^|`(]*""",
    re.VERBOSE,
)

PYTHON_SETUP = "python3 -m venv .venv && .venv/bin/pip install -e . pytest"
_ACTIVATES = re.compile(r"(?:^|[\s;&|(])(?:\.|source)\s+[\"']?(?![/~]|\$\{?HOME)\S*bin/activate\b")
_MAKES_VENV = re.compile(r"\buv\s+(?:venv|sync)\b|\b(?:venv|virtualenv)\s[^;&|]*\.venv\b")
_START = r"(?:^|[;&|(\n]|\b(?:then|else|do)\s)\s*(?:(?:\w+=\S*|sudo|env|exec|time)\s+)*"
_OUTSIDE = r"(?:(?:/|~|\$\{?(?:HOME|VIRTUAL_ENV|CONDA_PREFIX)\b)\S*/)?"
_INSTALLS = re.compile(
    rf"""{_START}(?P<command>{_OUTSIDE}(?:
        (?:pip[\d.]*|python[\d.]*\s+-m\s*pip|(?P<uv>uv)\s+pip)\s(?:[^;&|\n]*\s)?install\s(?:[^;&|\n]*\s)?
            (?:-[qUv]*e|--editable|(?<!-[rc]\s)["']?\.(?=$|[\s/\["';&|)]))
      | python[\d.]*\s+setup\.py\s+(?:develop|install) | flit\s+install
      | (?:npm|yarn|pnpm|bun)\s+link(?=\s*(?:$|[;&|\n)]))
    )[^;&|\n]*)""",
    re.VERBOSE,
)
_ELSEWHERE = re.compile(r"\s(?:--(?:target|prefix|root)|-t)[\s=]|\s(?:--python|-p)[\s=](?![/~])\S*venv")


def only_installs(setup: str) -> bool:
    """Whether `setup` only installs dependencies. A non-editable `pip install .` is a build."""
    copies = re.search(r"""pip[\d.]*\s[^;&]*(?<!\s-[erc])(?<!--editable)\s["']?\.(?![\w.])""", setup)
    return not copies and all(_ONLY_INSTALLS.fullmatch(part) for part in re.split(r"&&|[;\n]", setup))


def makes(setup: str) -> set[str]:
    """The kinds of install that `setup` creates from scratch, so that borrowing them would gain nothing."""
    kinds = {"node": _NODE_INSTALL, "python": _MAKES_ENV}
    return {kind for kind, pattern in kinds.items() if re.search(rf"\b(?:{pattern})", setup)}


def infer(names: Collection[str], installed: Collection[str]) -> str | None:
    """A setup for the lock files among `names` whose installer is on PATH and kind is not `installed`."""
    steps: dict[str, str] = {}
    for lock, command in FOR_LOCK_FILE.items():
        program = next(word for word in command.split() if "=" not in word)
        kind = "python" if program in ("uv", "poetry", "pipenv") else next(iter(makes(command)), program)
        if lock in names and kind not in installed and shutil.which(program):
            steps.setdefault(kind, command)
    return " && ".join(steps.values()) or None


def repoints(setup: str) -> str | None:
    """Why `setup` is refused, if it installs the tree into the user's own environment."""
    for found in _INSTALLS.finditer(setup):
        command, before = found["command"].strip(), setup[: found.start("command")]
        uv_finds_venv = found["uv"] and _MAKES_VENV.search(before) and "--system" not in command
        if command.split()[-1] == "link":
            fix = "Leave that step out."
        elif uv_finds_venv or _ACTIVATES.search(before) or _ELSEWHERE.search(command):
            continue
        else:
            fix = f'Give each tree its own: --setup "{PYTHON_SETUP}".'
        return (
            f"The setup's `{one_line(command)}` would point your own environment at one of fanfold's trees,"
            f" and every tree would run that one's code. {fix}"
        )
    return None
