"""Running attempts of the workers that drive an agent CLI."""

import os

from fanfold.core.protocols import Assignment, Grants, WorkerOptions
from fanfold.core.rights import Rights, Rule, ToolList
from fanfold.executor.link.server import LinkServer
from fanfold.isolation.process import ProcessIsolation
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.tools.guard import ToolGuard
from fanfold.workers.claude.worker import ClaudeWorker
from fanfold.workers.codex.worker import CodexWorker

WORKERS = {"claude": ClaudeWorker, "codex": CodexWorker}


def enter(monkeypatch, environment):
    """Make `environment` the whole of this process's own, which a worker's commands inherit."""
    for name in list(os.environ):
        if not name.startswith("PYTEST_"):
            monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


async def attempt(name, root, *, folder=".", link=None, options=None, prompt="Go.", **given):
    worker = WORKERS[name](options or WorkerOptions())
    await worker.prepare()
    async with ProcessIsolation().open(root, root / folder) as place:
        return await worker.run(Assignment(prompt=prompt, place=place, **given), link or RecordingLink())


def allowing(*allowed, denied=()):
    def rules(texts):
        parts = (text.removesuffix(")").partition("(") for text in texts)
        return tuple(Rule(tool, pattern or None) for tool, _, pattern in parts)

    return Rights((ToolList(rules(allowed), rules(denied)),))


class GuardedLink(RecordingLink):
    async def hook(self, event):
        return await self.hooks(event)


async def played(worker, root, role, *, link=None, wrap=list, prompt="Go.", **given):
    """An attempt in a role, with its link served. `wrap` may change the hook's command."""
    worker = WORKERS[worker](WorkerOptions()) if isinstance(worker, str) else worker
    await worker.prepare()
    link = link or GuardedLink()
    async with (
        LinkServer() as server,
        server.serving(link, converses=True) as access,
        ProcessIsolation().open(
            root, root, Grants(env={"FANFOLD_LINK": access.env["FANFOLD_LINK"]})
        ) as place,
    ):
        link.guard = ToolGuard(role, place, "agent", link.log)
        given |= {
            "hook_command": wrap(access.hook_command),
            "mcp_server": access.mcp_server * bool(link.tools),
        }
        assignment = Assignment(prompt=prompt, place=place, role=role, read_only=role.read_only, **given)
        return await worker.run(assignment, link), link
