"""`--pr`: pushing a result and opening pull requests for it. Nothing else in fanfold pushes."""

import asyncio
import json
import os
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from itertools import dropwhile

from fanfold.core.cancellation import in_thread
from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.events import Announced, Emit, Noticed, Proposed, Pushing
from fanfold.core.names import ref_part
from fanfold.core.refs import Refs
from fanfold.core.secrets import Redactor
from fanfold.core.state import AgentState, RunState
from fanfold.core.text import Capture, ending, inert, listing
from fanfold.core.values import Reason
from fanfold.executor.tree_lease import TreeChecker
from fanfold.fold import pull_request_text
from fanfold.fold.ladder import Ladder, Reach
from fanfold.fold.original_tests import reference_at
from fanfold.fold.signing import Signer
from fanfold.isolation.process import ProcessIsolation
from fanfold.trees.leaks import Scanner
from fanfold.trees.repository import Repository

_SECONDS = 600
_ENV = {"GIT_TERMINAL_PROMPT": "0", "GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"}


class PullRequests:
    _emit: Emit
    _flush: Callable[[], Awaitable[None]]
    _state: RunState
    _repo: Repository
    _signer: Signer
    _remote: str
    _target: str

    def __init__(self, pr: bool | str) -> None:
        if pr not in (True, "one", "each"):
            raise UsageError("bad_option", f"--pr stands alone, or takes `each`. Got {pr!r}.")
        self._each = pr == "each"
        self._redact = Redactor()

    async def prepare(self, repo: Repository, base: str, onto: str | None, emit: Emit) -> None:
        """Before any spend, check that a pull request from `base` onto the branch `onto` can be opened."""
        if not await in_thread(shutil.which, "gh"):
            raise UsageError("gh_missing", "--pr needs the GitHub CLI, and `gh` is not on PATH.")
        if not onto:
            raise UsageError(
                "bad_base", "--pr needs a branch to propose onto. Check one out, or give --base."
            )
        self._repo, self._emit = repo, emit
        self._remote = _remote_of(repo, onto)
        self._target = onto.removeprefix(f"{self._remote}/")
        try:
            listed = await self._run("git", "ls-remote", "--", self._remote, f"refs/heads/{self._target}")
            await self._gh("list", "--limit=1", "--json=url")
        except FanfoldError as error:
            raise UsageError(
                "pr_refused", f"--pr would not work, so nothing was started. {error.message}"
            ) from None
        if not listed:
            raise UsageError(
                "bad_base", f"{self._remote} has no branch {self._target} to propose onto. Push it."
            )
        theirs = await in_thread(repo.resolve, listed.split()[0])
        if theirs and not await in_thread(repo.is_ancestor, base, theirs):
            emit(Noticed(f"Your commits that {self._remote}/{self._target} lacks will be pushed too."))
        what = "a pull request for each task" if self._each else "a pull request"
        emit(Announced(f"will push to {self._remote}, and open {what} onto {self._target}"))

    async def open(
        self,
        state: RunState,
        flush: Callable[[], Awaitable[None]],
        checker_of: Callable[[], AbstractAsyncContextManager[TreeChecker]],
    ) -> Reason | None:
        """Returns why it failed, if it did."""
        self._state, self._flush = state, flush
        self._signer = Signer(self._repo, state.run, str(state.opened.base))
        if not (state.published.branch and state.published.commit == state.tip):
            return None
        if self._signer.is_on:
            self._emit(Announced("signing the commits…"))
        landed = [state.history[landing.agent] for landing in state.landings]
        try:
            if not self._each:
                left_out = [a for a in state.agents.values() if not (a.parent or (a.end and a.end.ok))]
                body = partial(
                    pull_request_text.body,
                    state,
                    checks=state.combined_check,
                    agents=landed,
                    left_out=left_out,
                )
                await self._propose(state.published.branch, str(state.tip), landed, body)
                return None
            async with checker_of() as checker:
                for agent in landed:
                    await self._propose_alone(checker, agent)
        except FanfoldError as error:
            return Reason(Code.PR_FAILED, f"{error.message}\nThe work is kept. To try again: fanfold resume")
        return None

    async def _propose_alone(self, checker: TreeChecker, agent: AgentState) -> None:
        """Propose one task on the base, with only its prerequisites. If that fails, propose its batch."""
        state, repo = self._state, self._repo
        branch = f"{state.published.branch}--{ref_part(agent.name)}"
        needed = _with_prerequisites(state, agent)
        given = dict.fromkeys([state.opened.settings.get("check"), agent.task.get("check")])
        checks = [check for check in given if check and check != state.deferred_check]
        commit, clean, with_own_tests = str(state.opened.base), True, list[str]()
        ladder = Ladder(repo, lambda: nullcontext(checker))
        reach: Reach = "all" if checks else "unordered"
        landings = {each.agent: each.commit for each in state.landings}
        firsts = {each.commit: each.agent for each in reversed(state.landings)} | {commit: ""}
        for each in needed:
            # A change that was already on the tip has no commit of its own there.
            own = landings[each.id] if firsts[landings[each.id]] == each.id else str(each.commit)
            message = await in_thread(repo.message_of, own)
            merge = await ladder.graft(str(each.commit), commit, message, reach)
            commit, clean = merge.commit, clean and not merge.conflicts
            with_own_tests += merge.with_own_tests
        others = [each.name for each in needed[:-1]]
        note = f"It also holds the {len(others)} that it comes after." if others else ""
        of_run = [check for check in checks if check == state.opened.settings.get("check")]
        base = await reference_at(checker, state, str(state.opened.base), of_run)
        for tried in (commit, *with_own_tests):
            clean = clean and not await checker.check(tried, checks, against=base)
        if not clean:
            later = dropwhile(lambda landing: landing.agent != agent.id, state.landings)
            commit = next(landing.commit for landing in later if landing.checked)
            note = "It does not stand alone, so it also holds work that landed before it or with it."
        await in_thread(repo.pin, {Refs(state.run).private(f"proposed/{agent.id}"): commit})
        body = partial(pull_request_text.body, state, checks=checks, agents=needed, note=note)
        await self._propose(branch, commit, [agent], body)

    async def _propose(
        self, branch: str, commit: str, agents: Sequence[AgentState], body_for: Callable[[str, str], str]
    ) -> None:
        repo, before = self._repo, self._state.proposals.get(branch)
        tree = await in_thread(repo.tree_of, commit)
        if before and tree == await in_thread(repo.tree_of, before.commit):
            return
        scanner = Scanner(repo, str(self._state.opened.base), self._redact)
        found = await in_thread(
            lambda: [*scanner.in_history(commit), *scanner.find([branch.encode()]).values()]
        )
        if found:
            raise FanfoldError(
                Code.SECRET,
                f"{branch} holds the secret {listing(found)}, so it was not pushed."
                " Edit or remove the task that added it.",
            )
        checked, commit = commit, await in_thread(self._signer.signed, commit)
        body = body_for(checked, commit)
        # Only what this run has pushed may be replaced. Anyone's later commit there makes the push fail.
        ref = f"refs/heads/{branch}"
        listed = (await self._run("git", "ls-remote", "--", self._remote, ref)).partition("\t")[0]
        lease = [f"--force-with-lease={ref}:{listed}"] if listed in self._state.pushed else []
        self._emit(Pushing(commit))
        await self._flush()
        await self._run("git", "push", "--quiet", *lease, "--", self._remote, f"{commit}:{ref}")
        arguments = [f"--title={self._redact(pull_request_text.title(agents))}", "--body-file=-"]
        if opened := json.loads(await self._gh("list", f"--head={branch}", "--json=url")):
            url = opened[0]["url"]
            await self._gh("edit", url, *arguments, stdin=self._redact(body))
        else:
            output = await self._gh(
                "create", f"--head={branch}", f"--base={self._target}", *arguments, stdin=self._redact(body)
            )
            url = inert(output).rpartition("\n")[2]
        self._emit(Proposed(branch, commit, url))
        self._emit(Announced(f"pull request {url}"))
        await self._flush()

    async def _gh(self, *arguments: str, stdin: str = "") -> str:
        """Run `gh pr`. With several remotes, name ours: gh would prefer `upstream`."""
        url = self._repo.config[f"remote.{self._remote}.url"]
        choose = len(_remotes(self._repo)) > 1 and ":" in url and "GH_REPO" not in os.environ
        return await self._run("gh", "pr", *arguments, stdin=stdin, env={"GH_REPO": url} if choose else {})

    async def _run(self, *argv: str, stdin: str = "", env: dict[str, str] | None = None) -> str:
        """Run a command with the user's own credentials, settings and hooks. Git LFS needs its hook."""
        output, errors, root = Capture(2**20), Capture(4_000), self._repo.root
        name = " ".join(argv[: 3 if argv[0] == "gh" else 2])
        try:
            async with ProcessIsolation().open(root, root) as place, asyncio.timeout(_SECONDS):
                code = await place.run(
                    argv,
                    stdout=output.write,
                    stderr=errors.write,
                    stdin=stdin.encode(errors="replace"),
                    env=_ENV | (env or {}),
                )
        except TimeoutError:
            raise FanfoldError(Code.PR_FAILED, f"`{name}` did not end in {_SECONDS} s.") from None
        if code:
            raise FanfoldError(
                Code.PR_FAILED, f"`{name}` failed: {ending(inert(self._redact(errors.text())), 1_000)}"
            )
        return output.text().strip()


