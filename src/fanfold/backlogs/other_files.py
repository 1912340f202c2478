"""Files that are no list of tasks. Each is refused, with the command that would take it."""

import csv
import re
import shlex
import shutil
from collections.abc import Iterator
from itertools import islice, pairwise

from fanfold.backlogs.items import Document
from fanfold.core.text import one_line
from fanfold.formats import json_nodes
from fanfold.formats.textfile import MAX_BYTES, TextFile

_Lines = list[tuple[int, str]]

_LINES, _LINE_CHARS = 300, 2_000
"""How much of a file is looked at."""
_FIX = "To mend what it reports, name the command that wrote it: fanfold fix --check CMD"
_MAP = "To run a task for each {}: fanfold map {} --from {{file}}"
_TASK = 'To have an agent work from it, name it in a task: fanfold run -t "… {file} …"'
_MERGE = "Commit it on a branch, and then: fanfold merge BRANCH"

_REPORT_KEYS = re.compile(
    r'"(?:ruleId|numFailedTests|testResults|noqa_row|errorCount|message-id|nodeid|generalDiagnostics)"\s*:'
    r'|"Action"\s*:\s*"\w+"\s*,\s*"Package"|"runs"\s*:\s*\[\s*\{\s*"tool"|sarif[\w.-]*\.json"'
)
_STARTS = [
    ("a test or lint report", _FIX, r"(?s:<.*?)??<(?:test-?(?:suites?|run)|TestRun|checkstyle|assemblies)\b"),
    ("HTML", _TASK, r"(?i:<!doctype html|<html\b|<head>|<body\b)"),
    ("XML", _TASK, r"<\?xml\b"),
    ("a diff", _MERGE, r"diff -|From [0-9a-f]{40} |Index: \S+\n===|--- \S.*\n\+\+\+ |@@ -\d"),
    ("source code", _TASK, r"#! ?/|<\?php"),
    ("a settings file", _TASK, r"(?>[#;].*+|\s)*+\[[^\n=]*\]\n(?>[#;].*+|\s)*+[\w.\"-]+ *="),
]
_KINDS = [
    # Each has what one line is enough to tell it by, and what a share of its lines must be like otherwise.
    (
        "a test or lint report",
        _FIX,
        r"TAP version \d|1\.\.\d+$|=+ (?:test session starts|FAILURES|short test summary info) =|--- FAIL: "
        r"|[= ]*\d+ (?:passed|failed)\b.* in [\d.]+s|Ran \d+ tests? in |test result: \w+\. \d"
        r"|Tests: +\d+ \w+, "
        r"| +\d+:\d+ +(?:error|warning)  | *--> \S+:\d+:\d+$|Found \d+ errors?(?:\.$| in \d)|\*{5,} Module ",
        r"(?:not )?ok \d|(?:FAILED|ERROR|PASSED) \S+::|\S+::\S+ (?:FAILED|PASSED)|(?:ok|FAIL) *\t"
        r"|\S+\.\w+(?::\d+:\d+:? |\(\d+,\d+\): |:\d+: (?:error|warning|note|\[?[A-Z]+\d+)\b)",
        0.5,
    ),
    ("a diff", _MERGE, r"diff --git a/|@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@", "", 1),
    (
        "a log",
        _TASK,
        r"Traceback \(most recent call last\):$|\s+at \S+ ?\(\S+:\d+(?::\d+)?\)$|commit [0-9a-f]{40}\b",
        r"(?:time=\"?|\[)?(?:\d{4}[-/]\d\d[-/]\d\d[T ]|\w{3} +\d\d? )?\d\d:\d\d:\d\d"
        r"|\S+ \S+ \S+ \[\d\d/\w{3}/"
        r"|\[?(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|FATAL)[]: ]|npm (?:ERR!|WARN|error) ",
        0.5,
    ),
    (
        "source code",
        _TASK,
        r"(?:async )?def \w+\(.*[(:]$|#include [<\"]|from [\w.]+ import [\w(*, ]+$"
        r"|(?:fi|esac)$|\s*do$|.*; (?:do|then)$|\s*[})\]]+[;,]?$|(?:pub )?(?:use|mod) [\w:*]+;$"
        r"|(?:import|export) .* from [\"']|(?:CREATE|ALTER|DROP) (?:TABLE|INDEX|EXTENSION|OR REPLACE) ",
        r"\s*(?:import (?:[\w.]+(?: as \w+)?;?$|.*[\"'];?$)|package [\w.]+;?$|class \w+(?:\(.*\))?:$"
        r"|(?:export )?(?:const|let|var) \w+ ?[=:]|[\w.]+\(.*\)$|// |/\*|end$"
        r"|(?:SELECT|FROM|WHERE|INSERT INTO|RUN|COPY|WORKDIR) )"
        r"|\s+(?:return\b|.*;$)|.*(?:\{|\);)$",
        0.4,
    ),
    (
        "a settings file",
        _TASK,
        "",
        r"\s*(?:\[+[\w.:\"' -]+\]+$|[\w.\"-]+ += |[\w.-]+=(?:\S*|\"[^\"]*\")$)",
        0.5,
    ),
    (
        "HTML or XML",
        _TASK,
        r"\s*</(?:div|form|ul|table|p|script)>$",
        r"\s*</?[A-Za-z][\w:.-]*(?:\s[^<>]*)?/?>(?:.*>)?$",
        0.6,
    ),
]
_SUFFIXES = {
    "source code": ".py .js .mjs .jsx .ts .tsx .go .rs .java .kt .c .h .cpp .cs .rb .php .swift .css .sql",
    "a settings file": ".toml .ini .cfg",
    "HTML or XML": ".html .htm .xml",
    "a log": ".log",
}
_RELEASE = re.compile(r"## \[?(?:[Vv]ersion |v)?\d+\.\d+\.\d+\]?\s*(?:$|[-/(\u2013\u2014])")
_JOINING = {"a", "an", "and", "any", "as", "by", "in", "is", "of", "or", "that", "the", "this", "to", "with"}
_BOX = re.compile(r"[\s>]*(?:(?:[-*+]|\d+[.)])\s+)?\[[ xX]\]\*?\s")
_ITEM = re.compile(r"(?:[-*+•]|\d+[.)])\s")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[ |:-]+$")
_COLUMN_NAME = re.compile(r"(?:[^\W\d]|#)[\w#/()%.?-]*(?: [\w#/()%.?]+){0,2}")


