"""Reading the events of OpenCode and of fanfold's plugin for it, and answering the plugin."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from fanfold.core.path_view import seen_folder
from fanfold.core.text import one_line
from fanfold.core.values import Json, Reason, Usage
from fanfold.models.prices import price
from fanfold.workers.agent_cli.events import MCP_SERVER, counted, session_id
from fanfold.workers.agent_cli.shell_reads import Calls
from fanfold.workers.agent_cli.staged_events import StagedReader, renamed

TOOLS = {
    "read": ("Read",),
    "glob": ("Glob",),
    "grep": ("Grep",),
    "write": ("Write",),
    "edit": ("Edit",),
    "apply_patch": ("Write", "Edit"),
    "bash": ("Bash",),
    "webfetch": ("WebFetch",),
    "websearch": ("WebSearch",),
}
CONFIGS = ("opencode.json", "opencode.jsonc")
_ARGUMENTS = {
    "filePath": "file_path",
    "oldString": "old_string",
    "newString": "new_string",
    "replaceAll": "replace_all",
    "include": "glob",
}
_PATCHED = re.compile(r"(?m)^(?>[^\S\n]|\ufeff)*+\*\*\* (Add File|Update File|Delete File|Move to):(.*)")
_PADDING = re.compile(r"^[\s\ufeff]+|(?<![\s\ufeff])[\s\ufeff]+$")
_LINK_TOOLS = f"{MCP_SERVER}_"
_UNREACHED = "Cannot connect"
_REFUSED = re.compile(r"rejected permission|specified a rule which prevents|unavailable tool|is not on offer")


def native(tool: str, given: Json, folder: Path) -> Calls:
    """A tool that has no native equivalent keeps its name."""
    if tool == "apply_patch":
        patch = str(given.get("patchText"))
        return [
            (
                "Write" if action in ("Add File", "Move to") else "Edit",
                {"file_path": str(folder / _PADDING.sub("", path)), "patch": patch},
            )
            for action, path in _PATCHED.findall(patch)
        ]
    arguments = renamed(given, _ARGUMENTS)
    if isinstance(path := arguments.get("file_path"), str):
        arguments["file_path"] = str(folder / path)
    return [(TOOLS.get(tool, (tool,))[0], arguments)]


@dataclass
class OpenCodeReader(StagedReader):
    obeyed = (".opencode", *CONFIGS)

    _plugged: bool = False
    _provider: str | None = None
    _said: list[str] = field(default_factory=list)
    _usage: Usage = field(default_factory=Usage)
    _running: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.link.answer_hooks(self._answer)

    def read(self, event: Json) -> None:
        match event["type"]:
            case "fanfold_ready":
                self._plugged = True
            case "fanfold_asking":
                self.model, self._provider = event["model"], event["provider"]
                folder, session = str(seen_folder(self.stage)), session_id(event["sessionID"])
                self.note(session=session, sessions=self.stage.sessions.name, folder=folder)
            case "fanfold_retry":
                wait = max(0, event["next"] / 1000 - time.time())
                self.link.log(said := f"API error on try {event['attempt']}: {event['message']}\n")
                self.link.doing(one_line(said))
                if _UNREACHED not in said:  # It does not give the status, but retries little else.
                    self.refused(wait)
            case "fanfold_out_of_turns":
                self.stop(self.out_of_turns())
            case "fanfold_calling":
                self._running.add(event["callID"])
                self.began(self._calls(event["tool"], event["args"]))
            case "step_start":
                self.progressed()
                self.link.doing("Thinking")
                self._said = []
                if not self._plugged:
                    self.stop(
                        Reason("no_plugin", "opencode did not load fanfold's plugin, so it has no tools.")
                    )
            case "text":
                self._said.append(event["part"]["text"])
                self.link.log(f"{self._said[-1]}\n")
            case "tool_use":
                self._returned(event["part"])
            case "step_finish":
                self._finished(event["part"])
            case "error":
                self._failed(event["error"])

    def _calls(self, tool: str, arguments: Json) -> Calls:
        if tool.startswith(_LINK_TOOLS):
            return [(tool.removeprefix(_LINK_TOOLS), arguments)]
        if tool == "invalid":  # What it makes of a call that it cannot take.
            tool, arguments = str(arguments.get("tool")), {}
        return native(tool, arguments, seen_folder(self.stage))

    def _returned(self, part: Json) -> None:
        tool, state = part["tool"], part["state"]
        calls = self._calls(tool, state["input"])
        if part["callID"] not in self._running:
            self.began(calls)
        self._running.discard(part["callID"])
        text = str(state.get("output") or state.get("error") or "")
        unmade = state["status"] == "error" or tool == "invalid"
        failed = unmade or (state.get("metadata") or {}).get("exit", 0) != 0
        refused = unmade and bool(_REFUSED.search(text))
        self.ended([] if tool.startswith(_LINK_TOOLS) else calls, text, failed=failed, refused=refused)

    def _finished(self, step: Json) -> None:
        tokens, cache = step["tokens"], step["tokens"]["cache"]
        given, output = (
            tokens["input"] + cache["read"] + cache["write"],
            tokens["output"] + tokens["reasoning"],
        )
        # It gives 0 under a subscription, and for a model whose price it does not know.
        cost = step["cost"] or price(
            self.model or "",
            input_tokens=given,
            output_tokens=output,
            cache_read_tokens=cache["read"],
            cache_write_tokens=cache["write"],
            provider=self._provider,
        )
        self._usage += counted(given, output, cost)
        self.link.spent(self._usage)
        self.error = None  # It compacts a conversation that was too long, and goes on.
        self.answer = None if step["reason"] == "tool-calls" else "\n\n".join(self._said)

    def _failed(self, error: Json) -> None:
        data = error.get("data") or {}
        status = f" (HTTP {data['statusCode']})" if data.get("statusCode") else ""
        unknown_user = " [authentication failed]" if error["name"] == "ProviderAuthError" else ""
        words = str(data.get("message") or error["name"])
        self.error = f"{words}{status}{unknown_user}{' [connection failed]' if _UNREACHED in words else ''}"
        self.refusal(self.error)

    async def _answer(self, event: Json) -> Json:
        calls = native(event["tool"], event["args"], seen_folder(self.stage))
        if event["moment"] == "after":
            return {"said": await self.follow(calls, str(event["result"]))}
        why = await self.vet(calls) if calls else self.refuse("Edit", "The patch names no file.")
        return {"allowed": not why, "why": why}
