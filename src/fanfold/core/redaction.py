"""Taking secrets out of an event before anything stores or shows it."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from fanfold.core import events
from fanfold.core.events import Event
from fanfold.core.values import Reason, Review, Word

FREE_TEXT = frozenset(
    {"text", "title", "detail", "subject", "summary", "what", "why", "words", "unread", "arguments", "url"}
    | {"value", "plan", "review", "reason", "failure", "doubt", "objection", "flag", "word"}
)
"""The fields of events that are redacted. The rest are ids, paths, commands, options and prompts, which an
agent or a resume needs exactly as they were."""

_TEXT_FIELDS = {
    kind: [field.name for field in fields(kind) if field.name in FREE_TEXT]
    for kind in vars(events).values()
    if isinstance(kind, type) and issubclass(kind, Event)
}


def redacted(event: Event, redact: Callable[[str], str]) -> Event:
    """A caller that shortens a text should still redact it first, or a part of a secret could remain."""
    changes = {}
    for name in _TEXT_FIELDS[type(event)]:
        if (value := getattr(event, name)) and (safe := redacted_value(value, redact)) != value:
            changes[name] = safe
    return replace(event, **changes) if changes else event


def redacted_value(value: Any, redact: Callable[[str], str]) -> Any:
    """A field's value, or any JSON value. A number that is a secret becomes text."""
    match value:
        case str():
            return redact(value)
        case int() | float() if (safe := redact(str(value))) != str(value):
            return safe
        case tuple() | list():
            return type(value)(redacted_value(item, redact) for item in value)
        case dict():
            return {redact(key): redacted_value(item, redact) for key, item in value.items()}
        case Reason():
            return Reason(value.code, redact(value.message))
        case Word():
            return Word(value.kind, redact(value.text))
        case Review():
            findings, remarks = redacted_value((value.findings, value.remarks), redact)
            return replace(value, findings=findings, remarks=remarks)
    return value
