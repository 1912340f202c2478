"""The `hooks` key of Claude Code's settings. One malformed hook makes it drop all the settings around it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AnyUrl, Field, TypeAdapter, ValidationError

from fanfold.core.values import Json

_REQUIRED = {
    "command": {"command"},
    "http": {"url"},
    "mcp_tool": {"server", "tool"},
    "prompt": {"prompt"},
    "agent": {"prompt"},
}
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("type", "command", "server", "tool", "prompt", "model", "if", "statusMessage"), str),
    **dict.fromkeys(("once", "async", "asyncRewake", "continueOnBlock"), bool),
    **dict.fromkeys(("args", "allowedEnvVars"), list[str]),
    "timeout": Annotated[float, Field(gt=0, allow_inf_nan=False)],
    "shell": Literal["bash", "powershell"],
    "onFailure": Literal["block", "continue"],
    "url": AnyUrl,
    "headers": dict[str, str],
    "input": Json,
}


def is_valid(types: Mapping[str, Any], key: str, value: object) -> bool:
    """Whether `key` is one of `types`, and `value` is of its type."""
    try:
        TypeAdapter(types[key]).validate_python(value, strict=True)
    except (KeyError, ValidationError):
        return False
    return True


def valid_hooks(hooks: object) -> Json:
    """The well-formed hooks, without the fields that are unknown here and so cannot be checked."""
    events = hooks.items() if isinstance(hooks, dict) else ()
    return {event: kept for event, groups in events if (kept := list(_groups(groups)))}


def commands_of(hooks: object) -> list[str]:
    every = (hook for groups in valid_hooks(hooks).values() for group in groups for hook in group["hooks"])
    return [" ".join((hook["command"], *hook.get("args", ()))) for hook in every if "command" in hook]


def _groups(groups: object) -> Iterator[Json]:
    for group in groups if isinstance(groups, list) else ():
        match group:
            case {"hooks": list(hooks)} if isinstance(group.get("matcher", ""), str):
                matcher = {key: group[key] for key in group if key == "matcher"}
                if kept := list(filter(None, map(_hook, hooks))):
                    yield matcher | {"hooks": kept}


def _hook(hook: object) -> Json | None:
    known = {key: hook[key] for key in hook if key in _FIELDS} if isinstance(hook, dict) else {}
    if not all(is_valid(_FIELDS, key, value) for key, value in known.items()):
        return None
    required = _REQUIRED.get(known.get("type", ""))
    return known if required and required <= known.keys() else None
