"""A second agent's verdict on a change, before it lands."""

import hashlib
import re
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field, StrictBool

from fanfold.core.cancellation import in_thread
from fanfold.core.events import Ended, Reviewed
from fanfold.core.text import fenced, one_line
from fanfold.core.values import Reason, Review
from fanfold.fleet.aides import consult
from fanfold.fleet.briefing import prompt
from fanfold.fleet.spec import reviewer_for

if TYPE_CHECKING:
    from fanfold.fleet.agent import Agent

PATCH_CHARS = 100_000
_TASK_CHARS = 16_000


class Verdict(BaseModel):
    approved: StrictBool
    findings: list[str] = Field([], description="What must change before you would approve, one fault each.")


async def review(author: "Agent") -> Review | Ended:
    """The verdict on the author's commit, or how the author ends if there is none."""
    run, own = author.run, author.state
    assert run.trees and own.work and own.commit
    patch = await in_thread(run.trees.repo.patch, str(own.work.start), own.commit)
    digest = hashlib.sha256(patch).hexdigest()
    shown = await in_thread(lambda: run.redact(_fitted(patch.decode(errors="replace").replace("\0", ""))))
    flags = [f"It {flag.message}." for flag in own.flags if flag.code != "flaky_check"]
    text = prompt(
        "review",
        flags,
        task=author.spec.full_prompt[-_TASK_CHARS:],
        digest=digest,
        patch=fenced(shown, "diff"),
    )
    spec = reviewer_for(author.spec, run.settings, run.roles, prompt=text, schema=Verdict)
    await author.workspace.open(
        own.commit
    )  # The reviewer reads this tree, which must hold the commit and no more.
    reviewer = await consult(author, spec, own.commit, "its review")
    end = reviewer.end
    assert end
    if end.status == "paused":
        return Ended(own.id, "paused", end.reason)
    if not (end.ok and reviewer.answer):
        why = end.reason.message if end.reason else end.status
        return Ended(
            own.id, "done", Reason("review_failed", f"its reviewer gave no verdict: {why}"), "rejected"
        )
    verdict = Verdict.model_validate(reviewer.answer.value)
    findings = tuple(one_line(finding, 1_000) for finding in verdict.findings[:20])
    run.emit(Reviewed(own.id, found := Review(reviewer.id, own.commit, digest, verdict.approved, findings)))
    return found


def _fitted(patch: str) -> str:
    """Small files first, so that one huge file hides no other."""
    files = re.split(r"(?m)^(?=diff --git )", patch)
    room = PATCH_CHARS
    for left, index in zip(
        range(len(files), 0, -1), sorted(range(len(files)), key=lambda i: len(files[i])), strict=True
    ):
        text = files[index]
        if len(text) > (share := room // left):
            files[index] = f"{text[: max(share, text.find(chr(10)))]}\n[cut: read this file yourself]\n"
        room = max(room - len(files[index]), 0)
    return "".join(files)
