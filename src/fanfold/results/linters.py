"""Reads the findings of ruff, mypy, ESLint and tsc. A reader gives None if its tool is not seen."""

import re

from fanfold.results.tally import Tally

_RULE = r"([A-Z]+\d+|[a-z]+(?:-[a-z0-9]+)*(?=:)|SyntaxError):? (?:\[\*\] )?(.*)"
_AT = r"(?::cell \d+)?:(\d+):\d+"
_RUFF = re.compile(
    rf"\n(?:{_RULE}\n +--> (.+?){_AT}$"
    rf"|([^\s|][^\n|:]*\.(?:pyi?|ipynb|toml|md)){_AT}: (?!error:|note:|warning:){_RULE}"
    r"|Would reformat: (.+)|error: Failed to parse ([^\n:]+):(\d+):\d+: (.*)"
    r"|(Found (\d{1,9}) errors?(?: \(\d+ fixed, (\d{1,9}) remaining\))?\.|All checks passed!)$"
    r"|((\d{1,9}) files? would be reformatted.*|\d+ files? already formatted)$)",
    re.M,
)
_RUFF_UNPARSED = {"invalid-syntax", "SyntaxError", "E999", "E902", "io-error"}

_MYPY_LINE = r"([^\s:][^\n:]*\.pyi?)(?::(\d+))?(?::\d+){0,3}: "
_MYPY_END = r"Found (\d{1,9}) errors? in \d+ files? \((.*)\)$|Success: no issues found in \d+ source files?$"
_MYPY = re.compile(rf"\n(?:{_MYPY_LINE}error:(.*)|{_MYPY_END})", re.M)
_MYPY_WRAPPED = re.compile(rf"(?:\n(?!{_MYPY_LINE}|{_MYPY_END})\S.*){{1,30}}", re.M)
_MYPY_CODE = re.compile(r"\s\[([a-z][a-z-]*)\]$", re.M)

_ESLINT = re.compile(
    r"\n(?:(/.+)(?=\n +\d+:\d+ )| +(\d+):\d+ +(error|warning)  (.*)"
    r"|✖ \d+ problems? \((\d{1,9}) errors?, \d+ warnings?\))"
)

_TSC = re.compile(
    r"\n(?:(?:(\S[^\n:]*?)(?:\((\d+),\d+\):|:(\d+):\d+ -) )?error TS(\d{1,9}): (.*)"
    r"|Found (\d{1,9}) errors?(?: in (?!\d+ files? \().+|\.)$)",
    re.M,
)
# The parser's commonest errors. While there is one, tsc checks no types.
_TSC_SYNTAX = {1002, 1003, 1005, 1010, 1068, 1109, 1110, *range(1124, 1147), 1160, 1161, 1185, 1381, 1382}
_TSC_SYNTAX |= {*range(1434, 1444), 1472, 17002, 17008}


def ruff(text: str) -> Tally | None:
    tally, is_seen, has_end = Tally(), False, False
    checked = unformatted = 0
    for found in _RUFF.finditer(text):
        rule, said, file, line = found.group(1, 2, 3, 4) if found[1] else found.group(7, 8, 5, 6)
        if found[10]:
            tally.cannot_check("ruff", found[10], found[11], found[12], hides_all=False)
        elif found[9] or rule == "unformatted":
            tally.finding("ruff", found[9] or file, None, "unformatted", "File would be reformatted")
            unformatted += 1
        elif rule in _RUFF_UNPARSED:
            tally.cannot_check("ruff", file, line, said, hides_all=False)
            checked += 1
        elif rule:
            if found[1] and (file.endswith(".rs") or rule in ("error", "warning", "note", "help")):
                continue  # rustc and ty draw theirs alike.
            tally.finding("ruff", file, line, rule, said)
            checked += 1
        elif found[13]:
            if found[14] and not (checked or found[15]):
                continue  # tsc ends with the same words.
            tally.complete &= checked == int(found[15] or found[14] or 0)
            checked, has_end = 0, True
        else:  # The formatter does not count the files that it cannot parse.
            tally.complete &= unformatted == int(found[17] or 0)
            checked, unformatted, has_end = 0, 0, True
        is_seen = is_seen or has_end or not found[5] or "`" in said  # flake8 prints the concise form too.
    only_unparsed = all(each.kind == "suite" for each in tally.by_id.values())
    tally.complete &= not unformatted and (not checked or only_unparsed)
    return tally if is_seen else None


def mypy(text: str) -> Tally | None:
    if ": error:" not in text and "Success: no issues" not in text:
        return None
    tally, is_seen = Tally(), False
    errors: list[tuple[str, str, str, str]] = []

    def add(*, is_blocked: bool) -> None:
        for file, line, code, said in errors:
            if is_blocked:
                tally.cannot_check("mypy", file, line, said, hides_all=True)
            else:
                tally.finding("mypy", file, line, code, said)
        errors.clear()

    for found in _MYPY.finditer(text):
        file, line, said, total, note = found.groups()
        if file:
            if not _MYPY_CODE.search(said) and (wrapped := _MYPY_WRAPPED.match(text, found.end())):
                said += wrapped[0]
            code = _MYPY_CODE.search(said)
            errors.append(
                (file, line, code[1] if code else "", " ".join(said[: code and code.start()].split()))
            )
            is_seen = is_seen or bool(code)
        else:
            is_seen = True
            tally.complete &= len(errors) == int(total or 0)
            add(is_blocked="prevented" in (note or ""))
    tally.complete &= not errors
    add(is_blocked=False)
    return tally if is_seen else None


def eslint(text: str) -> Tally | None:
    """Warnings fail only when they are over --max-warnings."""
    tally, file, errors, is_open = Tally(), "", 0, False
    if (crash := text.find("\nOops! Something went wrong! :(\n\nESLint")) >= 0:
        tally.stopped("eslint", text[crash : crash + 600])
    counts_warnings = "\nESLint found too many warnings" in text
    for found in _ESLINT.finditer(text):
        path, line, severity, rest, total = found.groups()
        if path:
            file = path
        elif severity and file:
            said, _, rule = rest.strip().rpartition("  ")
            is_open, errors = True, errors + (severity == "error")
            if rest.lstrip().startswith("Parsing error:"):
                tally.cannot_check("eslint", file, line, rest.strip(), hides_all=False)
            elif severity == "error" or counts_warnings:
                tally.finding("eslint", file, line, rule if said else "", said.strip() or rule)
        elif total and is_open:
            tally.complete &= errors == int(total)
            errors, is_open = 0, False
    tally.complete &= not is_open
    return tally if tally.by_id or (file and "\n✖ " in text) else None


def tsc(text: str) -> Tally | None:
    """Only the --pretty form ends with a total."""
    if "error TS" not in text:
        return None
    tally, pretty, placeless = Tally(), 0, 0
    for found in _TSC.finditer(text):
        file, line, pretty_line, code, said, total = found.groups()
        if total:
            tally.complete &= not pretty or pretty + placeless == int(total)
            pretty = placeless = 0
            continue
        pretty, placeless = pretty + bool(pretty_line), placeless + (not file)
        if not file or file.endswith(".json") or int(code) in _TSC_SYNTAX:
            tally.cannot_check("tsc", file or "", line or pretty_line, f"TS{code} {said}", hides_all=True)
        else:
            tally.finding("tsc", file, line or pretty_line, f"TS{code}", said)
    tally.complete &= not pretty
    return tally if tally.by_id else None
