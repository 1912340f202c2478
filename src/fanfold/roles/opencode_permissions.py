"""OpenCode's two mappings, `tools` and `permission`. What they leave out is allowed, unless `*` denies it."""

import re
from fnmatch import fnmatchcase
from typing import Any

from fanfold.core.rights import MCP, TOOLS, WRITES, Rule, ToolList
from fanfold.core.text import listing
from fanfold.roles.keys import Unreadable, Warn, boolean, mapping, text, within_limit
from fanfold.roles.tool_lists import EVERYTHING
from fanfold.roles.tool_names import ToolNames

_ANY = ("*", "**", "**/*")
_OWN_NAMES = ("read", "edit", "write", "glob", "grep", "bash", "task", "webfetch", "websearch")
_FILE_TOOLS = {"Read", "Write", "Edit"}

Verdicts = dict[str, bool]
"""Whether calls that match each pattern are allowed."""


def switches(value: Any, tool_names: ToolNames) -> ToolList:
    """In Codex a tool's own table of settings turns it on."""
    given = mapping(value).items()
    table = {
        name: {"*": (name == "web_search" and isinstance(on, dict)) or boolean(on)} for name, on in given
    }
    return _tool_list(table, tool_names)


def permission(value: Any, tool_names: ToolNames, warn: Warn) -> ToolList:
    if value is None:
        raise Unreadable("is empty. Indent its entries under it")
    table: dict[str, Verdicts] = {}
    asked = []
    for name, given in mapping({"*": value} if isinstance(value, str) else value).items():
        table[name] = verdicts = {}
        for pattern, action in (given if isinstance(given, dict) else {"*": given}).items():
            if not isinstance(action, str) or (word := text(action).lower()) not in ("allow", "ask", "deny"):
                raise Unreadable(f"should give {name!r:.60} allow, ask or deny")
            verdicts["*" if pattern in _ANY else pattern] = word == "allow"
            if word == "ask":
                asked.append(name if pattern == "*" else f"{name} {pattern!r}")
        if name == "external_directory" and not all(verdicts.values()):
            warn(
                "external_directory is not applied: an agent writes only in its tree, but may read elsewhere."
            )
    if asked:
        warn(f"Denied, as nobody is there to ask: {listing(asked, 8)}.")
    return _tool_list(table, tool_names)


def _tool_list(table: dict[str, Verdicts], tool_names: ToolNames) -> ToolList:
    within_limit([pattern for verdicts in table.values() for pattern in verdicts])
    if set(table.get("*", ())) - {"*"}:
        raise Unreadable("has patterns under '*'. Put them under a tool's name")
    usual = table.get("*", {}).get("*", True)
    by_tool = _by_tool(table, tool_names)
    allowed = [rule for rule in EVERYTHING if usual and rule.tool not in by_tool]
    denied, narrowed = [], not usual
    for tool, verdicts in by_tool.items():
        rules = {
            Rule(tool, _pattern(tool, pattern)): ok for pattern, ok in verdicts.items() if pattern != "*"
        }
        # Other tools' patterns match a search text or a whole URL, which fanfold's rules cannot.
        if tool not in (*_FILE_TOOLS, "Bash", "Agent"):
            verdicts, rules = {"*": verdicts.get("*", usual) and all(rules.values())}, {}
        if verdicts.get("*", usual):
            allowed.append(Rule(tool))
        elif any(rules.values()):
            allowed += [rule for rule, ok in rules.items() if ok]
            narrowed = True
        else:
            denied.append(Rule(tool))
        denied += [rule for rule, ok in rules.items() if not ok]
    return ToolList(tuple(allowed) if narrowed else None, tuple(denied))


def _by_tool(table: dict[str, Verdicts], tool_names: ToolNames) -> dict[str, Verdicts]:
    """In OpenCode one permission covers `edit`, `write` and `patch`, so each stands in for those left out."""
    named: dict[str, Verdicts] = {}
    implied: dict[str, Verdicts] = {}
    for name, verdicts in table.items():
        matched = [own for own in _OWN_NAMES if "*" in name and name != "*" and fnmatchcase(own, name)]
        for tool in (tool for each in matched or [name] for tool in tool_names.tools(each)):
            direct = not matched and name.lower() not in ("patch", "apply_patch", "multiedit", "list")
            _narrow(named if direct else implied, tool, verdicts)
            if tool in WRITES and (name == "edit" or not all(verdicts.values())):
                _narrow(implied, "Write" if tool == "Edit" else "Edit", verdicts)
    return {tool: verdicts for tool, verdicts in (implied | named).items() if tool in TOOLS or MCP in tool}


def _narrow(table: dict[str, Verdicts], tool: str, verdicts: Verdicts) -> None:
    known = table.setdefault(tool, {})
    known |= {pattern: ok and known.get(pattern, True) for pattern, ok in verdicts.items()}


def _pattern(tool: str, pattern: str) -> str:
    """OpenCode matches a whole path, and its `*` crosses folders."""
    if tool not in _FILE_TOOLS:
        return pattern
    glob = re.sub(r"(^|(?<!\*\*)/)\*(?!\*)", r"\1**/*", pattern)
    return f"/{glob}" if glob.startswith("/") else glob if "/" in glob else f"./{glob}"
