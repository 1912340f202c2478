"""Claude Code's `PermissionRequest` hook: approves a change in the agent's tree that it calls sensitive.

Usage: `python -I -S approve_edit.py ROOT free|limited TOOL...`. With no answer the call is refused. One that
a deny rule refuses never gets here.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any


def approves(event: dict[str, Any], root: Path, limited: bool, tools: list[str]) -> bool:
    # A request that comes from an `ask` rule or a hook has no suggestions.
    if event["tool_name"] not in tools or "permission_suggestions" not in event:
        return False
    if event["tool_name"] == "Bash":
        paths = [path for each in event["permission_suggestions"] for path in each.get("directories", ())]
    else:
        paths = [event["tool_input"].get("file_path") or event["tool_input"]["notebook_path"]]
    real = (Path(os.path.realpath(Path(event["cwd"], Path(path).expanduser()))) for path in paths)
    return bool(paths) and all(_may_change(path, root, limited) for path in real)


def _may_change(path: Path, root: Path, limited: bool) -> bool:
    """A limited role may edit the project's settings for Claude Code, but not add any."""
    if not path.is_relative_to(root) or ".git" in map(str.lower, path.relative_to(root).parts):
        return False
    return not (limited and Path(str(path).lower()).match(".claude/settings*.json") and not path.exists())


if __name__ == "__main__":
    top, rights, *names = sys.argv[1:]
    if approves(json.load(sys.stdin), Path(top).resolve(), rights == "limited", names):
        answer = {"hookEventName": "PermissionRequest", "decision": {"behavior": "allow"}}
        json.dump({"hookSpecificOutput": answer}, sys.stdout)
