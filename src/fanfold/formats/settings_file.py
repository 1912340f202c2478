"""Settings files, ours and other programs', as tables of values: TOML, and JSON with comments."""

import json
import re
import tomllib

from fanfold.core.values import Json
from fanfold.formats.textfile import MAX_NESTING, TOO_DEEP, TextFile

_TOML_TEXT = re.compile(
    r'"""(?>[^"\\]++|\\.|"(?!""))*+"*+|'
    r"'''(?>[^']++|'(?!''))*+'*+|"
    r""""(?>[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?<![\w-])(?>[\w-]++[ \t]*+\.[ \t]*+){{{MAX_NESTING}}}")
_MOST_BITS = 4_000  # Python refuses to print a number that is much longer.
_LONG_NUMBER = "A number is too long. Put it in quotes."
_CLEARER = {
    "Invalid encoding in string.": "A string holds a line break or a tab, or its quote is not closed",
    "Unspecific syntax error.": "A comment is not closed, or a / stands alone",
}


def read_toml(file: TextFile) -> Json:
    # tomllib's memory grows with the square of a dotted key's length: 60 kB take gigabytes.
    bare = _TOML_TEXT.sub(lambda match: "_" + "\n" * match[0].count("\n"), file.text)
    if key := _LONG_KEY.search(bare):
        raise file.fault(bare.count("\n", 0, key.start()) + 1, TOO_DEEP)
    try:
        table = tomllib.loads(file.text)
    except RecursionError:
        raise file.fault(1, TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        number = re.match(r"line (\d+)", place)
        line = int(number[1]) if number else file.line_at(len(file.text.rstrip()))
        advice = 'Give each option once, as key = "text", key = 8 or key = true.'
        raise file.syntax_fault(line, f"Not valid TOML: {cause}. {advice}") from None
    except ValueError:
        raise file.fault(1, _LONG_NUMBER) from None
    _check_limits(file, table)
    return table


def read_jsonc(file: TextFile) -> Json:
    """An object, with the comments and trailing commas that editors allow. Nothing at all is an empty one."""
    try:
        table = json.loads(file.text, strict=False)  # Only `json` takes line breaks in strings.
    except (ValueError, RecursionError):
        table = _with_comments(file)
    if not isinstance(table, dict):
        raise file.fault(1, "This should be a JSON object, in braces.")
    _check_limits(file, table)
    return table


def _with_comments(file: TextFile) -> object:
    import rapidjson

    data = file.text.rstrip().encode(errors="replace")
    try:
        return rapidjson.loads(data, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)
    except RecursionError:
        raise file.fault(1, TOO_DEEP) from None
    except rapidjson.JSONDecodeError as error:
        place, _, cause = str(error).removeprefix("Parse error at offset ").partition(": ")
        if cause == "The document is empty.":
            return {}
        cause = _CLEARER.get(cause, cause.removesuffix("."))
        lines = data[: int(place)].decode(errors="ignore").split("\n")
        problem = f"Not valid JSON: {cause} (column {len(lines[-1]) + 1})."
        raise file.syntax_fault(len(lines), problem) from None
    except ValueError:
        raise file.fault(1, _LONG_NUMBER) from None


def _check_limits(file: TextFile, value: object, depth: int = 0) -> None:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise file.fault(1, _LONG_NUMBER)
    if isinstance(value, dict | list):
        if depth == MAX_NESTING:
            raise file.fault(1, TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            _check_limits(file, inner, depth + 1)
