"""Running the checkout's `pre-commit` and `commit-msg` hooks on a change, confined as a check is."""

import asyncio
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from fanfold.core.cancellation import in_thread
from fanfold.core.text import one_line
from fanfold.executor.commands import CommandResult
from fanfold.executor.tree_lease import TreeChecker
from fanfold.trees.repository import Repository

PRE_COMMIT, COMMIT_MSG = HOOKS = ("pre-commit", "commit-msg")

_FOLDER = ".fanfold-hooks"
_MOST_FILES, _LARGEST = 200, 20 * 2**20
_CANNOT_RUN = (126, 127)
_MESSAGES_TRIED = 5
# The hooks and the message come in a commit on top of the change, and the outcome leaves in the files.
_SCRIPT = """\
cd "$(git rev-parse --show-toplevel)" && top=$PWD kept=.git/fanfold-hooks && mv {folder} $kept &&
git reset -q --soft HEAD~2 && git rm -rq --cached {folder} &&
mkdir -p "$(dirname {place})" && mv $kept/files {place} && cp $kept/message .git/COMMIT_EDITMSG || exit
trap 'cd "$top"; cp .git/COMMIT_EDITMSG $kept/message
git diff --cached --name-only --no-renames -z >$kept/staged; mv $kept {folder}; rm -rf {place}' EXIT
export GIT_EDITOR=: GIT_INDEX_FILE=.git/index
hook() {{ echo "$1" >$kept/last; git -c core.hooksPath={place} hook run "$@" </dev/null; }}
for name in {names}; do
    if [ $name = commit-msg ]; then hook $name -- .git/COMMIT_EDITMSG || exit; continue; fi
    before=$(git write-tree); hook $name; code=$?; git add -u
    if [ "$before" != "$(git write-tree)" ]; then hook $name; code=$?; git add -u; fi
    [ $code = 0 ] || exit $code
done
"""


@dataclass(frozen=True, slots=True)
class Hooked:
    tree: str
    """The change, with the hooks' edits."""
    message: str
    failed: CommandResult | None = None
    """Its `command` is the hook's name."""


