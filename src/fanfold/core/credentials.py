"""Taking the credentials out of a tool's settings file, so that an agent can be given the rest."""

import re
from collections.abc import Iterator

from fanfold.core.secret_patterns import (
    PARAMETER,
    USERINFO,
    holds_secret,
    is_git_credential,
    is_named_secret,
    is_secret_name,
    secrets_in,
)

_SECTION = re.compile(r"""\s*\[+\s*(?P<name>[\w.-]+)(?:"(?:[^"\\]|\\.)*"|[^\]"])*\]+""")
_SETTING = re.compile(
    r"""[\s#;]*+(?:-\s+)?(?P<key>"[^"]*"|'[^']*'|[^\s=]+?)(?:\s*=|:(?=\s|$)|\s+(?=\S))\s*(?P<value>.*)"""
)
_INLINE = re.compile(r"""(?<=[{,])\s*(?P<key>[\w"'-]+)\s*[=:]\s*(?:"(?:[^"\\]|\\.)*"|'[^']*')\s*,?""")
_XML_SECTION = re.compile(r"<(packageSourceCredentials|apikeys|httpHeaders)\b[^>/]*>.*?</\1\s*>", re.S | re.I)
_XML_ELEMENT = re.compile(
    r"<(?P<key>[\w.:-]+)(?:\s[^<>]*)?>(?P<value><!\[CDATA\[.*?\]\]>|[^<]*)</\1\s*>", re.S
)
_XML_ENTRY = re.compile(r"""<\w+\s[^<>]*?\bkey\s*=\s*["'](?P<key>[^"']*)["'][^<>]*?(?:/>|>\s*</\w+>)""")
_XML_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)
_CONDA_TOKEN = re.compile(r"/t/[\w-]{16,}(?=/)")
_PEM = re.compile(r"^-----BEGIN [A-Z ]*PRIVATE KEY.*?^-----END[^\n]*\n?", re.DOTALL | re.MULTILINE)


def without_credentials(text: str) -> str:
    """For INI, git's config, TOML, YAML, Java properties and XML. A URL keeps all but its login."""
    text = without_logins(text)
    if text.lstrip("\ufeff \t\r\n").startswith("<"):
        return _clean_xml(text)
    return _PEM.sub("", "".join(_clean_lines(text.splitlines(keepends=True))))


def without_logins(text: str) -> str:
    """Remove the password or token from each URL. The user in `ssh://git@host` is no secret, and stays."""

    def login(url: re.Match[str]) -> str:
        is_ssh = text.endswith("ssh://", 0, url.start())
        return url[0] if is_ssh and ":" not in url["userinfo"] else ""

    return _CONDA_TOKEN.sub("", USERINFO.sub(login, text))


def _clean_xml(text: str) -> str:
    text = _XML_SECTION.sub("", _XML_COMMENT.sub("", text))
    text = _XML_ENTRY.sub(lambda entry: "" if is_secret_name(entry["key"]) else entry[0], text)
    text = _XML_ELEMENT.sub(lambda it: "" if is_named_secret(it["key"], it["value"]) else it[0], text)
    return _blanked(text)


def _clean_lines(lines: list[str]) -> Iterator[str]:
    section, index = "", 0
    while index < len(lines):
        line, start = lines[index], index
        index += 1
        if header := _SECTION.match(line):
            section = header["name"]
            yield _blanked(header[0])
            line = line[header.end() :]  # Git allows a setting after the header.
        setting = _SETTING.match(line.rstrip())
        if setting and _is_credential(section, setting["key"].strip("\"'"), setting["value"].strip("\"'")):
            index = _end_of_value(lines, start, setting)
            yield "\n" if header else ""
        else:
            yield _blanked(_without_inline(line))


def _is_credential(section: str, key: str, value: str) -> bool:
    if section.lower() == "credential" or key.lower() == "extraheader":
        return True
    if key.lower() == "signingkey" and section.lower() == "user":
        return False
    if not value:  # In YAML, a key such as `"//auth.example.com"` or `secrets` may only head a table.
        return key.lower().endswith(("token", "password", "ident"))
    if key.startswith("BUNDLE_") and re.search(r"__(COM|ORG|IO|NET|DEV)(/.*)?$", key) and "://" not in value:
        return True
    if value.startswith("{"):
        return False
    return is_named_secret(key, value) and (
        not section or is_git_credential(f"{section}.{key}") or "." in key
    )


def _end_of_value(lines: list[str], start: int, setting: re.Match[str]) -> int:
    """The index of the first line after the value that begins at `start`."""
    value, end = setting["value"], start + 1
    closing = next((mark for mark in ('"""', "'''") if value.count(mark) == 1), None)
    if value.startswith("[") and "]" not in value:
        closing = "]"
    if closing:
        return next((index + 1 for index in range(end, len(lines)) if closing in lines[index]), len(lines))
    while end < len(lines) and lines[end - 1].rstrip("\r\n").endswith("\\"):
        end += 1
    is_yaml = "=" not in setting.string[setting.end("key") : setting.start("value")]
    if is_yaml or not value:
        while end < len(lines) and lines[end].strip() and _indent(lines[end]) > _indent(lines[start]):
            end += 1
    return end


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _without_inline(line: str) -> str:
    """For a table on one line, in TOML or YAML."""
    cleaned = _INLINE.sub(lambda pair: "" if is_secret_name(pair["key"]) else pair[0], line)
    return line if cleaned == line else re.sub(r",(\s*\})", r"\1", cleaned)


def _blanked(text: str) -> str:
    """Remove secrets embedded in a longer value, such as `-Dhttp.proxyPassword=…`."""
    text = PARAMETER.sub(lambda found: found[0].removesuffix(found["value"]), text)
    if holds_secret(text):
        for secret in filter(None, secrets_in(text)):
            text = text.replace(secret, "")
    return text
