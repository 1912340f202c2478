"""The YAML at the top of a Markdown file, which may hold run options, another tool's keys, or both."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from difflib import get_close_matches

from fanfold.core.settings import Settings
from fanfold.core.text import listing, one_line
from fanfold.formats.nodes import Node
from fanfold.formats.textfile import TextFile

START = re.compile(r"\s*+---[ \t]*\n(?=(?>[ \t]*+(?:#.*)?\n)*+([ \t]*)[\w-]+[ \t]*:(?:\s|$))")
END = re.compile(r"^(?:---|\.\.\.)[ \t]*$", re.MULTILINE)
_KEY = re.compile(r"""["']?(\w[\w -]*+)["']?[ \t]*:""")
_SHARED = {"agents", "base", "image", "labels", "memory", "model", "results", "review", "role", "roles"}
"""Options whose names other tools use too."""
_ALIKE = {"agent", "checked", "date", "mode", "reviewed", "reviewer", "reviewers", "rules", "timeline"}
"""Other tools' keys that look like misspelt options."""
_MOST_KEYS = 200


@dataclass(frozen=True, slots=True)
class FrontMatter:
    lines: list[tuple[str, str]]
    """Each with the key that it is part of."""
    body: TextFile
    """The file, with those lines blank."""

    def read(self, keys: Container[str]) -> Node:
        """The rest is not parsed, as other tools allow what YAML does not."""
        from fanfold.formats.yaml_nodes import read_yaml

        text = "\n".join(line if key in keys else "" for key, line in self.lines)
        return next(iter(read_yaml(TextFile(self.body.name, text))), Node({}, 1))

    def options(self) -> tuple[Node | None, list[str]]:
        """The run options, misspelt ones included, and a notice of the other keys."""
        keys = list(dict.fromkeys(key for key, _ in self.lines if key))
        if len(keys) > _MOST_KEYS:
            raise self.body.fault(1, f"The front matter has more than {_MOST_KEYS} keys. Shorten it.")
        meant = {key: _option(key) for key in keys}
        ours = [key for key in keys if meant[key] and (all(meant.values()) or meant[key] not in _SHARED)]
        others = listing([key for key in keys if key not in ours], 10)
        notice = one_line(f"Taken for another tool's front matter, and ignored: {others}.", 300)
        return self.read(ours) if ours else None, [notice] if len(ours) < len(keys) else []


def _option(key: str) -> str:
    name = key.strip().lower().replace("-", "_")[:40]
    close = [] if name in _ALIKE else get_close_matches(name, Settings.model_fields, 1, 0.75)
    return close[0] if close else ""


def front_matter(file: TextFile) -> FrontMatter:
    if not (start := START.match(file.text)):
        return FrontMatter([], file)
    if not (end := END.search(file.text, start.end())):
        raise file.fault(1, "The front matter is never closed. End it with a line of ---.")
    lines, key = [], ""
    for line in file.text[: end.start()].split("\n"):
        if found := _KEY.match(line.removeprefix(start[1])):
            key = found[1]
        lines.append((key, line))
    return FrontMatter(lines, replace(file, text="\n" * (len(lines) - 1) + file.text[end.end() :]))
