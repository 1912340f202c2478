"""Tool names of five ecosystems, as rules in the native tools' names."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fanfold.core.rights import MCP, Rule

# A name is here only if its tool can do all that the native one can: `runTests` is no shell.
_NAMES = {
    ("Read",): "read read_file read_many_files readFile view",
    ("Write",): "write write_file createFile",
    ("Edit",): "edit MultiEdit replace str_replace replace_string_in_file",
    ("Write", "Edit"): "patch apply_patch editFiles str_replace_editor",
    ("Glob",): "glob LS list list_directory list_dir fileSearch",
    ("Grep",): "grep grep_search search_file_content textSearch",
    ("Glob", "Grep"): "search",
    ("Read", "Glob", "Grep"): "codebase",
    ("Bash",): "bash shell run_shell_command execute powershell runCommands runInTerminal exec_command",
    ("WebFetch",): "webfetch fetch fetch_webpage",
    ("WebSearch",): "websearch google_web_search",
    ("WebFetch", "WebSearch"): "web",
    ("Agent",): "agent task custom-agent runSubagent invoke_agent spawn_agent",
}
_TOOL_SETS = {
    "agent",
    "browser",
    "edit",
    "execute",
    "new",
    "read",
    "runcommands",
    "runtasks",
    "search",
    "vscode",
    "web",
}


def _plain(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


ALIASES = {alias: tools for tools, aliases in _NAMES.items() for alias in aliases.split()}
_NATIVE = {_plain(alias): tools for alias, tools in ALIASES.items()}


def mcp_rule(server: str, tool: str = "*") -> Rule:
    """In the characters that a server's tools are offered in."""
    return Rule(re.sub(r"[^A-Za-z0-9_*-]", "_", f"{MCP}{server}__{tool}"))


@dataclass(frozen=True, slots=True)
class ToolNames:
    servers: Callable[[], Iterable[str]]
    """The MCP servers that are defined. Only their names tell where `my_db_query` divides."""
    copilot: bool = False

    def tools(self, name: str) -> tuple[str, ...]:
        """The native or MCP tools that `name` means. Empty if fanfold has no such tool."""
        if self.copilot and name.lower() in ("edit", "edit/*"):
            return ("Write", "Edit")
        if native := _NATIVE.get(_plain(name)):
            return native
        if name.startswith(MCP):
            return (re.sub(r"[^A-Za-z0-9_*-]", "_", name),)
        group, slash, tool = name.rpartition("/")
        if group.lower() in _TOOL_SETS:
            return (
                ("WebSearch",) if name == "web/search" else _NATIVE.get(_plain(tool.strip("*") or group), ())
            )
        if slash:
            return (mcp_rule(group, tool).tool,) if group and tool else ()
        return (f"{MCP}*",) if name == "mcp_*" else self._of_a_server(name)

    def _of_a_server(self, name: str) -> tuple[str, ...]:
        """Gemini's `mcp_SERVER_TOOL`, OpenCode's `SERVER_TOOL`, or Copilot's `SERVER`."""
        for server in sorted(self.servers(), key=len, reverse=True):
            for rest in (name, name.removeprefix("mcp_")):
                if rest in (server, f"{server}*") or rest.startswith(f"{server}_"):
                    return (mcp_rule(server, rest.removeprefix(server).lstrip("_") or "*").tool,)
        return ()
