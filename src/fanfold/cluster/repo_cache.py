"""A node's repository caches, one for each exchange. They hold git objects, and no checked-out files."""

import hashlib
import logging
import threading

from fanfold.cluster.messages import RunInfo
from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.executor.tree_lease import project_pool
from fanfold.store.home import home, make_private
from fanfold.trees.exchange import Exchange
from fanfold.trees.git import Git
from fanfold.trees.repository import Repository

_KEY = "fanfold.exchange"
_making = threading.Lock()
_log = logging.getLogger(__name__)


def cache_for(run: RunInfo) -> Repository:
    """Blocks."""
    digest = hashlib.sha256(ascii([run.exchange, run.object_format]).encode()).hexdigest()[:12]
    git = Git(folder := make_private(home() / "node" / digest))
    with _making:
        if not (folder / ".git/config").exists() or not git.text("config", _KEY, ok=(0, 1)):
            git.run("init", "--quiet", f"--object-format={run.object_format}")
            git.run("config", _KEY, run.exchange)
    return Repository(folder, run.prefix)


def find_leftovers() -> list[tuple[Repository, dict[str, str]]]:
    """The work of attempts that were under way when this node last died. Blocks."""
    found = []
    for folder in (home() / "node").glob("*/.git"):
        project_pool(repo := Repository(folder.parent, "")).rescue()
        found.append((repo, repo.refs("refs/fanfold/")))
    return found


async def push_leftovers(leftovers: list[tuple[Repository, dict[str, str]]]) -> None:
    for repo, refs in leftovers:
        for ref, commit in refs.items():
            _, _, run, name = ref.split("/", 3)
            try:
                # Renamed, so that a resume does not take it for a result.
                await Exchange(repo, repo.config[_KEY], run).push({f"{name}-rescued": commit})
                await in_thread(repo.pin, {ref: None})
            except FanfoldError as error:
                _log.warning("Work stays on %s in %s. %s", ref, repo.root, error)
                break
