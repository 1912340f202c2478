"""`tools` and `disallowedTools` as tool lists, and what two lists allow together."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from fanfold.core.rights import AGENT, MCP, TOOLS, Rule, ToolList
from fanfold.core.text import listing
from fanfold.roles.keys import Unreadable, Warn, names, texts, within_limit
from fanfold.roles.tool_names import ToolNames

EVERYTHING = tuple(map(Rule, (*TOOLS, f"{MCP}*")))
_ENTRY = re.compile(r"([^()]*+)(?:\((.*)\))?", re.DOTALL)
_QUOTES = " \t\"'`\u201c\u201d\u2018\u2019"


def allowing(value: Any, tool_names: ToolNames, warn: Warn) -> ToolList:
    entries = _entries(value, r",\n")
    if "*" in entries or " ".join(entries).lower() in ("all", "all tools"):
        return ToolList()
    rules, unknown = list[Rule](), list[str]()
    for entry in entries:
        # `Read Grep` is two tools, but `no Bash` is none.
        parts = (
            [_rules(word, tool_names) for word in _entries(entry, r"\s;")] if re.search("[ ;]", entry) else []
        )
        found = (
            [rule for part in parts for rule in part] if parts and all(parts) else _rules(entry, tool_names)
        )
        rules = within_limit(rules + found)
        if not found:
            unknown.append(entry)
    if unknown:
        warn(f"Dropped, as no tool here matches: {listing(unknown, 8)}.")
    elif not rules:
        warn("Its list of tools is empty, so it has none. To allow all, leave the key out.")
    return ToolList(tuple(dict.fromkeys(rules)))


def denying(value: Any, tool_names: ToolNames, warn: Warn) -> ToolList:
    rules, unknown = list[Rule](), list[str]()
    for entry in _entries(value, r",;|\s"):
        found = list(EVERYTHING) if entry == "*" else _rules(entry, tool_names)
        name = entry.partition("(")[0]
        if found == [Rule("Read")] and name != entry:  # `Read(*)` denies all file tools, like any pattern.
            found += map(Rule, ("Glob", "Grep", "Edit"))
        if not found and (close := get_close_matches(name[:40].title(), TOOLS, 1, 0.75)):
            raise Unreadable(f"names {name!r:.60}, which is no tool. Did you mean {close[0]!r}?")
        rules = within_limit(rules + found)
        if not found:
            unknown.append(entry)
    if unknown:
        warn(f"Denied to no effect, as no tool here matches: {listing(unknown, 8)}.")
    return ToolList(None, tuple(dict.fromkeys(rules)))


def restricted_to(tool: str, rules: Iterable[Rule]) -> ToolList:
    """Allows every other tool, and `tool` only as far as `rules` do."""
    return ToolList((*(rule for rule in EVERYTHING if rule.tool != tool), *rules))


def intersection(one: ToolList, other: ToolList) -> ToolList:
    """What both lists allow. If they have different patterns for a tool, neither pattern is kept."""
    denied = tuple(dict.fromkeys(one.denied + other.denied))
    if one.allowed is None or other.allowed is None:
        return ToolList(other.allowed if one.allowed is None else one.allowed, denied)
    kept = (
        rule
        for own, limit in ((one.allowed, other), (other.allowed, one))
        for rule in own
        if {None, rule.pattern}.intersection(limit.allowing(widest(rule)))
        or (rule.tool == AGENT and rule.pattern and "*" in limit.allowing(AGENT))
    )
    return ToolList(tuple(dict.fromkeys(kept)), denied)


def widest(rule: Rule) -> str:
    """A tool's name that another rule matches only if it covers all of `rule`'s tools."""
    return rule.tool if rule.names(rule.tool) else f"{rule.tool}__*"


def _rules(entry: str, tool_names: ToolNames) -> list[Rule]:
    if not (match := _ENTRY.fullmatch(entry)):
        raise Unreadable(f"has text after the parentheses of {entry!r:.60}. Put a comma there")
    tools = tool_names.tools(match[1].strip(_QUOTES))
    if match[2] is None:
        return list(map(Rule, tools))
    if not (pattern := match[2].strip()):
        raise Unreadable(f"has nothing in the parentheses of {entry!r:.60}. Give a pattern, or remove them")
    if tools == (AGENT,):
        return [Rule(AGENT, name.strip(_QUOTES)) for name in names(pattern)]
    if tools == ("Edit",) and pattern == "*":
        tools = ("Edit", "Write")
    return [Rule(tool, None if pattern == "*" else pattern) for tool in tools]


def _entries(value: Any, separators: str) -> list[str]:
    """Split outside parentheses. YAML splits `[Agent(a, b)]` at its comma, so lists are joined first."""
    joined = re.sub(r"(?<=\w) \(", "(", ", ".join(texts(value)))
    entries, depth, start = [], 0, 0
    for mark in re.finditer(rf"[(){separators}]", joined):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if depth < 0:
            break
        if not depth and mark[0] != ")":
            entries.append(joined[start : mark.start()])
            start = mark.end()
    if depth:
        raise Unreadable("has a parenthesis without its partner. Close or remove it")
    return within_limit([entry for raw in (*entries, joined[start:]) if (entry := raw.strip(_QUOTES + "[]"))])
