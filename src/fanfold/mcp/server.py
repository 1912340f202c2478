"""The tools, served over standard input and output."""

import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.options import Options, suggestion
from fanfold.core.text import one_line
from fanfold.core.values import RECEIPTS_CHARS, Json
from fanfold.mcp import arguments
from fanfold.mcp.tools import Tools

_INSTRUCTIONS = (
    "fanfold gives tasks to agents that work in parallel, and merges their changes into one checked branch. "
    "Call spawn, then wait until the status is not running, then read the receipts: their status comes from "
    "diffs and checks, and a summary is only the agent's word. Runs go on if you exit."
)
_READS = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
_STEERS = types.ToolAnnotations(destructive_hint=False, open_world_hint=False)
_STARTS = types.ToolAnnotations(destructive_hint=False, open_world_hint=True)
_TOOLS: dict[str, tuple[type[Options], types.ToolAnnotations]] = {
    "spawn": (arguments.Spawn, _STARTS),
    "status": (arguments.Status, _READS),
    "wait": (arguments.Wait, _READS),
    "read": (arguments.Read, _READS),
    "diff": (arguments.Diff, _READS),
    "send": (arguments.Send, _STARTS),
    "add": (arguments.Add, _STARTS),
    "drop": (arguments.Drop, types.ToolAnnotations(destructive_hint=True, open_world_hint=False)),
    "stop": (arguments.Stop, _STEERS),
    "resume": (arguments.Resume, _STARTS),
    "apply": (arguments.Apply, types.ToolAnnotations(destructive_hint=True, open_world_hint=False)),
}


async def serve(options: dict[str, Any], folder: Path, require_trust: Callable[[], object]) -> None:
    """Serve until the host closes standard input."""
    tools = Tools(options, folder, require_trust)

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe(name) for name in _TOOLS])

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if call.name not in _TOOLS:
                hint = suggestion(call.name, list(_TOOLS))
                raise UsageError("bad_usage", f"There is no tool {one_line(call.name)!r}. {hint}")
            return _result(await getattr(tools, call.name)(_TOOLS[call.name][0].parse(call.arguments or {})))
        except (FanfoldError, OSError) as error:
            return _result(str(error)[:RECEIPTS_CHARS], failed=True)

    server = Server(
        "fanfold",
        version=version("fanfold"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _describe(name: str) -> types.Tool:
    kind, annotations = _TOOLS[name]
    schema = kind.model_json_schema()
    for fields in (schema, *schema["properties"].values()):
        fields.pop("title", None)
    description = " ".join(schema.pop("description").split())
    return types.Tool(name=name, description=description, input_schema=schema, annotations=annotations)


def _result(answer: str | Json, *, failed: bool = False) -> types.CallToolResult:
    text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    text = text.encode(errors="replace").decode()  # A file's name may hold a lone surrogate.
    structured: dict[str, Any] = {} if isinstance(answer, str) else {"structured_content": json.loads(text)}
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed, **structured)
