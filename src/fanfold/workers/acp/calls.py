"""Translating an ACP agent's tool calls to native ones. Only their kind is standard; the rest is a guess."""

import re
import shlex
from pathlib import Path

from fanfold.core.path_view import seen_folder
from fanfold.core.protocols import Assignment
from fanfold.core.rights import TOOLS
from fanfold.core.values import Json
from fanfold.workers.agent_cli.events import MCP_SERVER
from fanfold.workers.agent_cli.shell_reads import Calls, command_calls

_BY_KIND = {
    "read": "Read",
    "edit": "Edit",
    "delete": "Edit",
    "move": "Edit",
    "search": "Grep",
    "execute": "Bash",
    "fetch": "WebFetch",
}
_HARMLESS = ("ToolSearch", "TodoWrite", "todowrite", "write_todos", "update_topic")
_PATHS = ("file_path", "filePath", "notebook_path", "path")
_LINK_TOOL = re.compile(rf"(?:mcp__{MCP_SERVER}__|mcp[._]{MCP_SERVER}[._]|{MCP_SERVER}_)([\w-]+)")


def link_tool(call: Json) -> str | None:
    """The link tool that `call` names, if any. A command's title is ignored, as the model chooses it."""
    if call.get("kind") not in (None, "other") and not (_name(call) or "server" in _input(call)):
        return None
    named = _LINK_TOOL.fullmatch(_name(call) or call.get("title") or "")
    return named[1] if named else None


def native_calls(call: Json, assignment: Assignment) -> Calls:
    """Unknown arguments are left out, so a role with patterns refuses the call."""
    name, kind, given, folder = _name(call), call.get("kind"), _input(call), seen_folder(assignment.place)
    if linked := link_tool(call):
        return [(linked, given)]
    tool = name if name in TOOLS else _BY_KIND.get(kind or "")
    if not tool:
        return (
            [] if kind == "think" or name in _HARMLESS else [(name or call.get("title") or "unnamed", given)]
        )
    if name == "run_shell_command" and result_of(call).startswith(f"[current working directory {folder}]"):
        given = {"command": call.get("title")}  # Gemini CLI gives no arguments.
    if tool == "Bash" and (command := _command(given)):
        cwd = next((given[key] for key in ("cwd", "workdir", "dir_path") if given.get(key)), ".")
        return command_calls(command, folder / str(cwd), assignment)
    if tool in ("Read", "Write", "Edit"):
        return _on_files(tool, call, folder) or [(tool, given)]
    if tool in ("Grep", "WebFetch") and ("query" in given or re.search("web_?search", name)):
        return [("WebSearch", given)]
    return [("Glob" if name in ("glob", "list_directory") else tool, given)]


def result_of(call: Json) -> str:
    if isinstance(output := call.get("rawOutput"), str):
        return output
    blocks = (part.get("content", {}) for part in call.get("content", ()))
    return "\n".join(block["text"] for block in blocks if "text" in block)


def _name(call: Json) -> str:
    """The tool's name. Gemini CLI gives it only as the prefix of the id."""
    return str(call.get("name") or call.get("toolCallId", "").rpartition("__")[0])


def _input(call: Json) -> Json:
    return call["rawInput"] if isinstance(call.get("rawInput"), dict) else {}


def _command(given: Json) -> str | None:
    match given.get("command", given.get("cmd")):
        case str(command):
            return command
        case ["sh" | "bash" | "/bin/sh" | "/bin/bash" | "/bin/zsh", "-c" | "-lc", str(command)]:
            return command
        case list(words):
            return shlex.join(map(str, words))
    return None


def _on_files(tool: str, call: Json, folder: Path) -> Calls:
    given = _input(call)
    diffs = [part for part in call.get("content", ()) if part["type"] == "diff"]
    names = [given[key] for key in _PATHS if isinstance(given.get(key), str)]
    names += [each["path"] for each in (*call.get("locations", ()), *diffs)]
    new = {folder / diff["path"] for diff in diffs if not diff.get("oldText")}
    return [
        ("Write" if path in new and call.get("name") != "Edit" else tool, given | {"file_path": str(path)})
        for path in dict.fromkeys(folder / name for name in names)
    ]