def refuse(document: Document) -> None:
    """Raises unless `document` may be a list of tasks, in prose or as commands."""
    file = document.file
    for line, kind, advice in _verdicts(file):
        name = "-" if file.name == "<stdin>" else shlex.quote(file.name)
        raise file.fault(
            line, f"This seems to be {kind}, not a list of tasks. {advice.replace('{file}', name)}"
        )


def _verdicts(file: TextFile) -> Iterator[tuple[int, str, str]]:
    """The line that shows what it is, that, and what to do. The surest comes first."""
    start = file.text.lstrip()[: 10 * _LINE_CHARS]
    first = file.line_at(file.text.find(start[:1]))
    if file.suffix in json_nodes.SUFFIXES or json_nodes.looks_like_json(start):
        if _REPORT_KEYS.search(start):
            yield first, "a test or lint report", _FIX
        key = re.search(r'\[\s*\{\s*"([\w -]+)"', start) or re.match(r'\{\s*"([\w -]+)".*\}\n\{', start)
        yield first, "JSON data", _for_each("entry", key[1] if key else "item")
    yield from ((first, kind, advice) for kind, advice, sign in _STARTS if re.match(sign, start))
    lines = list(islice(_outside_code(file), _LINES))
    if file.suffix in (".csv", ".tsv") and not any(_BOX.match(text) for _, text in lines[:1]):
        line, column = _table(file, is_certain=True) or (first, "COLUMN")
        yield line, "a table", _for_each("row", column)
    if not any(_BOX.match(text) for _, text in lines):
        yield from _by_lines(file, lines)
    yield from (
        (first, kind, _TASK) for kind, suffixes in _SUFFIXES.items() if file.suffix in suffixes.split()
    )


