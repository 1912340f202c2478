"""Role files and `--agents` JSON as keys and a prompt, whatever their syntax."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fanfold.formats.settings_file import read_jsonc, read_toml
from fanfold.formats.textfile import TextFile, read_text
from fanfold.roles import frontmatter
from fanfold.roles.keys import KNOWN, Entry, Keys, scalars_as_text, text

MAX_BYTES = 2**20


class NotARole(Exception):
    """The file is something else, such as a README."""


@dataclass(frozen=True, slots=True)
class Document:
    keys: Keys
    prompt: str
    name: str
    """The default, for a role without a `name` key."""
    copilot: bool = False


def stem(path: str) -> str:
    return re.sub(r"(?i)(\.agent|\.chatmode)?\.\w+$", "", path.rpartition("/")[2])


def read_file(path: str) -> TextFile:
    return read_text(path, MAX_BYTES)


def from_file(file: TextFile) -> Document:
    keys, lower = Keys(file.name), file.name.lower()
    if lower.endswith(("/skill.md", ".prompt.md", ".instructions.md")):
        raise NotARole("its name is that of a skill, a prompt or instructions")
    if lower.endswith(".toml"):
        table = scalars_as_text(read_toml(file), file.name)
        keys.fill(Entry(key, _line(file, key), value) for key, value in table.items())
        body = keys.read("prompt", text, "")
    elif parts := frontmatter.split(file):
        head, body = parts
        keys.fill(frontmatter.read_entries(head, keys.warn))
        if "tools" not in keys:
            frontmatter.refuse_stray_limits(head, body)
    else:
        raise NotARole("it does not start with frontmatter between lines of ---")
    if KNOWN.isdisjoint(keys.entries) or (stem(lower) == "readme" and "name" not in keys):
        raise NotARole("it has none of a role's keys, such as name")
    copilot = lower.endswith((".agent.md", ".chatmode.md")) or bool(re.search(r"/\.(github|copilot)/", lower))
    return Document(keys, body.strip(), stem(file.name), copilot)


def from_json(file: TextFile) -> list[Document]:
    """Claude Code's form: each role's keys under its name."""
    documents = []
    for name, given in scalars_as_text(read_jsonc(file), file.name).items():
        if not isinstance(given, dict):
            example = '{"NAME": {"description": "…", "prompt": "…"}}'
            raise file.fault(_line(file, name), f"{name!r:.60} should be an object, as in {example}.")
        keys = Keys(file.name)
        keys.fill(Entry(key, _line(file, name), value) for key, value in given.items())
        documents.append(Document(keys, keys.read("prompt", text, ""), name))
    return documents


def read_table(path: Path) -> dict[str, Any]:
    """An agent CLI's settings."""
    read = read_toml if path.suffix == ".toml" else read_jsonc
    table: dict[str, Any] = scalars_as_text(read(read_text(str(path))), str(path))
    return table


def _line(file: TextFile, key: str) -> int:
    """The line of `key`, by a search: the TOML and JSON parsers keep no positions."""
    starts = (file.text.find(form) for form in (f"\n{key} ", f"\n{key}=", f"\n[{key}", f'"{key}"'))
    return next((file.line_at(start + 1) for start in starts if start >= 0), 1)
