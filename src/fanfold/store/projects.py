"""Matching runs and shared state to a project. Every function blocks.

A run that names no checkout, such as one from an earlier release, is matched by its refs in the repository.
"""

import json
import os
import secrets
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.store import checkouts
from fanfold.store.checkouts import Checkout, Owner, path_key, shared_folder
from fanfold.store.home import git_folder, home, make_private


@dataclass(frozen=True, slots=True)
class Location:
    project: Path
    """Where the run's checkout was last seen."""
    shared: Path
    replaced: bool = False
    """Whether something else is at that path now."""


def location(owner: Owner | None, recorded: str) -> Location:
    """`recorded` is the project that the run's summary or journal gives."""
    if owner and (checkout := checkouts.load(owner.key)):
        project = Path(checkout.path)
        return Location(
            project, shared_folder(owner.key), os.path.lexists(project) and not checkout.still_at_path
        )
    left = bool(owner and not owner.key and os.path.lexists(recorded))
    return Location(Path(recorded), shared_folder(_unclaimed_key(recorded)), left)


def locate(project: Path) -> Location:
    """As `location`, for the project itself. It writes nothing to a repository that has no runs."""
    checkout = follow(project)
    if not checkout and _was_left(project):
        return Location(project, shared_folder(path_key(f"{project}/")))
    return Location(project, shared_folder(checkout.key if checkout else _unclaimed_key(str(project))))


def _was_left(project: Path) -> bool:
    """Whether the state under this path's key is that of a checkout which has yet to be found."""
    return any(Owner.of(run) == Owner("", str(project)) for run in (home() / "runs").glob("*"))


def project_state(project: Path) -> Path:
    """What a project's runs share, such as its pool of trees. It stays put when the project moves."""
    checkout = follow(project, register=True)
    return shared_folder(checkout.key if checkout else _unclaimed_key(str(project)))


def claim(run: Path, project: Path) -> None:
    """Tie a new run to its checkout."""
    if not Owner.of(run) and (checkout := follow(project, register=True)):
        with checkouts.registry_lock():
            Owner(checkout.key, str(project)).write(run)


def follow(project: Path, *, register: bool = False) -> Checkout | None:
    """Find the checkout at `project`, and if it has moved, reassign its runs to the new path."""
    if not git_folder(project) or not (register or (home() / "runs").is_dir()):
        return None
    try:
        return _identify(project, register=register)
    except OSError:  # Runs must still be listed and cleaned on a full disk.
        return checkouts.find(project)


def _identify(project: Path, *, register: bool) -> Checkout | None:
    with checkouts.registry_lock():
        before = checkouts.find(project)
        checkout = checkouts.update(before, project) if before else None
        if before and before.path != str(project) and before.still_at_path:
            # A copy had been mistaken for this checkout. The copy keeps the runs that it started.
            _adopt(Path(before.path), None, register=False)
        return checkout if checkout and register else _adopt(project, checkout, register=register)


def _adopt(project: Path, checkout: Checkout | None, *, register: bool) -> Checkout | None:
    """Record the checkout as the owner of the runs that belong to it and do not yet say so."""
    own, foreign = _match(project, _unowned(project, checkout))
    for run, owner in foreign.items():
        owner.write(run)
    if not checkout and (own or register):
        checkout = checkouts.register(project, _new_key(project, own, shared_path=bool(foreign)))
    if checkout:
        for key in {owner.key for owner in own.values()} - {checkout.key}:
            _take_trees(key, checkout.key)
        for run, owner in own.items():
            Owner(checkout.key, owner.root, owner.guessed).write(run)
    return checkout


def _unclaimed_key(project: str) -> str:
    """The key of an unregistered folder. The path's own key may belong to an earlier checkout."""
    key = path_key(project)
    return path_key(f"{project}/") if checkouts.load(key) else key


def _new_key(project: Path, own: dict[Path, Owner], *, shared_path: bool) -> str:
    """Reuses the key of the project's existing state, if any, so its trees and gateway store stay put."""
    owners = sorted(own.values(), key=lambda owner: owner.root != str(project))
    for key in (owner.key for owner in owners if not (owner.guessed and shared_path)):
        if not ((taken := checkouts.load(key)) and taken.still_at_path):
            return key
    key = path_key(project)
    return secrets.token_hex(6) if checkouts.load(key) or _was_left(project) else key


def _take_trees(key: str, new_key: str) -> None:
    """Move over the trees from another of the checkout's earlier paths. They may hold a killed run's work."""
    if not checkouts.load(key):
        for begun in shared_folder(key).glob("trees/*/begun.json"):
            with suppress(OSError):
                begun.parent.rename(make_private(shared_folder(new_key) / "trees") / begun.parent.name)