def _by_lines(file: TextFile, lines: _Lines) -> Iterator[tuple[int, str, str]]:
    body = [(number, text) for number, text in lines if not text.lstrip().startswith(("# ", "##", "<!--"))]
    items = sum(bool(_ITEM.match(text)) for _, text in body)
    has_sections = any(text.startswith("## ") for _, text in lines)
    is_one_table = sum(bool(_TABLE_RULE.match(text)) for _, text in body) == 1
    if not items and (not has_sections or (is_one_table and all("|" in text for _, text in body))):
        for (number, header), (_, below) in pairwise(body):
            if _TABLE_RULE.match(below):
                yield number, "a table", _for_each("row", header.strip("| ").partition("|")[0].strip())
    headings = [(number, text) for number, text in lines if text.startswith("## ")]
    releases = [number for number, text in headings if _RELEASE.match(text)]
    if len(releases) > max(1, len(headings) / 2):
        yield releases[0], "a changelog", _TASK
    # A task in a list or a section may quote anything.
    if not body or has_sections or 3 * items >= sum(not text[0].isspace() for _, text in body) > 0:
        return
    for kind, advice, sure, usual, share in _KINDS:
        found = [number for number, text in body if sure and re.match(sure, text)]
        alike = [number for number, text in body if usual and re.match(usual, text)]
        if found or len(alike) >= share * len(body):
            yield min(found + alike), kind, advice
    wrapped = [number for (number, a), (below, b) in pairwise(body) if below == number + 1 and _runs_on(a, b)]
    if len(wrapped) > max(3, len(body) / 3):
        yield wrapped[0], "running text", _TASK
    if table := _table(file, is_certain=False):
        yield table[0], "a table", _for_each("row", table[1])


def _runs_on(line: str, below: str) -> bool:
    """Whether a sentence was wrapped here. Tasks seldom begin or end with such words, and commands never."""
    words, first = line.lower().split(), below.split()[0].lower()
    is_full = 55 <= len(line) <= 100 and line[-1] not in ".!?:"
    return is_full and (line.endswith(",") or not _JOINING.isdisjoint([words[-1], first]))


def _outside_code(file: TextFile) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, and in neither a code fence nor front matter."""
    closer = ""
    for number, line in enumerate(islice(file.lines(), 20 * _LINES), 1):
        text = line[:_LINE_CHARS].rstrip()
        if closer:
            closer = "" if text.lstrip().startswith(closer) else closer
        elif opener := re.match(r"\s*(`{3,}(?!.*`)|~{3,})" if number > 1 else r"(---$|```+|~~~+)", text):
            closer = opener[1]
        elif text:
            yield number, text


def _table(file: TextFile, *, is_certain: bool) -> tuple[int, str] | None:
    """Its header's line and first column. Most rows below the header must be as wide."""
    csv.field_size_limit(MAX_BYTES)
    lines = list(islice(file.lines(), _LINES))
    for separator in "\t,;|":
        reader = csv.reader(lines, delimiter=separator)
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
        top = next((index for index, (_, row) in enumerate(rows[:6]) if sum(map(bool, row)) > 1), None)
        if top is None:
            continue
        (line, header), below = rows[top], [row for _, row in rows[top + 1 :]]
        alike = sum(len(row) == len(header) for row in below)
        is_even = alike >= max(1, top, 0.7 * len(below))
        if is_certain or (is_even and _are_cells([header, *below], separator)):
            return line, next(filter(None, header)).strip()
    return None


def _are_cells(rows: list[list[str]], separator: str) -> bool:
    """Prose has a space after its commas, and commands begin with a program."""
    names = [name.strip() for name in rows[0] if name.strip()]
    if separator == "\t":
        return not _ITEM.match(rows[0][0] + " ")
    words = [next(iter(row[0].split()), "") for row in rows[:10]]
    if all(word in ("cd", "export", "for", "if", "exit") or shutil.which(word) for word in words):
        return False
    if any(name.startswith(" ") for name in rows[0]):
        return len(rows) > 2 and all(_COLUMN_NAME.fullmatch(name) and " " not in name for name in names)
    is_short = len(names[0].split()) <= (1 if len(names) == 2 else 2) and words[0] != words[1]
    return is_short and (len(names) > 2 or all(map(_COLUMN_NAME.fullmatch, names)))


def _for_each(what: str, column: str) -> str:
    column = one_line(column, 40) if re.fullmatch(r"[\w #/().-]+", column) else "COLUMN"
    return _MAP.format(what, f'"… {{{column}}} …"')
