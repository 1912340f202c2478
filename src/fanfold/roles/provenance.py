"""Whether a file came with a repository, or is the user's own. It all blocks."""

import os
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.store.home import project_of
from fanfold.trees.git import Git


def is_projects(path: Path, folder: Path) -> bool:
    """Whether a file or folder that the user names came with a repository, and is not of their own making.

    It did if git tracks it, or a link on the way to it.
    """
    path = folder / path
    real = Path(os.path.realpath(path))
    links = [step.parent.resolve() / step.name for step in (path, *path.parents) if step.is_symlink()]
    return any(map(_is_tracked, (real, *links)))


def is_repository(project: Path) -> bool:
    return os.path.lexists(project / ".git/HEAD") or (project / ".git").is_file()


def _is_tracked(path: Path) -> bool:
    """Asks the nearest repository, which may be a submodule. If git fails, the path counts as tracked."""
    top = project_of(path.parent)
    if not is_repository(top):
        return False
    try:
        done = Git(top).run("ls-files", "-z", "--", f":(literal,icase){path.relative_to(top)}", ok=(0, 128))
    except UsageError:
        return True
    return bool(done.stdout or done.returncode)
