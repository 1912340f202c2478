"""Running one hook, and reading its answer as Claude Code does."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from fanfold.core import awake
from fanfold.core.path_view import seen_root
from fanfold.core.protocols import Place
from fanfold.core.role import Hook
from fanfold.core.secrets import WITHOUT_MODEL_KEYS
from fanfold.core.text import Capture, one_line
from fanfold.core.values import Json

EVENTS = {"start": "SubagentStart", "before": "PreToolUse", "after": "PostToolUse", "stop": "SubagentStop"}
CONTEXT_CHARS = 10_000
OUTPUT_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class HookResult:
    objection: str = ""
    context: str = ""
    """Text for the model that is not an objection."""


async def run_hook(hook: Hook, event: Json, place: Place, log: Callable[[str], None]) -> HookResult:
    name = f"The {EVENTS[hook.moment]} hook `{one_line(hook.command, 80)}`"
    output, errors = Capture(OUTPUT_BYTES), Capture(CONTEXT_CHARS)
    try:
        async with awake.timeout(hook.timeout):
            code = await place.run(
                ["bash", "-c", hook.command],
                stdout=output.write,
                stderr=errors.write,
                stdin=json.dumps({**event, "hook_event_name": EVENTS[hook.moment]}).encode() + b"\n",
                env={**WITHOUT_MODEL_KEYS, "CLAUDE_PROJECT_DIR": str(seen_root(place))},
            )
    except TimeoutError:
        return _undecided(hook, f"{name} was stopped at its timeout of {hook.timeout:g} s.", log)
    said = errors.text().strip()
    if code not in (0, 2):
        failure = f"{name} ended with exit code {code}. {said}".strip()
        if code < 0 or code >= 126:  # It could not start, or it was killed.
            return _undecided(hook, failure, log)
        log(f"{failure}\n")
        return HookResult()
    try:
        answer = (
            HookResult(said or "It gave no reason.") if code else _read(output.text().strip(), hook, event)
        )
    except (ValueError, RecursionError):
        return _undecided(hook, f"{name} printed JSON that cannot be read.", log)
    if answer.objection:
        log(f"{name} objects: {one_line(answer.objection, 500)}\n")
    return HookResult(answer.objection[: CONTEXT_CHARS + 100], answer.context[:CONTEXT_CHARS])


def _undecided(hook: Hook, failure: str, log: Callable[[str], None]) -> HookResult:
    """A `before` hook that gave no answer has not allowed the call."""
    log(f"{failure}\n")
    return HookResult(failure if hook.moment == "before" else "")


def _read(output: str, hook: Hook, event: Json) -> HookResult:
    if not (output.startswith("{") and output[1:].lstrip().startswith('"')):
        return HookResult(context=output if hook.moment == "start" else "")
    said = json.loads(output)
    specific = said.get("hookSpecificOutput")
    said |= specific if isinstance(specific, dict) else {}
    context = str(said.get("additionalContext") or "")
    reason = said.get("permissionDecisionReason") or said.get("reason") or said.get("stopReason")
    objects = said.get("decision") in ("block", "deny")
    if said.get("continue") is False:
        objects = hook.moment != "stop"
    if hook.moment == "before":
        # "ask" counts as a denial, as nobody can be asked. So does a hook that rewrites the arguments.
        objects = objects or said.get("permissionDecision") in ("deny", "ask", "defer")
        if not objects and said.get("updatedInput") not in (None, {}, event["tool_input"]):
            return HookResult(f"Call it with these arguments instead: {json.dumps(said['updatedInput'])}")
    return HookResult(str(reason or "It gave no reason.") if objects else "", context)
