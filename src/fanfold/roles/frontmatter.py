"""Markdown with YAML frontmatter. Many role files are not valid YAML, and most of those limit tools.

So such a file is read key by key. Dropping its frontmatter would give the role every tool.
"""

import re
from collections.abc import Iterator
from itertools import islice

from fanfold.core.text import inert
from fanfold.formats.textfile import FileError, TextFile
from fanfold.formats.yaml_nodes import read_yaml
from fanfold.roles.keys import KNOWN, LIMITS, MOST_ENTRIES, Entry, Warn, canonical, misspelled_limit

_OPENING = re.compile(r"\s*+-{3,}[^\S\n]*\n")
_CLOSING = re.compile(r"^(?:-{3,}|\.\.\.)[^\S\n]*$", re.MULTILINE)
_LATE = re.compile(r"(?:.*+\n){1,3}-{3,} *\n(?:name|description|tools):")
_KEY = re.compile(r"""( *)["']?([A-Za-z][\w-]{0,60})["']? *[:=] *(.*)""")
_STRAY = re.compile(r"^(?:tools|disallowedTools|permissions?|permissionMode):.*+(?>\n.++)*+\n?\Z", re.M)
_LONE_STAR = re.compile(r"(?m)(^ *(?:- +)?|[\[,] *)\*(?= *(?:[\],:]|$))")
_MOST_LINES = 5_000


def split(file: TextFile) -> tuple[TextFile, str] | None:
    """The frontmatter, on the lines that it has in the file, and the body. None if there is none."""
    if not (opening := _OPENING.match(file.text)):
        if _LATE.match(file.text) and not file.name.lower().endswith("readme.md"):
            raise file.fault(1, "This stands before the frontmatter. Remove it, so that --- comes first.")
        return None
    if not (closing := _CLOSING.search(file.text, opening.end())):
        raise file.fault(file.line_at(opening.end() - 1), "The frontmatter never ends. Close it with ---.")
    head = "\n" * opening[0].count("\n") + file.text[opening.end() : closing.start()]
    if head.count("\n") > _MOST_LINES:
        raise file.fault(1, f"The frontmatter has more than {_MOST_LINES:,} lines. Shorten it.")
    # YAML would take a line that is indented with no-break spaces for a new key.
    return TextFile(file.name, inert(head).replace("\xa0", " ")), file.text[closing.end() :]


def refuse_stray_limits(head: TextFile, body: str) -> None:
    """A `---` line in a long description ends the frontmatter early, and leaves its limits in the body."""
    rule = _CLOSING.search(body, 0, 10_000)
    if rule and "```" not in body[: rule.start()] and _STRAY.search(body[: rule.start()]):
        problem = "This --- ends the frontmatter before its limits. Remove it, or indent it."
        raise head.fault(head.line_at(len(head.text)), problem)


def read_entries(head: TextFile, warn: Warn) -> list[Entry]:
    try:
        return _strictly(head)
    except FileError as error:
        line = error.line
        entries = [_entry(head.name, *block) for block in islice(_blocks(head), MOST_ENTRIES + 1)]
        if not entries:
            raise
    warn(f"The frontmatter is not valid YAML (line {line}), so it was read key by key.")
    return entries


def _strictly(head: TextFile) -> list[Entry]:
    entries = []
    for document in read_yaml(head):
        if not isinstance(document.value, dict):
            raise head.fault(document.line, "The frontmatter should be lines of `key: value`.")
        entries += [Entry(key, node.line, node.plain()) for key, node in document.value.items()]
    return entries


def _blocks(head: TextFile) -> Iterator[tuple[str, int, list[str]]]:
    """Each key, its line, and the lines of its value. Only a known key ends a description."""
    key, start, lines = "", 0, list[str]()
    for number, line in enumerate(head.text.expandtabs(2).split("\n"), 1):
        match = _KEY.match(line)
        prose = canonical(key) == "description"
        if (
            match
            and not match[1]
            and (not prose or canonical(match[2]) in KNOWN or misspelled_limit(match[2]))
        ):
            if key:
                yield key, start, lines
            key, start, lines = match[2], number, [match[3]]
        elif _names_a_limit(line) and canonical(key) not in LIMITS:
            raise head.fault(number, "This looks like a limit. Write it unindented, as `key: value`.")
        elif key:
            lines.append(line)
        elif line.strip() and not line.lstrip().startswith("#"):
            raise head.syntax_fault(number, "The frontmatter should be unindented lines of `key: value`.")
    if key:
        yield key, start, lines


def _names_a_limit(line: str) -> bool:
    match = re.match(r"[\s*-]*+([A-Za-z][\w -]{0,30}?)\**(?: *[:=\uff1a]| +\[| [A-Z]\w+(?:,|$))", line)
    return bool(match and canonical(match[1]) in LIMITS - {"agents"})


def _entry(source: str, key: str, line: int, lines: list[str]) -> Entry:
    raw = "\n".join(lines).strip()
    limit = canonical(key) in LIMITS
    value = "\n".join(lines)
    block = TextFile(
        source, "\n" * (line - 1) + f"{key}: " + (_LONE_STAR.sub(r'\1"*"', value) if limit else value)
    )
    try:
        first, *more = _strictly(block)
        if not more:
            return first
        if limit:
            raise block.fault(more[0].line, f"This line follows {key!r} but is not part of it. Remove it.")
    except FileError:
        # A line of names that is not YAML only for a symbol in it, such as Bash(git commit -m: *).
        if limit and not (canonical(key).endswith("tools") and re.fullmatch(r"(\w|\*\W)[^\n#]*", raw)):
            raise
    raw = re.sub(r"\A[|>][-+]?\s*\n", "", raw)
    return Entry(key, line, raw[1:-1] if len(raw) > 1 and raw[0] == raw[-1] in "\"'" else raw)
