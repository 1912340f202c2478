"""Try one task several times, and land the best try that passes. Arguments: task, n, workers, judge."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

from fanfold import FanfoldError, Receipt, agent, parallel, phase, spawn
from fanfold.flows.builtin._shared import PATCH_CHARS, cast, casts, cut, number, patch, prompt

_GAVE_UP = ("question", "partial", "cannot")


async def main(args: Mapping[str, str]) -> dict[str, Any]:
    task, workers = args.get("goal") or args["task"], casts(args)
    count = number(args, "n", 3 if len(workers) == 1 else len(workers), 32)
    judge = cast(args.get("judge", ""))
    phase("trying")
    handles = [
        spawn(task, name=f"try-{place}", land=False, **keys)
        for place, keys in zip(range(1, count + 1), cycle(workers))
    ]
    receipts = await parallel(handle.wait() for handle in handles)
    if earlier := next((receipt for receipt in receipts if receipt.merge == "merged"), None):
        return {"winner": earlier.name, "why": "It landed before the resume.", "landed": True}
    gave_up = [receipt for receipt in receipts if receipt.reason and receipt.reason.code in _GAVE_UP]
    if held := next((r for r in receipts if r.status in ("paused", "blocked") and r not in gave_up), None):
        raise FanfoldError("not_finished", f"{held.name} has not finished.")
    passed = [receipt for receipt in receipts if receipt.ok and receipt.commit]
    if not passed:
        raise FanfoldError("no_candidate", "No try made a change that passes.")
    patches = await parallel(patch(f"{receipt.commit}^", str(receipt.commit)) for receipt in passed)
    different = dict(reversed(list(zip(patches, passed, strict=True))))
    winner, why = passed[0].name, "No other change passed."
    if len(different) > 1:
        phase("judging")
        winner, why = await _judge(task, dict(reversed(different.items())), judge)
    phase("landing")
    landed = await next(handle for handle in handles if handle.name == winner).land()
    return {"winner": winner, "why": why, "landed": landed.ok}


async def _judge(task: str, tries: dict[str, Receipt], keys: dict[str, str]) -> tuple[str, str]:
    shown = "\n\n".join(
        f"# {receipt.name}\n{''.join(f'It {flag.message}. ' for flag in receipt.flags)}\n"
        + cut(text, PATCH_CHARS // len(tries))
        for text, receipt in tries.items()
    )
    schema = {
        "type": "object",
        "properties": {
            "winner": {"enum": [receipt.name for receipt in tries.values()]},
            "why": {"type": "string"},
        },
        "required": ["winner", "why"],
    }
    verdict = await agent(
        prompt("judge", task=task, tries=shown), name="judge", role="reviewer", schema=schema, **keys
    )
    if not verdict.ok:
        raise FanfoldError("no_verdict", "The judge gave no verdict, so nothing landed. Every try is kept.")
    return verdict.value["winner"], verdict.value["why"]
