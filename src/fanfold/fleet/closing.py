"""The end of a run: its last check, and its status."""

from fanfold.core.events import Announced, Noticed, RunClosed
from fanfold.core.text import listing
from fanfold.core.values import Reason
from fanfold.fleet.run import Run
from fanfold.fleet.spec import requirements_for_checks


async def final_check(run: Run) -> Reason | None:
    """With `expect_failing`, the landed work becomes the branch only if it passes as a whole."""
    unfinished = any(
        agent.status in ("paused", "blocked") or (agent.status == "stopped" and agent.decides)
        for agent in run.state.agents.values()
        if not agent.parent
    )
    if run.stopped or unfinished or not (run.trees and run.state.landings and run.queue.deferred):
        return None
    run.emit(Announced("running the check on the combined work…"))
    async with run.executor.checker(requirements_for_checks(run.settings)) as checker:
        failed = await run.queue.publish_if_passing(checker)
    if not failed:
        return None
    return Reason("final_check_failed", f"the combined work fails the check: {failed.describe(2_000)}")


def note_unasked(run: Run) -> None:
    state = run.state
    unasked = [
        state.history[landing.agent].name for landing in state.landings if landing.agent not in state.agents
    ]
    if unasked and outcome(run).status in ("done", "failed"):
        run.emit(
            Noticed(
                f"The result still holds earlier work that was not asked for again: {listing(unasked, 10)}."
            )
        )


def outcome(run: Run) -> RunClosed:
    state, failure = run.state, run.failure
    tasks = [agent for agent in state.agents.values() if not agent.parent]
    ends = [agent.end for agent in tasks if agent.end]
    unpublished = bool(state.landings) and state.published.commit != state.tip
    cut = run.cut_short or unpublished or any(end.status == "stopped" for end in ends)
    if run.stopped and cut and run.stopped != failure:
        return RunClosed("stopped", run.stopped)
    if paused := next((end for end in ends if end.status == "paused"), None):
        return RunClosed("paused", run.spending.paused or paused.reason)
    if run.cut_short and run.spending.paused and not run.stopped:
        return RunClosed("paused", run.spending.paused)
    if blocked := [agent.name for agent in tasks if agent.status == "blocked"]:
        return RunClosed("paused", Reason("blocked", f"the gate holds {listing(blocked)}"))
    if failure or not all(agent.end and agent.end.ok for agent in tasks if agent.decides):
        return RunClosed("failed", failure)
    if unpublished:
        return RunClosed("failed", Reason("unpublished", "what landed has not passed the check as a whole"))
    if run.writes and not state.landings:
        changed = any(agent.commit for agent in tasks)
        return RunClosed(
            "failed",
            Reason(
                "nothing_landed",
                "nothing landed"
                if changed
                else "no task changed anything; if they were only to answer, use --read-only",
            ),
        )
    return RunClosed("done")
