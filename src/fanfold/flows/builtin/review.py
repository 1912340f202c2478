"""Review a change from several sides, and keep the findings that others cannot refute.

Arguments: base, focus, workers, skeptics.
"""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, Literal

from pydantic import BaseModel

from fanfold import UsageError, agent, parallel, phase
from fanfold.flows.builtin._shared import PATCH_CHARS, casts, cut, git, listed, number, patch, prompt

options = {"read_only": True, "role": "reviewer"}

FOCUS = ["wrong behaviour", "security and loss of data", "missing or weakened tests"]
MOST_FINDINGS = 20
SEVERITIES = ["high", "medium", "low"]


class Finding(BaseModel):
    file: str
    line: int | None = None
    severity: Literal["high", "medium", "low"] = "medium"
    fault: str


class Findings(BaseModel):
    findings: list[Finding]


class Rebuttal(BaseModel):
    refuted: bool
    why: str


async def main(args: Mapping[str, str]) -> dict[str, Any]:
    workers, skeptics = casts(args), number(args, "skeptics", 2, 9)
    sides = listed(args, "focus") or FOCUS
    change = cut(await _change(args.get("base")), PATCH_CHARS)
    phase("reviewing")
    reviews = await parallel(
        agent(prompt("find", focus=focus, patch=change), name=f"review-{place}", schema=Findings, **keys)
        for (place, focus), keys in zip(enumerate(sides, 1), cycle(workers))
    )
    found = {
        (finding.file, finding.line, " ".join(finding.fault.lower().split())): finding
        for review in reviews
        if review.ok
        for finding in review.value.findings
    }
    findings = sorted(found.values(), key=lambda finding: SEVERITIES.index(finding.severity))

    async def challenge(place: int, finding: Finding) -> tuple[str, dict[str, Any]]:
        votes = await parallel(
            agent(prompt("refute", finding=finding), name=f"refute-{place}-{vote}", schema=Rebuttal, **keys)
            for vote, keys in zip(range(1, skeptics + 1), cycle(reversed(workers)))
        )
        rebuttals = [vote.value.why for vote in votes if vote.ok and vote.value.refuted]
        fate = (
            "refuted"
            if 2 * len(rebuttals) > skeptics
            else "findings"
            if any(v.ok for v in votes)
            else "unchallenged"
        )
        return fate, finding.model_dump() | {"rebuttals": rebuttals}

    phase("refuting")
    result: dict[str, list[Any]] = {"findings": [], "refuted": [], "unchallenged": []}
    for fate, entry in await parallel(challenge(*each) for each in enumerate(findings[:MOST_FINDINGS], 1)):
        result[fate].append(entry)
    result["unchallenged"] += [
        finding.model_dump() | {"rebuttals": []} for finding in findings[MOST_FINDINGS:]
    ]
    return result | {"failed_reviewers": [review.name for review in reviews if not review.ok]}


async def _change(base: str | None) -> str:
    """What has changed since `base`. By default: uncommitted work, or else the last commit."""
    if base:
        change = await patch((await git("merge-base", "--end-of-options", base, "HEAD")).strip())
    else:
        change = await patch("HEAD")
        if not change and (await git("rev-list", "--count", "-2", "HEAD")).strip() == "2":
            change = await patch("HEAD^", "HEAD")
    if not change:
        raise UsageError("no_change", "There is no change to review. Name where it starts: --arg base=REF")
    return change