def _unowned(project: Path, checkout: Checkout | None) -> dict[Path, tuple[Owner | None, str]]:
    """The runs that `project` might take, each with the path that its checkout last had."""
    found: dict[Path, tuple[Owner | None, str]] = {}
    known: dict[str, Checkout | None] = {}
    for run in (home() / "runs").glob("*"):
        if not (owner := Owner.of(run)):
            with suppress(OSError, ValueError, LookupError, TypeError):
                found[run] = None, os.fspath(json.loads((run / "summary.json").read_bytes())["project"])
            continue
        if owner.key not in known:
            known[owner.key] = checkouts.load(owner.key)
        if not (record := known[owner.key]) or owner.guessed:
            found[run] = owner, owner.root
        elif record != checkout and str(project) in (record.path, owner.root):
            # The token may have been deleted, or the record may be of a copy mistaken for the original.
            found[run] = owner, record.path
    return found


def _match(
    project: Path, runs: dict[Path, tuple[Owner | None, str]]
) -> tuple[dict[Path, Owner], dict[Path, Owner]]:
    """Split `runs` into this checkout's, with their former keys, and those of another that had this path."""
    own: dict[Path, Owner] = {}
    foreign: dict[Path, Owner] = {}
    if not runs or (with_refs := _runs_with_refs(project)) is None:
        return own, foreign
    here = str(project)
    refs_at_old_path: dict[str, set[str]] = {}
    for path in {path for run, (_, path) in runs.items() if run.name in with_refs}:
        if os.path.realpath(path) == here:  # Perhaps by a link that was left at the old path.
            refs_at_old_path[path] = set()
        elif _same_kind(project, path):
            refs_at_old_path[path] = _runs_with_refs(Path(path)) or set()
    for run, (owner, path) in runs.items():
        if run.name in with_refs and run.name not in refs_at_old_path.get(path, with_refs):
            key = owner.key if owner and owner.key and not owner.guessed else path_key(path)
            own[run] = Owner(key, owner.root if owner else path)
    left = {owner.root for owner in own.values() if not os.path.lexists(owner.root)}
    for run, (owner, path) in runs.items():
        if not owner and run not in own and (path == here or path in left):
            if _needs_no_refs(project, run):
                own[run] = Owner(path_key(path), path, guessed=True)
            elif path == here:
                foreign[run] = Owner("", path)
    return own, foreign


def _same_kind(project: Path, former: str) -> bool:
    """Whether the checkout that was at `former` can be this one. Linked worktrees share their refs."""
    if not (folder := git_folder(project)):
        return False
    if (folder / "commondir").exists():  # Git names a worktree's folder after its first path.
        return folder.name == Path(former).name and not _was_main(former)
    for link in folder.glob("worktrees/*/gitdir"):
        linked = Path(os.fsdecode(link.read_bytes()).strip()).parent
        if str(linked) == former or (link.parent.name == Path(former).name and not _was_main(former)):
            return False
    return _was_main(former) is not False


def _was_main(former: str) -> bool | None:
    """Whether `former` was no linked worktree, going by where its trees borrow objects. None if unknown."""
    for file in shared_folder(path_key(former)).glob("trees/*/tree/.git/objects/info/alternates"):
        if file.is_file():
            with file.open("rb") as opened:
                objects = Path(os.path.realpath(os.fsdecode(opened.readline(4096)).strip()))
            return objects.is_relative_to(os.path.realpath(former)) or "modules" in objects.parts
    return None


def _needs_no_refs(project: Path, run: Path) -> bool:
    """Whether the run can be this checkout's without refs: it had no repository, or `clean` removed them."""
    from fanfold.store.journal import read_state

    try:
        state = read_state(run / "journal.db")
    except UsageError:
        return True
    if not state.opened.base:
        return True
    if state.status != "done" and not state.is_gateways:
        return False
    if state.applied:
        return _git(project, "cat-file", "-e", "--end-of-options", state.opened.base) is not None
    return (
        _git(project, "merge-base", "--is-ancestor", "--end-of-options", str(state.tip), "HEAD") is not None
    )


def _runs_with_refs(project: Path) -> set[str] | None:
    refs = (
        _git(project, "for-each-ref", "--format=%(refname)", "refs/fanfold") if git_folder(project) else None
    )
    return None if refs is None else {ref.split("/")[2] for ref in refs.split() if ref.count("/") > 2}


def _git(project: Path, *args: str) -> str | None:
    """The output, or None if git fails."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith("GIT_") or "CONFIG_" in name
    }
    try:
        done = subprocess.run(["git", "-C", project, *args], env=env, input=b"", capture_output=True)
    except (OSError, ValueError):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)
