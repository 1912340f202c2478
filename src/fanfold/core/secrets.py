"""Withholding secrets from commands, and keeping them out of what a run stores and shows."""

import json
import os
import re
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from fanfold.core.credentials import without_logins
from fanfold.core.errors import UsageError
from fanfold.core.secret_patterns import holds_secret, is_git_credential, is_named_secret, secrets_in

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

# Wider than what is withheld, since needless redaction costs little. Stored conversations rely on it.
_ALWAYS_REDACTED = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|^(OTEL|ANTHROPIC|OPENAI)_.*HEADERS)$", re.IGNORECASE
)
_ADDRESS = re.compile(r"PROXY$|INDEX|REGISTRY|MIRROR|CHANNEL", re.IGNORECASE)
_FRAGMENT = 20
_FRAMED = re.compile(r"://|-----BEGIN |[; ]\w+=[^=]")
_SHORT, _LONG = 8, 12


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
        if name == "FANFOLD_TOKEN":
            raise UsageError(
                "bad_option", "--env cannot pass FANFOLD_TOKEN: an agent could approve its own task."
            )
        if name not in os.environ and (holds_secret(name) or not re.fullmatch(r"[A-Za-z_]\w*", name)):
            raise UsageError("bad_option", "--env takes the name of one variable, as in: --env DATABASE_URL")
    return {name: os.environ[name] for name in passed if name in os.environ}


def merge_env(
    granted: Mapping[str, str | None], own: Mapping[str, str | None] | None
) -> dict[str, str | None]:
    """`granted`, overridden by a command's `own` variables. They cannot unset a granted model key."""
    merged = {**granted, **(own or {})}
    return merged | {key: granted[key] for key in MODEL_KEYS if key in granted and merged[key] is None}


def _is_path(value: str) -> bool:
    return value.startswith("/") and os.path.lexists(value)


def _quoted(text: str, *, ascii_only: bool = True) -> str:
    return json.dumps(text, ensure_ascii=ascii_only)[1:-1]


def _without_prefixes(text: str, secret: str, mark: str) -> str:
    first, *rests = text.split(secret[:_FRAGMENT])
    shared = (len(os.path.commonprefix([rest, secret[_FRAGMENT:]])) for rest in rests)  # noqa: RUF071
    return mark.join([first, *(rest[size:] for rest, size in zip(rests, shared, strict=True))])


def redact_values(value: Any, redact: Callable[[str], str]) -> Any:
    """JSON values with `redact` applied to each text but the keys."""
    if isinstance(value, dict):
        return {key: redact_values(inner, redact) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact_values(inner, redact) for inner in value]
    return redact(value) if isinstance(value, str) else value


def is_distinctive(value: str) -> bool:
    """Whether `value` is unlikely to stand in text by chance, as a short word or number might."""
    if len(value) >= _LONG:
        return not _is_path(value)
    return len(value) >= _SHORT and bool(
        re.search(r"[A-Za-z]", value) and re.search(r"[\d!#$%&*+?@^]", value)
    )


def secrets_of(name: str, value: str) -> dict[str, str]:
    """What must not be shown of a variable: its value and the passwords in it, each with a label."""
    if not (is_secret(name, value) or _ALWAYS_REDACTED.search(name)):
        return {}
    parts = [part for part in dict.fromkeys(secrets_in(value, loopback=False)) if part != value]
    labelled = {name: value} | {f"{name} secret {number}": part for number, part in enumerate(parts, 1)}
    return {label: secret for label, secret in labelled.items() if is_distinctive(secret)}


_in_projects: Mapping[Path, Mapping[str, str]] = {}
"""By checkout. Replaced, never mutated, so that a `Redactor` in any thread detects a change."""
_registering = threading.Lock()


def register_secrets(checkout: Path, secrets: Mapping[str, str]) -> None:
    """Add a project's secrets, by label, to every `Redactor` of this process, including existing ones."""
    global _in_projects
    with _registering:
        if _in_projects.get(checkout, {}) != secrets:
            _in_projects = {**_in_projects, checkout: secrets}


