"""A role's `hooks`, in Claude Code's nested form or Copilot's flat one."""

import re
import shlex
import sys
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from fanfold.core.rights import MCP, TOOLS
from fanfold.core.role import Hook, Moment
from fanfold.roles.keys import Unreadable, Warn, canonical, mapping, text, texts
from fanfold.roles.tool_names import ALIASES, ToolNames

_GEMINI: dict[str, Moment] = {
    "beforetool": "before",
    "aftertool": "after",
    "beforeagent": "start",
    "afteragent": "stop",
}
_MOMENTS: dict[str, Moment] = {
    "pretooluse": "before",
    "posttooluse": "after",
    "sessionstart": "start",
    "subagentstart": "start",
    "stop": "stop",
    "subagentstop": "stop",
    "agentstop": "stop",
    **_GEMINI,
}
_OLDER_NAMES = {"Task": ("Agent",), "MultiEdit": ("Edit",), "LS": ("Glob",)}


def read_hooks(value: Any, tool_names: ToolNames, warn: Warn) -> tuple[Hook, ...]:
    hooks = []
    for event, groups in mapping(value).items():
        if not (moment := _MOMENTS.get(canonical(event))):
            if get_close_matches(canonical(event), ["pretooluse", "beforetool"], 1, 0.8):
                raise Unreadable(f"has no event {event!r:.60}. Did you mean 'PreToolUse'?")
            warn(f"Its {event} hooks never run: there is no such event here.")
            continue
        for matcher, given in _handlers(groups):
            if (kind := text(given.get("type")) or "command") != "command":
                if moment == "before":
                    raise Unreadable(f"guards tools with a {kind!r:.60} hook, and only commands can be run")
                warn(f"Its {kind} hook for {event} never runs: only commands can be run.")
                continue
            if "if" in given:
                warn(f"Its hook for {event} runs whatever its `if` says.")
            tools = _matcher(matcher, tool_names) if moment in ("before", "after") else ""
            if tools and "mcp" not in tools and not any(re.fullmatch(tools, tool) for tool in TOOLS):
                warn(f"Its {event} matcher {matcher!r:.60} fits the name of no built-in tool.")
            hooks.append(Hook(moment, _command(given), tools, _seconds(given, canonical(event) in _GEMINI)))
    return tuple(dict.fromkeys(hooks))


def _handlers(groups: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    for group in map(_handler, _listed(groups)):
        matcher = "|".join(texts(group.get("matcher"))).strip()
        for given in _listed(group.get("hooks", group)):
            yield matcher, _handler(given)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _handler(value: Any) -> dict[str, Any]:
    return {"command": value} if isinstance(value, str) else mapping(value)


def _command(given: dict[str, Any]) -> str:
    system = "osx" if sys.platform == "darwin" else "linux"
    command = text(given.get(system) or given.get("command") or given.get("bash"))
    if not command:
        raise Unreadable("has a hook with no command")
    if "args" in given:
        command = shlex.join([command, *texts(given["args"])])
    before = [f"export {shlex.quote(f'{name}={text(to)}')}" for name, to in mapping(given.get("env")).items()]
    before += [f"cd {shlex.quote(text(given['cwd']))} || exit 2"] if given.get("cwd") else []
    return "\n".join([*before, command])


def _seconds(given: dict[str, Any], in_milliseconds: bool) -> float:
    if not (timeout := text(given.get("timeout") or given.get("timeoutSec"))):
        return 60
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", timeout) or not float(timeout):
        raise Unreadable(f"should have a number above 0 in place of the timeout {timeout!r:.60}")
    return float(timeout) / (1000 if in_milliseconds else 1)


def _matcher(matcher: str, tool_names: ToolNames) -> str:
    """Plain names are matched whole. A regular expression may match any part of any of a tool's names."""
    if matcher in ("", "*", ".*"):
        return ""
    if re.fullmatch(r"[\w|, /-]+", matcher):
        words = filter(None, re.split(r"[|, ]", matcher))
        tools = (tool for word in words for tool in tool_names.tools(word) or [word])
        patterns = (f"{tool}(?:__.*)?" if tool.startswith(MCP) else tool for tool in dict.fromkeys(tools))
        return "|".join(patterns).replace("__*", "")
    anywhere = f".*(?:{matcher}).*"
    try:
        pattern = re.compile(matcher)
        re.compile(anywhere)
    except (re.error, RecursionError, OverflowError) as error:
        raise Unreadable(
            f"has the matcher {matcher!r:.60}, which is no regular expression: {error}"
        ) from None
    meant = {
        tool for name, tools in (ALIASES | _OLDER_NAMES).items() if pattern.search(name) for tool in tools
    }
    return "|".join([anywhere, *(tool for tool in TOOLS if tool in meant)])
