"""Removing what an ended run left behind, without losing anything that exists nowhere else."""

from dataclasses import dataclass, field
from string import digits

from fanfold.core.refs import Refs
from fanfold.core.state import RunState
from fanfold.store.runs import RunFolder
from fanfold.trees.disk import size_of
from fanfold.trees.git import GitError
from fanfold.trees.repository import Repository


@dataclass(frozen=True, slots=True)
class Stays:
    what: str
    size: int
    reason: str


@dataclass(slots=True)
class Cleaned:
    removed: list[str] = field(default_factory=list)
    stays: list[Stays] = field(default_factory=list)


def clean_run(
    folder: RunFolder, state: RunState, repo: Repository | None, cleaned: Cleaned, *, force: bool
) -> None:
    """The caller holds the run's lock, and has rescued the project's trees."""
    staying = len(cleaned.stays)
    # Applied changes that are uncommitted are in no commit of the user's. Any others must still be.
    applied = not state.landings or bool(state.opened.head and state.applied == state.tip)
    if repo:
        applied = applied or force or repo.reachable(str(state.tip))  # A damaged record may name no commit.
        _clean_branch(state, repo, cleaned, remove=applied)
        _clean_refs(state, repo, cleaned, applied=applied, force=force)
    reason = None if force else _why_record_stays(state, applied, len(cleaned.stays) > staying)
    if reason:
        cleaned.stays.append(Stays(f"the record of {state.run}", size_of(folder.path), reason))
    else:
        folder.delete()
        cleaned.removed.append(f"the record of {state.run}")


def _clean_branch(state: RunState, repo: Repository, cleaned: Cleaned, *, remove: bool) -> None:
    branch = state.published.branch
    commit = branch and repo.resolve(f"refs/heads/{branch}")
    if not (branch and commit):
        return
    reason = "it is not applied"
    if commit != state.published.commit:
        reason = "it has commits that fanfold did not make"
    elif remove:
        try:
            repo.unpublish(branch)
            cleaned.removed.append(branch)
            return
        except GitError as error:
            if error.code != "branch_in_use":
                raise
            reason = "it is checked out"
    cleaned.stays.append(Stays(branch, repo.size([commit]), reason))


def _clean_refs(state: RunState, repo: Repository, cleaned: Cleaned, *, applied: bool, force: bool) -> None:
    names = Refs(state.run)
    refs = repo.refs(names.prefix)
    landed = {state.history[agent].commit for agent in state.landed}
    needed = {names.private(name) for name in ("base", "tip", "candidate")}
    landed |= {proposal.commit for proposal in state.proposals.values()}
    # A commit on several refs is listed once, under its task's name if it has one.
    unique = {
        commit: ref
        for ref, commit in sorted(refs.items(), key=lambda item: not item[0].startswith(names.private("")))
        if not force and ref not in needed and commit not in landed and not repo.reachable(commit)
    }
    authors = {names.attempts(agent): state.history[agent].name for agent in state.landed}
    for commit, ref in unique.items():
        author = authors.get(ref.rstrip(digits))
        reason = f"it is an earlier attempt of {author}, which landed" if author else "this work did not land"
        cleaned.stays.append(Stays(ref, repo.size([commit]), reason))
    if not force and not (applied and (state.status == "done" or state.is_gateways)):
        return  # A resume may need any of them.
    spare = [ref for ref, commit in refs.items() if commit not in unique]
    if spare:
        repo.pin(dict.fromkeys(spare))
        cleaned.removed.append(f"{len(spare)} refs under {names.prefix}")


def _why_record_stays(state: RunState, applied: bool, refs_stay: bool) -> str | None:
    if not applied:
        return "its result is not applied"
    if state.status != "done" and not state.is_gateways:
        return "it can be resumed"
    answers = (agent for agent in state.agents.values() if agent.status == "done" and not agent.commit)
    if any(answers) and not state.is_gateways:
        return "it holds the only copy of the agents' answers"
    return "it says what the refs above are" if refs_stay else None