class _SecretIndex:
    """Secrets, arranged for searching."""

    def __init__(self, variables: Mapping[str, str], projects: Mapping[Path, Mapping[str, str]]) -> None:
        self.projects = projects
        labels: dict[str, str] = {}
        for secrets in (variables, *projects.values()):
            for given, value in secrets.items():
                label = re.sub(r"[^\w ./:@-]", "_", given, flags=re.ASCII)  # It must need no escape in JSON.
                while labels.setdefault(label, value) != value:
                    label += "+"
        self.secrets = sorted(((value, name) for name, value in labels.items()), key=lambda s: -len(s[0]))
        self.marks: dict[str, str] = {}
        """The placeholder for each encoding of a secret. Stored tool arguments are JSON within JSON."""
        for value, name in self.secrets:
            for spelling in (value, _quoted(value), _quoted(value, ascii_only=False)):
                self.marks.setdefault(spelling, f"[redacted:{name}]")
            self.marks.setdefault(_quoted(_quoted(value)), f"[redacted quoted:{name}]")
        self.cuttable = [
            (v, name) for v, name in self.secrets if len(v) > _FRAGMENT and not _FRAMED.search(v)
        ]
        """Secrets whose start or end is redacted too. Not URLs or key files, whose ends are common text."""
        self.starts = {value[:size] for value, _ in self.secrets for size in range(1, _SHORT)}


class Redactor:
    """Replaces each secret from the environment or from `register_secrets` with its label."""

    def __init__(self) -> None:
        self._variables = {
            label: secret
            for name, value in os.environ.items()
            for label, secret in secrets_of(name, value).items()
        }
        self._latest = _SecretIndex(self._variables, _in_projects)

    @property
    def _known(self) -> _SecretIndex:
        if self._latest.projects is not _in_projects:
            self._latest = _SecretIndex(self._variables, _in_projects)
        return self._latest

    def __call__(self, text: str) -> str:
        """Text may be truncated already, so a long prefix or suffix of a secret is redacted too."""
        return self._without_parts(self._without_whole(text))

    def exactly(self, text: str) -> str:
        """For JSON text. A mark that is in it already gets an escape, so that `restore` leaves it alone.

        Otherwise a redacted log that an agent was shown would come back to it with the secret filled in.
        """
        return self._without_whole(text.replace("[redacted", "\\u005bredacted"))

    def found_in(self, text: str) -> str | None:
        """The label of a secret that `text` holds."""
        return next((name for value, name in self._known.secrets if value in text), None)

    def values_in(self, text: str) -> dict[str, str]:
        """Each secret that `text` holds, plainly or escaped as in JSON, with its label."""
        return {
            spelling: name
            for value, name in self._known.secrets
            for spelling in {value, _quoted(value), _quoted(value, ascii_only=False)}
            if spelling in text
        }

    def restore(self, stored: str, passed: Collection[str] | None = None) -> str:
        """Undo `exactly`, for a conversation that a provider wants back unaltered.

        In text that has been parsed since, an agent's own marks have lost their escape. For that, `passed`
        names the variables that the agent is given, and only their secrets are restored.
        """
        if "[redacted" in stored:
            given = passed_on(passed or ()).values()
            for value, name in self._known.secrets:
                if passed is not None and not any(value in each for each in given):
                    continue
                stored = stored.replace(f"[redacted:{name}]", _quoted(value))
                stored = stored.replace(f"[redacted quoted:{name}]", _quoted(_quoted(value)))
        return stored

    def split(self, text: str) -> tuple[str, str]:
        """For streams: what is safe to write now, and an end that more text could turn into a secret."""
        text, known = self._without_whole(text), self._known
        short = range(max(len(text) - _SHORT + 1, 0), len(text))
        cut = next((at for at in short if text[at:] in known.starts), len(text))
        for value, _ in known.secrets:
            at = text.find(value[:_SHORT], max(len(text) - len(value), 0))
            while at >= 0 and not value.startswith(text[at:]):
                at = text.find(value[:_SHORT], at + 1)
            if 0 <= at < cut:
                cut = at
        return self._without_parts(text[:cut]), text[cut:]

    def _without_whole(self, text: str) -> str:
        for spelling, mark in self._known.marks.items():
            text = text.replace(spelling, mark)
        return text

    def _without_parts(self, text: str) -> str:
        for value, name in self._known.cuttable:
            if value[:_FRAGMENT] in text:
                text = _without_prefixes(text, value, f"[redacted part:{name}]")
            if value[-_FRAGMENT:] in text:
                text = _without_prefixes(text[::-1], value[::-1], f"[redacted part:{name}]"[::-1])[::-1]
        return text
