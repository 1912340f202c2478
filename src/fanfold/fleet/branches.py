"""Taking commits that a person or another tool has made as a task's work. Every function blocks."""

from fanfold.core.errors import UsageError
from fanfold.core.events import Event, Imported, Snapshotted
from fanfold.core.refs import Refs
from fanfold.core.state import AgentState, RunState
from fanfold.core.task import Task
from fanfold.core.text import inert, listing, one_line
from fanfold.core.values import Branch
from fanfold.trees.repository import Repository

_MOST_LISTED = 50


def head_of(repo: Repository, ref: str, base: str) -> str:
    """Raises `UsageError` unless `ref` can be merged into `base`."""
    if not (head := repo.resolve(ref)):
        hint = ""
        if remote := [name for name in repo.refs("refs/remotes/") if name.endswith(f"/{ref}")]:
            hint = f" Did you mean {remote[0].removeprefix('refs/remotes/')}?"
        raise UsageError("bad_ref", f"{ref!r:.200} names no branch or commit in this repository.{hint}")
    if not repo.merge_base(head, [base]):
        shallow = " If this clone is shallow: git fetch --unshallow" * (repo.common_dir / "shallow").exists()
        raise UsageError("bad_ref", f"{ref!r:.200} shares no history with the base {base[:7]}.{shallow}")
    return head


def has_moved(repo: Repository, agent: AgentState) -> bool:
    """Whether the branch that its task names has other commits than when it was taken."""
    taken = agent.branch
    if not taken or taken.ref != agent.task.get("branch") or agent.dismissed:
        return False
    return repo.resolve(taken.ref) not in (None, taken.head)


def own_commits(repo: Repository, state: RunState) -> Task | None:
    """A task for what the user has committed to the result branch, unless the run has one."""
    result = state.published
    head = repo.resolve(f"refs/heads/{result.branch}") if result.branch else None
    if not head or head == state.tip or head == result.commit:
        return None
    if not repo.is_ancestor(str(result.commit), head) or any(t.get("branch") == head for t in state.added):
        return None
    return Task(prompt=f"Keep the commits made on {result.branch}.", name="your-commits", branch=head)


def imported(repo: Repository, state: RunState, agent: AgentState, ref: str) -> list[Event]:
    """The events that make `ref` the agent's work."""
    refs, is_own = Refs(state.run), ref == agent.task.get("branch")
    head = head_of(repo, ref, str(state.opened.base))
    if is_own and agent.branch:  # The tips that it has landed on hold its earlier commits.
        known = [state.tip_for(agent), agent.branch.fork]
    else:
        earlier = repo.refs(refs.old_tips) | repo.refs(refs.private("pushed/"))
        known = [state.tip, agent.work.start if agent.work else None, *earlier.values()]
    fork = str(repo.merge_base(head, filter(None, known)))
    rows = repo.git.fields(
        "log", "-z", "--no-show-signature", "--no-merges", "--format=%an <%ae>%n%s", head, f"^{fork}", "--"
    )
    commits = [row.partition("\n")[::2] for row in rows]
    authors = tuple(dict.fromkeys(author for author, _ in commits))[:_MOST_LISTED]
    subjects = [one_line(inert(subject), 200) for _, subject in reversed(commits[:_MOST_LISTED])]
    if is_own:
        title = f"Merge {'commit ' + head[:7] if ref == head else f'branch {agent.name!r}'}"
        text = "\n".join([title, "", *(f"* {subject}" for subject in subjects)])
    else:
        text = agent.done or "".join(subjects[-1:])
    start, commit = fork, head
    if repo.git.text("rev-parse", f"{head}^@") != fork:
        commit = repo.commit(repo.tree_of(head), [fork], text)
    if not is_own and any(repo.is_ancestor(each, fork) for each in _still_there(repo, agent.landed_as)):
        start, commit = _on_its_change(repo, state, agent, ref, commit)
    files = repo.changes(start, commit)
    repo.pin(
        {refs.private(f"branches/{head[:12]}"): head, refs.private(f"branches/{commit[:12]}-work"): commit}
    )
    repo.pin({refs.task(agent.name): commit} if files else {})
    return [
        Imported(agent.id, Branch(ref, fork, head, authors, keeps_history=is_own), text),
        Snapshotted(agent.id, start, commit if files else None, files),
    ]


def _still_there(repo: Repository, commits: list[str]) -> list[str]:
    return [commit for commit in commits if repo.resolve(commit)]


def _on_its_change(
    repo: Repository, state: RunState, agent: AgentState, ref: str, edits: str
) -> tuple[str, str]:
    """A branch that was made from the result holds only edits, which join the task's change."""
    start, own = state.change(agent) or (state.tip, state.tip)
    if agent.landing:
        start, own = state.tip_for(agent), agent.landing.commit
    graft = repo.graft(edits, str(own), "Edits")
    if graft.conflicts:
        raise UsageError(
            "conflict",
            f"{ref} also edits what later tasks did in {listing(graft.conflicts)}, so it cannot be part of "
            f"{agent.name}. Add it as a task of its own, without --as.",
        )
    return str(start), repo.commit(graft.tree, [str(start)], "Edits")
