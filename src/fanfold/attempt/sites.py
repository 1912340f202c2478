"""What an agent's commands get besides its files: confinement, ports, a temp folder and a slug."""

import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fanfold.attempt.caches import cache_env
from fanfold.attempt.ports import reserve_ports
from fanfold.core.protocols import Grants, Guarantee, Isolation, Needs, Place
from fanfold.core.waiting import in_thread
from fanfold.store.home import home, make_private, project_of, project_state
from fanfold.store.runtime import RuntimeFolder, runtime_root
from fanfold.trees import disk
from fanfold.trees.readiness import borrowed
from fanfold.trees.repository import Repository


@dataclass(frozen=True, slots=True)
class Confinement:
    """An isolation, prepared for one kind of worker."""

    level: str
    isolation: Isolation
    needs: Needs
    guarantee: Guarantee


@dataclass(frozen=True, slots=True)
class Site:
    """One agent's share of the machine, for its worker and for the checks of its work."""

    checks: Confinement
    grants: Grants
    cache: Path | None = None
    cache_env: Mapping[str, str] | None = None

    def place(
        self,
        root: Path,
        folder: Path,
        *,
        worker: Confinement | None = None,
        link: Path | None = None,
        read_only: bool = False,
        env: Mapping[str, str | None] | None = None,
    ) -> AbstractAsyncContextManager[Place]:
        """A place for the `worker`, or else for a check."""
        confinement, grants = worker or self.checks, self.grants
        # Where the user's own caches can be written, they are already shared and warm.
        if confinement.guarantee.confines_writes and self.cache and self.cache_env:
            grants = replace(
                grants, writable=(*grants.writable, self.cache), env={**self.cache_env, **grants.env}
            )
        grants = replace(
            grants, needs=confinement.needs, link=link, read_only=read_only, env={**grants.env, **(env or {})}
        )
        return confinement.isolation.open(root, folder, grants)


class Sites:
    """Hands out the sites of one run. Making it and `remove` block."""

    def __init__(self, folder: Path, repo: Repository | None) -> None:
        self._cache = make_private(project_state(project_of(folder)) / "cache")
        self._cache_env = cache_env(self._cache)
        self._runtime = RuntimeFolder()
        records = (make_private(home() / kind) for kind in ("runs", "gateways"))
        self._shared = Grants(readable=borrowed(repo) if repo else (), hidden=(*records, runtime_root()))

    def remove(self) -> None:
        self._runtime.remove()

    @asynccontextmanager
    async def lease(
        self, agent: str, checks: Confinement, *, runs_commands: bool = True
    ) -> AsyncIterator[Site]:
        """An agent that runs no command needs nothing of its own, which matters when there are a thousand."""
        if not runs_commands:
            yield Site(checks, self._shared)
            return
        holding = ExitStack()
        try:
            yield Site(checks, await in_thread(self._grant, agent, holding), self._cache, self._cache_env)
        finally:
            await in_thread(holding.close)

    def _grant(self, agent: str, holding: ExitStack) -> Grants:
        temp = Path(tempfile.mkdtemp(prefix="", dir=self._runtime.path))
        holding.callback(_discard, temp)
        ports = reserve_ports(holding)
        env = {
            "TMPDIR": str(temp),
            "PORT": str(ports[0]),
            "FANFOLD_PORTS": f"{ports[0]}-{ports[-1]}",
            "FANFOLD_SLUG": f"fanfold_{agent}",
        }
        return replace(self._shared, writable=(temp,), env=env)


def _discard(temp: Path) -> None:
    with suppress(OSError):  # What a container left under another user's name is no reason to fail a task.
        disk.remove(temp)
