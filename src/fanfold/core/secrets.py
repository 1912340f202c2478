"""Keeping the environment's secrets out of what a run stores and shows."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

MODEL_KEYS = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
    "GEMINI_API_KEY",
    "GOOGLE_API_KEY",
    "GOOGLE_GENERATIVE_AI_API_KEY",
    "OPENAI_API_KEY",
    "OPENCODE_API_KEY",
)
WITHOUT_MODEL_KEYS: Mapping[str, None] = dict.fromkeys(MODEL_KEYS)

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|^(OTEL|ANTHROPIC|OPENAI)_.*HEADERS)$", re.IGNORECASE)
_FRAGMENT = 20
_SHORTEST = 12  # Anything shorter is likely a placeholder, and an ordinary word in other text.


def _is_path(value: str) -> bool:
    return value.startswith("/") and os.path.lexists(value)


def _quoted(text: str, *, ascii_only: bool = True) -> str:
    return json.dumps(text, ensure_ascii=ascii_only)[1:-1]


def _without_starts(text: str, secret: str, mark: str) -> str:
    first, *rests = text.split(secret[:_FRAGMENT])
    shared = (len(os.path.commonprefix([rest, secret[_FRAGMENT:]])) for rest in rests)  # noqa: RUF071
    return mark.join([first, *(rest[size:] for rest, size in zip(rests, shared, strict=True))])


def throughout(value: Any, redact: Callable[[str], str]) -> Any:
    """JSON values with `redact` applied to each text but the keys."""
    if isinstance(value, dict):
        return {key: throughout(inner, redact) for key, inner in value.items()}
    if isinstance(value, list):
        return [throughout(inner, redact) for inner in value]
    return redact(value) if isinstance(value, str) else value


class Redactor:
    """Replaces the value of each secret environment variable with its name."""

    def __init__(self) -> None:
        self._secrets = sorted(
            (
                (value, name)
                for name, value in os.environ.items()
                if _SECRET_NAME.search(name) and len(value) >= _SHORTEST and not _is_path(value)
            ),
            key=lambda secret: -len(secret[0]),
        )
        self._marks: dict[str, str] = {}
        """For each way to spell a secret. In a tool call's arguments, once stored, it is JSON within JSON."""
        for value, name in self._secrets:
            for spelling in (value, _quoted(value), _quoted(value, ascii_only=False)):
                self._marks.setdefault(spelling, f"[redacted:{name}]")
            self._marks.setdefault(_quoted(_quoted(value)), f"[redacted quoted:{name}]")

    def __call__(self, text: str) -> str:
        """Text may have been cut to size already, so a long start or end of a secret goes too."""
        text = self.exactly(text)
        for value, name in self._secrets:
            if value[:_FRAGMENT] in text:
                text = _without_starts(text, value, f"[redacted part:{name}]")
            if value[-_FRAGMENT:] in text:
                text = _without_starts(text[::-1], value[::-1], f"[redacted part:{name}]"[::-1])[::-1]
        return text

    def exactly(self, text: str) -> str:
        for spelling, mark in self._marks.items():
            text = text.replace(spelling, mark)
        return text

    def found_in(self, text: str) -> str | None:
        """The name of a secret that `text` holds."""
        return next((name for value, name in self._secrets if value in text), None)

    def restore(self, stored: str) -> str:
        """Undo `exactly` in JSON text, for a conversation that a provider wants back unaltered."""
        for value, name in self._secrets:
            stored = stored.replace(f"[redacted:{name}]", _quoted(value))
            stored = stored.replace(f"[redacted quoted:{name}]", _quoted(_quoted(value)))
        return stored

    def split(self, text: str) -> tuple[str, str]:
        """For streams: what is safe to write now, and an end that more text could turn into a secret."""
        text = self.exactly(text)
        held = max(
            (
                size
                for value, _ in self._secrets
                for size in range(1, len(value) if text[-1:] in value else 0)
                if text.endswith(value[:size])
            ),
            default=0,
        )
        return self(text[: len(text) - held]), text[len(text) - held :]
