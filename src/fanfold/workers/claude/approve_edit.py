"""Approves a change in the agent's tree that Claude Code calls sensitive.

Usage: `python -I -S approve_edit.py hook|server ROOT free|limited TOOL...`. It is a `PermissionRequest` hook,
or where hooks are off, an MCP server for `--permission-prompt-tool`. A call that a deny rule refuses never
gets here.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def approves(event: Json, root: Path, limited: bool, tools: list[str]) -> bool:
    # A request that comes from an `ask` rule or a hook has no suggestions.
    if event["tool_name"] not in tools or "permission_suggestions" not in event:
        return False
    if event["tool_name"] == "Bash":
        paths = [path for each in event["permission_suggestions"] for path in each.get("directories", ())]
    else:
        paths = [event["tool_input"].get("file_path") or event["tool_input"]["notebook_path"]]
    real = (Path(os.path.realpath(Path(event["cwd"], os.path.expanduser(path)))) for path in paths)  # noqa: PTH111
    return bool(paths) and all(_may_change(path, root, limited) for path in real)


def as_event(request: Json, cwd: Path) -> Json:
    """A prompt tool is not told which paths are in question, so every word of a command counts as one."""
    given, words = request["input"], []
    if not (given.get("dangerouslyDisableSandbox") or re.search("[$`]", given.get("command", ""))):
        with suppress(ValueError):
            words = list(
                shlex.shlex(given.get("command", "").replace("#", "_"), posix=True, punctuation_chars=True)
            )
    suggestions = [{"directories": [word for word in words if word != os.devnull]}]
    return request | {"tool_input": given, "cwd": str(cwd), "permission_suggestions": suggestions}


def _may_change(path: Path, root: Path, limited: bool) -> bool:
    """A limited role may edit the project's settings for Claude Code, but not add any."""
    if not path.is_relative_to(root) or ".git" in map(str.lower, path.relative_to(root).parts):
        return False
    return not (limited and Path(str(path).lower()).match(".claude/settings*.json") and not path.exists())


def _result(method: str, params: Json, decide: Callable[[Json], bool]) -> Json:
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "fanfold", "version": "1"}}
        return about | {"protocolVersion": params["protocolVersion"]}
    if method == "tools/list":
        return {"tools": [{"name": "approve", "inputSchema": {"type": "object"}}]}
    if method != "tools/call":
        return {}
    request = params["arguments"]
    answer: Json = {"behavior": "deny", "message": "Permission was denied, and nobody is there to ask."}
    with suppress(ValueError, OSError):
        if decide(as_event(request, Path.cwd())):
            answer = {"behavior": "allow", "updatedInput": request["input"]}
    return {"content": [{"type": "text", "text": json.dumps(answer)}]}


def main(mode: str, top: str, rights: str, *tools: str) -> None:
    decide = partial(approves, root=Path(top).resolve(), limited=rights == "limited", tools=list(tools))
    if mode == "server":
        for message in map(json.loads, sys.stdin.buffer):
            if "id" in message:
                result = _result(message.get("method"), message.get("params", {}), decide)
                sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}) + "\n")
                sys.stdout.flush()
    elif decide(json.load(sys.stdin)):
        answer = {"hookEventName": "PermissionRequest", "decision": {"behavior": "allow"}}
        json.dump({"hookSpecificOutput": answer}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
