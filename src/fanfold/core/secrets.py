"""Withholding secrets from commands, and keeping them out of what a run stores and shows."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fanfold.core.credentials import without_logins
from fanfold.core.errors import UsageError
from fanfold.core.secret_patterns import holds_secret, is_git_credential, is_named_secret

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
_ADDRESS = re.compile(r"PROXY$|INDEX|REGISTRY|MIRROR|CHANNEL", re.IGNORECASE)
_FRAGMENT = 20
_SHORTEST = 12  # Anything shorter is likely a placeholder, and an ordinary word in other text.


def is_secret(name: str, value: str) -> bool:
    """Whether a variable looks secret, by its name or by its value."""
    if name == "GIT_CONFIG_PARAMETERS" and any(
        map(is_git_credential, re.findall(r"(?:^| )'([^'=]+)", value))
    ):
        return True
    return is_named_secret(name, value) or holds_secret(value)


def withheld(passed: Collection[str]) -> dict[str, str | None]:
    """The change to the environment that keeps its secrets from commands, but for those `passed` by --env.

    Model keys are left to each worker and check. Most variables are removed. Two kinds are replaced: git
    does not start with a gap in its numbered settings, and an installer without its registry would use the
    public one. A name need not be a shell identifier: npm's hold slashes.
    """
    changes: dict[str, str | None] = {}
    for name, value in os.environ.items():
        if name in passed or name in MODEL_KEYS or name.startswith("GIT_CONFIG_VALUE_"):
            continue
        if name.startswith("GIT_CONFIG_KEY_"):
            partner = name.replace("_KEY_", "_VALUE_")
            setting = os.environ.get(partner, "")
            if partner not in passed and (is_git_credential(value) or holds_secret(f"{value} {setting}")):
                changes |= {name: "fanfold.withheld", partner: "true"}
        elif is_secret(name, value):
            address = without_logins(value)
            changes[name] = address if _ADDRESS.search(name) and not is_secret(name, address) else None
    return changes


def passed_on(passed: Collection[str]) -> dict[str, str]:
    """The variables that --env names and that are set. Raises `UsageError` for what is not a name."""
    for name in passed:
        if assignment := re.match(r"([A-Za-z_]\w*)=", name):
            raise UsageError(
                "bad_option",
                f"--env takes a name and no value. Export {assignment[1]}, then pass: --env {assignment[1]}",
            )
        if name not in os.environ and (holds_secret(name) or not re.fullmatch(r"[A-Za-z_]\w*", name)):
            raise UsageError("bad_option", "--env takes the name of one variable, as in: --env DATABASE_URL")
    return {name: os.environ[name] for name in passed if name in os.environ}


def layered(granted: Mapping[str, str | None], own: Mapping[str, str | None] | None) -> dict[str, str | None]:
    """A place's variables under a command's `own`, which cannot remove a model key that --env passed."""
    merged = {**granted, **(own or {})}
    return merged | {key: granted[key] for key in MODEL_KEYS if key in granted and merged[key] is None}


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