class CommitHooks:
    def __init__(self, repo: Repository, base: Callable[[], str], notify: Callable[[str], None]) -> None:
        self._repo, self._base, self._notify = repo, base, notify
        self._names: list[str] | None = None
        self._works: set[str] = set()
        self._skipped: set[str] = set()
        self._files: list[str] = []
        self._place = ""
        self._lock = asyncio.Lock()

    async def active(self) -> list[str]:
        """Those that the checkout has, and that are not skipped."""
        async with self._lock:
            if self._names is None:
                self._names = await in_thread(self._find)
        return [name for name in self._names if name not in self._skipped]

    async def run(
        self, checker: TreeChecker, commit: str, message: str, only: Sequence[str] = HOOKS
    ) -> Hooked:
        """A hook that fails is tried on the base. If it fails there too, it is named and skipped."""
        while names := [name for name in await self.active() if name in only]:
            hooked = await self._run(checker, commit, message, names)
            self._works.update(names[: names.index(hooked.failed.command)] if hooked.failed else names)
            if not (hooked.failed and await self._is_skipped(checker, hooked.failed)):
                return hooked
        return Hooked(await checker.tree_of(commit), message)

    def _find(self) -> list[str]:
        """Also stores the hooks' folder, which is put beside its own place so that relative paths hold."""
        repo, given = self._repo, self._repo.users_setting("core.hookspath")
        folder = repo.root / os.path.expanduser(given) if given else repo.common_dir / "hooks"  # noqa: PTH111
        if not (names := [name for name in HOOKS if os.access(folder / name, os.X_OK)]):
            return []
        folder = Path(os.path.normpath(folder))
        inside = folder.is_relative_to(repo.root) and folder != repo.root
        self._place = f"{folder.relative_to(repo.root) if inside else '.git/hooks'}.fanfold"
        others = (path for path in folder.rglob("*") if path.suffix != ".sample")
        for path in dict.fromkeys([*(folder / name for name in names), *islice(others, _MOST_FILES)]):
            if path.is_symlink() and inside and not path.readlink().is_absolute():
                mode, data = "120000", os.fsencode(path.readlink())
            elif path.is_file() and path.stat().st_size <= _LARGEST:
                mode, data = "100755" if os.access(path, os.X_OK) else "100644", path.read_bytes()
            else:
                continue
            self._files.append(f"{mode} {repo.write_blob(data)}\t{_FOLDER}/files/{path.relative_to(folder)}")
        return names

    async def _run(self, checker: TreeChecker, commit: str, message: str, names: Sequence[str]) -> Hooked:
        script = _SCRIPT.format(folder=_FOLDER, place=shlex.quote(self._place), names=" ".join(names))
        given = await in_thread(self._with_hooks, commit, message, names[0])
        ran, edited = await checker.edit(given, script, set_up=True)
        return await in_thread(self._outcome, commit, edited, ran)

    def _with_hooks(self, commit: str, message: str, first: str) -> str:
        repo, texts = self._repo, {"message": message, "last": first, "staged": ""}
        blobs = {name: repo.write_blob(text.encode(errors="replace")) for name, text in texts.items()}
        rows = [*self._files, *(f"100644 {blob}\t{_FOLDER}/{name}" for name, blob in blobs.items())]
        return repo.commit(repo.write_tree(rows, commit), [commit], "Hooks")

    def _outcome(self, commit: str, edited: str, ran: CommandResult) -> Hooked:
        """A new file counts as an edit only if a hook has staged it."""
        repo, names = self._repo, [f"{edited}:{_FOLDER}/{name}" for name in ("message", "last", "staged")]
        found = repo.read(names)
        message, last, staged = (found.get(name, b"") for name in names)
        paths = set(os.fsdecode(staged).split("\0"))
        rows = [
            f"{item.new_mode} {item.new or item.old}\t{item.path}"
            for item in repo.differences(commit, edited)
            if item.old or item.path in paths
        ]
        name = COMMIT_MSG if last.strip() == COMMIT_MSG.encode() else PRE_COMMIT
        failed = replace(ran, command=name) if ran.exit_code else None
        tree = repo.write_tree(rows, commit) if rows else repo.tree_of(commit)
        return Hooked(tree, message.decode(errors="replace"), failed)

    async def _is_skipped(self, checker: TreeChecker, failed: CommandResult) -> bool:
        async with self._lock:
            name = failed.command
            if name in self._skipped or (name in self._works and failed.exit_code not in _CANNOT_RUN):
                return name in self._skipped
            if not (there := await self._failure_on_base(checker, failed)):
                self._works.add(name)
                return False
            self._skipped.add(name)
            why = one_line(there.describe(200).partition("\n")[0])
            self._notify(f"Your {name} hook fails on the base too, so it is skipped ({why}).")
            return True

    async def _failure_on_base(self, checker: TreeChecker, failed: CommandResult) -> CommandResult | None:
        """A hook may need staged files, or run its program only on them, so the base is also tried as new."""
        repo, base, lacks_program = self._repo, self._base(), failed.exit_code in _CANNOT_RUN

        def trials() -> list[tuple[str, str]]:
            parents = [base, repo.commit(repo.git.text("mktree"), [], "Empty")]
            same, new = (repo.commit(repo.tree_of(base), [parent], "Base") for parent in parents)
            if failed.command == PRE_COMMIT:
                return [(new, "Base")] if lacks_program else [(same, "Base"), (new, "Base")]
            messages = repo.git.fields(
                "log", "-z", "--format=%B", "--no-merges", f"-{_MESSAGES_TRIED}", base, "--"
            )
            return [(same, message) for message in (*messages, "chore: update files\n")]

        for commit, message in await in_thread(trials):
            there = (await self._run(checker, commit, message, [failed.command])).failed
            if not there or (lacks_program and there.exit_code not in _CANNOT_RUN):
                return None
        return there
