"""The variables that make commands use a tree's code and installs, and not the checkout's. It all blocks."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.trees.git import listed, shown
from fanfold.trees.mirror import relocated
from fanfold.workspace.project import Mode, Project
from fanfold.workspace.python import EXTRA_PACKAGES
from fanfold.workspace.setup_command import PYTHON_SETUP

_NOT_MOVED = re.compile(r"(?:FANFOLD|GIT|XDG)_\w+|HOME|(?:OLD)?PWD|TMPDIR|_")


def for_tree(
    project: Project, tree: Path, mode: Mode, overlaid: Collection[str], temp: Path
) -> dict[str, str | None]:
    checkout, has_setup = project.root, bool(project.setup or project.choices.setup)
    root = checkout if mode.mounts else tree
    env: dict[str, str | None] = {}
    if not (mode.mounts or Path.home().is_relative_to(checkout)):
        moved = {name: relocated(value, str(checkout), str(tree)) for name, value in os.environ.items()}
        env |= {
            name: new
            for name, new in moved.items()
            if new != os.environ[name] and not _NOT_MOVED.fullmatch(name)
        }
    outside = [each for each in project.environments if not each.prefix.is_relative_to(checkout)]
    if has_setup and not (mode.overlays and outside):  # The setup must not install into the user's own.
        env["VIRTUAL_ENV"] = None
        if os.environ.get("CONDA_DEFAULT_ENV") != "base":  # Poetry and uv install into any other.
            env["CONDA_PREFIX"] = None
        if Path(os.environ.get("UV_PROJECT_ENVIRONMENT", "")).is_absolute():
            env["UV_PROJECT_ENVIRONMENT"] = None

    def has(path: Path, mark: str) -> bool:
        return ((checkout if str(path) in overlaid else tree) / path / mark).exists()

    start = Path(project.repo.prefix)
    folders = [start, *start.parents]
    first = [root / path / ".bin" for folder in folders if has(path := folder / "node_modules", ".bin")]
    venvs = [
        path for folder in folders for name in (".venv", "venv") if has(path := folder / name, "pyvenv.cfg")
    ]
    active = Path(os.path.realpath(os.environ.get("VIRTUAL_ENV") or "/"))
    if is_own := checkout in active.parents and has(active.relative_to(checkout), "pyvenv.cfg"):
        venvs.insert(len(venvs) if has_setup else 0, active.relative_to(checkout))
    if venvs and (has_setup or is_own or not _is_another_active()):
        env |= {"VIRTUAL_ENV": str(root / venvs[0]), "PYTHONHOME": None}
        first.insert(0, root / venvs[0] / "bin")
    if first:
        env["PATH"] = os.pathsep.join(
            [*map(str, first), env.get("PATH") or os.environ.get("PATH", os.defpath)]
        )
    paths = [root / path.relative_to(checkout) for each in project.environments for path in each.redirected]
    if outside and not mode.guest:
        paths = [temp / EXTRA_PACKAGES, *([] if mode.mounts else _import_paths(project, tree)), *paths]
    if paths:
        inherited = env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
        env["PYTHONPATH"] = os.pathsep.join([*map(str, paths), *filter(None, [inherited])])
    return env


def _is_another_active() -> bool:
    return bool(os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base")


def _import_paths(project: Project, tree: Path) -> Iterator[Path]:
    """An environment outside the checkout is not copied, so these go before its editable installs."""
    for environment in project.environments:
        for path in environment.import_paths if not environment.prefix.is_relative_to(project.root) else ():
            if path.is_relative_to(project.root):
                yield tree / path.relative_to(project.root)


def refuse_imports_of_checkout(project: Project) -> None:
    """Raise if Python would import the checkout's code. Without a sandbox, a check could pass on that."""
    root = project.root
    for environment in project.environments[:1]:
        paths = [path for path, movable in environment.import_paths.items() if not movable]
        paths += [each.source for each in environment.packages if each.editable and each.in_environment]
        names = [os.path.relpath(path, root) for path in paths if path.is_relative_to(root)]
        if names and not environment.prefix.is_relative_to(root):
            raise UsageError(
                "imports_checkout",
                f"The Python in {shown(environment.prefix)} imports {listed(names)} from your checkout, so "
                "with no sandbox a check would test your code and not an agent's. Use --isolation sandbox, "
                f'or give each tree an environment: --setup "{PYTHON_SETUP}"',
            )