def _remotes(repo: Repository) -> list[str]:
    return [key[7:-4] for key in repo.config if key.startswith("remote.") and key.endswith(".url")]


def _remote_of(repo: Repository, onto: str) -> str:
    remotes = _remotes(repo)
    keys = (f"branch.{onto}.pushremote", "remote.pushdefault", f"branch.{onto}.remote")
    wanted = [onto.partition("/")[0] if "/" in onto else None, *map(repo.config.get, keys), "origin"]
    only = remotes[0] if len(remotes) == 1 else None
    if remote := next((name for name in wanted if name in remotes), only):
        return remote
    have = f"Choose one of {listing(remotes)} with `git config remote.pushDefault`" if remotes else "Add one"
    raise UsageError("no_remote", f"--pr needs a remote to push to. {have}.")


def _with_prerequisites(state: RunState, agent: AgentState) -> list[AgentState]:
    """`agent` and the tasks that it comes after, as far as they have landed, in landing order."""
    by_name = {other.name: other for other in state.agents.values()}
    ids, todo = set(), [agent]
    while todo:
        if (other := todo.pop()).id not in ids:
            ids.add(other.id)
            todo += [by_name[name] for name in other.task.get("after", ()) if name in by_name]
    return [state.history[landing.agent] for landing in state.landings if landing.agent in ids]
