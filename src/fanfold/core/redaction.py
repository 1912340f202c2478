"""Taking secrets out of an event before anything stores or shows it."""

import json
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from fanfold.core import events
from fanfold.core.events import Event
from fanfold.core.values import Reason, Review

FREE_TEXT = frozenset(
    {"text", "title", "detail", "feedback", "opening", "subject", "summary", "what", "why", "words", "unread"}
    | {"arguments", "url", "value", "plan", "review", "reason", "failure", "doubt", "objection", "flag"}
)
"""The fields of events that are redacted. The rest are ids, paths, commands and options, which a resume needs
exactly as they were."""

_TEXT_FIELDS = {
    kind: [field.name for field in fields(kind) if field.name in FREE_TEXT]
    for kind in vars(events).values()
    if isinstance(kind, type) and issubclass(kind, Event)
}


def redacted(event: Event, redact: Callable[[str], str]) -> Event:
    """A caller that shortens a text should still redact it first, or a part of a secret could remain."""
    changes = {}
    for name in _TEXT_FIELDS[type(event)]:
        if (value := getattr(event, name)) and (safe := _redacted_value(value, redact)) != value:
            changes[name] = safe
    return replace(event, **changes) if changes else event


def _redacted_value(value: Any, redact: Callable[[str], str]) -> Any:
    match value:
        case str():
            return redact(value)
        case tuple():
            return tuple(map(redact, value))
        case Reason():
            return Reason(value.code, redact(value.message))
        case Review():
            return replace(value, findings=tuple(map(redact, value.findings)))
        case dict() | list():
            return json.loads(redact(json.dumps(value)))
    return value
