"""Finding a workflow by its path or its name."""

from pathlib import Path

from platformdirs import user_config_path

from fanfold.flows.config import project_folders
from fanfold.roles.provenance import is_projects

BUILT_IN = Path(__file__).parent / "builtin"


def named(folder: Path) -> dict[str, Path]:
    """The project's workflows hide the user's, and those hide the built-in ones."""
    paths = [*_scripts(BUILT_IN), *_scripts(user_config_path("fanfold") / "workflows")]
    return {_name(path.stem): path for path in (*paths, *project_workflows(folder))}


def project_workflows(folder: Path) -> list[Path]:
    """The nearest folder's come last."""
    places = reversed(project_folders(folder.resolve()))
    return [path for place in places for path in _scripts(place / ".fanfold/workflows")]


def _scripts(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!_]*.py") if path.is_file())


def locate(file: str, folder: Path) -> Path | None:
    """The workflow that `file` means, if it means one."""
    path = folder / file
    if path.suffix.lower() == ".py" and path.is_file():
        return path
    return None if path.is_file() else named(folder).get(_name(file.removesuffix(".py")))


def needs_trust(script: Path, file: str, folder: Path, *, by_project: bool) -> bool:
    """Whether the project supplies `script`, which `file` meant. A path that the user types is theirs."""
    if script != folder / file:
        return script in project_workflows(folder)
    return by_project and (script in project_workflows(folder) or is_projects(script, folder))


def _name(text: str) -> str:
    return text.lower().replace("_", "-")
