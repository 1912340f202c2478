"""A run's folder, its lock, and finding runs."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from fanfold.core.errors import UsageError
from fanfold.core.values import Json, Reason, RunStatus
from fanfold.store import projects
from fanfold.store.checkouts import Owner
from fanfold.store.home import home, make_private, project_of, replace_file
from fanfold.store.random_names import random_name

if TYPE_CHECKING:
    from fanfold.core.state import RunState

Liveness = Literal["live", "ended", "died"]

_PROBE_SECONDS = 0.1  # Far longer than a reader holds the lock to see whether the run is live.
_RELEASE_SECONDS = 5
_SUMMARY: dict[str, Any] = {
    "project": str,
    "opened_at": float | int,
    "status": str,
    "needs": str | None,
    "tasks": int,
    "ok": int,
    "branch": str | None,
}
_USAGE: dict[str, Any] = {
    "input_tokens": int,
    "output_tokens": int,
    "cost_usd": float | int | None,
    "estimated": bool,
}


@dataclass(frozen=True, slots=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, taken: Callable[[str], bool]) -> "RunFolder":
        runs = make_private(home() / "runs")
        tries = 0
        while True:
            tries += 1
            run = f"{time.strftime('%m%d')}-{random_name()}{f'-{tries}' if tries > 20 else ''}"
            if taken(run):
                continue
            try:
                (runs / run).mkdir(mode=0o700)
            except FileExistsError:
                continue
            for part in ("outputs", "logs"):
                (runs / run / part).mkdir()
            return cls(runs / run)

    @classmethod
    def of(cls, run: str) -> "RunFolder":
        return cls(home() / "runs" / run)

    @property
    def run(self) -> str:
        return self.path.name

    @property
    def journal(self) -> Path:
        return self.path / "journal.db"

    @property
    def control(self) -> Path:
        """A symlink to the control socket, whose own path has to be short."""
        return self.path / "control"

    @property
    def halt(self) -> Path:
        """Holds `stop` or `pause` once the user has asked for it, so that no supervisor resumes the run."""
        return self.path / "halt"

    @property
    def printed(self) -> Path:
        """What a detached coordinator, and the workflow in it, has printed."""
        return self.path / "printed.log"

    def output(self, agent: str) -> Path:
        return self.path / "outputs" / f"{agent}.txt"

    def mail(self, team: str) -> Path:
        return self.path / "mail" / team

    def log(self, agent: str) -> Path:
        return self.path / "logs" / f"{agent}.log"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Take the run's write lock. The kernel releases it if this process dies."""
        with (self.path / "lock").open("a") as lock:
            deadline = time.monotonic() + _PROBE_SECONDS
            while self._supervised_by_another() or not _try_lock(lock.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise UsageError(
                        "run_is_live",
                        f"Run {self.run} is still going. Wait for it, or end it: fanfold stop {self.run}",
                    )
                time.sleep(0.005)
            yield

    @contextmanager
    def supervisor_lock(self) -> Iterator[None]:
        """Take the supervisor's lock: the run stays live between coordinators, and only they may write."""
        with (self.path / "keeper").open("w") as lock:
            print(os.getpid(), file=lock, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def is_live(self) -> bool:
        """Whether it has a coordinator, or a supervisor that is about to start one."""
        return _is_locked(self.path / "lock") or self.is_supervised()

    def liveness(self, read_status: Callable[[], str]) -> Liveness:
        """A run has died if its record says that it is running, and no process holds it.

        The locks are probed before and after `read_status`, so that a run which closes or resumes
        meanwhile is not taken for dead.
        """
        was_live = self.is_live()
        unclosed = read_status() == "running"
        if was_live or (unclosed and self.is_live()):
            return "live"
        return "died" if unclosed else "ended"

    def is_supervised(self) -> bool:
        return _is_locked(self.path / "keeper")

    def _supervised_by_another(self) -> bool:
        ours = (str(os.getpid()), str(os.getppid()))
        return self.is_supervised() and (self.path / "keeper").read_text().strip() not in ours

    def halted(self) -> str | None:
        try:
            return self.halt.read_text()
        except FileNotFoundError:
            return None

    def await_release(self) -> None:
        """A run's processes outlast its last event by a moment. If it has ended, wait for them."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        if self.is_live() and self.read().status != "running":
            while self.is_live() and time.monotonic() < deadline:
                time.sleep(0.02)

    def summary(self) -> Json:
        """As of the run's latest opening or closing, with the project where it is now."""
        summary = self._stored_summary()
        found = projects.location(Owner.of(self.path), summary["project"])
        project = f"{found.project} (replaced)" if found.replaced else str(found.project)
        return summary | {"run": self.run, "project": project if found.project.is_absolute() else ""}

    def up_to_date(self, summary: Json) -> Json:
        """`summary`, or a new one from the journal if the run had not closed when that was stored."""
        if summary["status"] != "running":
            return summary
        try:
            now = summarise(self.read(), Path(summary["project"]))
        except UsageError:
            return _unreadable(self, summary["project"], summary["opened_at"])
        # A resume writes its summary at once, but its journal only after the preflight.
        resuming = now["status"] != "running" and self.is_live() and self.summary()["status"] == "running"
        return summary if resuming else now

    def location(self) -> projects.Location:
        return projects.location(Owner.of(self.path), self._stored_summary()["project"])

    def _stored_summary(self) -> Json:
        """summary.json is only a cache, so a damaged one is rebuilt from the journal."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads((self.path / "summary.json").read_bytes())
            summary: Json = {"needs": None, **stored, "waits": []}  # Only a live run's journal has those.
            summary["usage"] = {"estimated": False, **summary["usage"]}
            if _is_summary(summary):
                return summary
        try:
            state = self.read()
        except UsageError:
            owner = Owner.of(self.path)
            return _unreadable(self, owner.root if owner else "", self.path.stat().st_mtime)
        return summarise(state, project_of(Path(state.opened.folder)))

    def read(self) -> "RunState":
        """The current state, for a reader that does not hold the lock."""
        from fanfold.store.journal import Follower

        follower = Follower(self.journal)
        if self.liveness(lambda: follower.catch_up().status) == "died":
            follower.state.abandon()
        return follower.state

    def close(self, status: RunStatus, reason: Reason | None) -> None:
        """Record the end that a dead coordinator could not."""
        from fanfold.core.events import RunClosed
        from fanfold.store import journal

        with self.lock():
            state = journal.read_state(self.journal)
            if state.status == "running":
                going = [agent for agent in state.agents.values() if not agent.end]
                state.abandon()
                closed = RunClosed(status, reason)
                journal.append(self.journal, *(agent.end for agent in going if agent.end), closed)
                state.apply(closed)
            self.write_summary(summarise(state, project_of(Path(state.opened.folder))))

    def write_summary(self, summary: Json) -> None:
        replace_file(self.path / "summary.json", json.dumps(summary).encode())

    def delete(self) -> None:
        (self.path / "summary.json").unlink(missing_ok=True)
        shutil.rmtree(self.path)


def summarise(state: "RunState", project: Path) -> Json:
    """What `ps` shows. A copy is kept beside the journal, so that listing runs opens no journal."""
    from fanfold.core.report import waits
    from fanfold.core.waiting_for_user import needs

    usage, tasks = state.total.usage, [agent for agent in state.agents.values() if not agent.parent]
    return {
        "run": state.run,
        "project": str(project),
        "opened_at": state.opened.at,
        "status": state.status,
        "needs": needs(state),
        "waits": waits(state),
        "tasks": len(tasks),
        "ok": sum(bool(agent.end and agent.end.ok) for agent in tasks),
        "branch": state.published.branch,
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost_usd": usage.cost_usd,
            "estimated": usage.estimated,
        },
    }


def _unreadable(folder: RunFolder, project: str, opened_at: float) -> Json:
    """The summary of a run whose journal cannot be read."""
    return {
        "run": folder.run,
        "project": project,
        "opened_at": opened_at,
        "status": "unreadable",
        "needs": f"its record cannot be read: fanfold show {folder.run}",
        "waits": [],
        "tasks": 0,
        "ok": 0,
        "branch": None,
        "usage": {"input_tokens": 0, "output_tokens": 0, "cost_usd": None, "estimated": False},
    }


def _is_summary(summary: Json) -> bool:
    return (
        all(isinstance(summary[key], kind) for key, kind in _SUMMARY.items())
        and all(isinstance(summary["usage"][key], kind) for key, kind in _USAGE.items())
        and len(summary["usage"]) == len(_USAGE)
        and summary["project"].startswith("/")
        and summary["status"] in get_args(RunStatus)
        and 0 <= summary["opened_at"] < 1e11
    )


def list_runs(project: Path | None = None, *, seen_from: Path | None = None) -> list[tuple[RunFolder, Json]]:
    """Runs with their stored summaries, latest first: those of `project`, or all.

    A checkout that has moved to `project`, or to `seen_from`, gets its runs back first.
    """
    if here := project or seen_from:
        projects.follow(project_of(here))
    found = []
    for folder in map(RunFolder, (home() / "runs").glob("*")):
        with suppress(OSError):  # It is being deleted by `clean`.
            saved = (folder.path / "summary.json").exists()
            if not saved and (not folder.journal.exists() or folder.is_live()):
                continue  # It has yet to open.
            summary = folder.summary()
            opened = saved or summary["status"] != "unreadable"
            if opened and (project is None or summary["project"] == str(project)):
                found.append((folder, summary))
    return sorted(found, key=lambda run: -run[1]["opened_at"])


def matching_runs(prefix: str, folder: Path) -> list[RunFolder]:
    """Runs whose id, with or without its date, starts with `prefix`. This project's hide the others."""
    project = str(project_of(folder))
    runs = [
        (run, summary)
        for run, summary in list_runs(seen_from=folder)
        if run.run.startswith(prefix) or run.run.partition("-")[2].startswith(prefix)
    ]
    exact = [run for run, _ in runs if run.run == prefix]
    return (
        exact or [run for run, summary in runs if summary["project"] == project] or [run for run, _ in runs]
    )


def find_run(prefix: str | None, folder: Path) -> RunFolder:
    """The run that `prefix` names, or else the latest of the project that holds `folder`."""
    if not prefix:
        for run, _ in list_runs(project_of(folder)):
            return run
        raise UsageError("no_run", "This project has no runs yet. Start one: fanfold run tasks.md")
    runs = matching_runs(prefix.removeprefix("fanfold/"), folder)
    if not runs:
        raise UsageError("no_run", f"No run starts with {prefix!r}. List them: fanfold ps --all")
    if len(runs) > 1:
        names = ", ".join(run.run for run in runs[:5])
        raise UsageError("ambiguous_run", f"{len(runs)} runs start with {prefix!r}, such as {names}.")
    return runs[0]


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as lock:
            return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
